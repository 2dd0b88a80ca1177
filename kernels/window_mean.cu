// avg_pool2d, on planes of [batch * channels, H, W]. Its windows are never dilated.

#include "window.cuh"

__device__ inline int inside(const Axis& axis, int position) {
  int first = position * axis.stride - axis.pad;
  return min(first + axis.taps, axis.size) - max(first, 0);
}

__device__ inline int divisor(const Window& w, int output, bool count_padding) {
  return count_padding ? w.taps() : inside(w.y, output / w.x.out) * inside(w.x, output % w.x.out);
}

template <typename T> __global__ void window_mean_forward(T* out, const T* data, Window w, bool count_padding, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  int output = i % w.outputs();
  Wide<T> sum = 0;
  for (int tap = 0; tap < w.taps(); ++tap)
    if (int cell = w.source(output, tap); cell >= 0) sum += widen(data[i / w.outputs() * w.cells() + cell]);
  out[i] = T(sum / divisor(w, output, count_padding));
}

template <typename T> __global__ void window_mean_backward(T* d_data, const T* grad, Window w, bool count_padding, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Wide<T> sum = 0;
  for (int tap = 0; tap < w.taps(); ++tap)
    if (int output = w.reader(i % w.cells(), tap); output >= 0)
      sum += widen(grad[i / w.cells() * w.outputs() + output]) / divisor(w, output, count_padding);
  d_data[i] = T(sum);
}
