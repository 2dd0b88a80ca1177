// A window sliding over padded images, as convolution, pooling and dilation have it.
#pragma once

#include "common.cuh"

// One of the two image axes.
struct Axis {
  int size, out, taps, stride, dilation, pad;

  // The input position that a tap reads for an output position, or -1 in the padding.
  __device__ int source(int position, int tap) const {
    int found = position * stride + tap * dilation - pad;
    return found >= 0 && found < size ? found : -1;
  }

  // The output position for which a tap reads an input position, or -1 if there is none.
  __device__ int reader(int position, int tap) const {
    int shifted = position + pad - tap * dilation;
    return shifted >= 0 && shifted % stride == 0 && shifted / stride < out ? shifted / stride : -1;
  }
};

struct Window {
  Axis y, x;

  __device__ int taps() const { return y.taps * x.taps; }
  __device__ int cells() const { return y.size * x.size; }
  __device__ int outputs() const { return y.out * x.out; }

  // As above, with positions and taps counted in row-major order.
  __device__ int source(int output, int tap) const {
    int row = y.source(output / x.out, tap / x.taps), column = x.source(output % x.out, tap % x.taps);
    return row < 0 || column < 0 ? -1 : row * x.size + column;
  }
  __device__ int reader(int cell, int tap) const {
    int row = y.reader(cell / x.size, tap / x.taps), column = x.reader(cell % x.size, tap % x.taps);
    return row < 0 || column < 0 ? -1 : row * x.out + column;
  }
};
