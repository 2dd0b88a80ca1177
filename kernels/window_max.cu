// max_pool2d and dilation2d, on planes of [batch * channels, H, W].
//
// With no weight this is pooling, and padding never wins. With one it is dilation, and a padded
// cell competes as 0 + weight. On a tie the first tap wins. A NaN always does.

#include "window.cuh"

template <typename T, bool WEIGHTED>
__global__ void window_max_forward(T* out, int* winners, const T* data, const T* weight, Window w, int channels, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Index plane = i / w.outputs();
  int winner = -1;
  Wide<T> best = -INFINITY;
  for (int tap = 0; tap < w.taps(); ++tap) {
    int cell = w.source(i % w.outputs(), tap);
    if (cell < 0 && !WEIGHTED) continue;
    Wide<T> value = cell < 0 ? 0 : widen(data[plane * w.cells() + cell]);
    if (WEIGHTED) value += widen(weight[plane % channels * w.taps() + tap]);
    if (winner < 0 || value > best || (isnan(value) && !isnan(best))) {
      best = value;
      winner = tap;
    }
  }
  out[i] = T(best);
  winners[i] = winner;
}

// Each cell gathers from the windows that it won. Scattering would need atomics, and lose the order of the sum.
template <typename T>
__global__ void window_max_backward_data(T* d_data, const T* grad, const int* winners, Window w, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Index first = i / w.cells() * w.outputs();
  Wide<T> sum = 0;
  for (int tap = 0; tap < w.taps(); ++tap) {
    int output = w.reader(i % w.cells(), tap);
    if (output >= 0 && winners[first + output] == tap) sum += widen(grad[first + output]);
  }
  d_data[i] = T(sum);
}

// One block per weight.
template <typename T>
__global__ void dilation2d_backward_weight(T* d_weight, const T* grad, const int* winners, Window w, int channels, Index batch) {
  int channel = blockIdx.x / w.taps(), tap = blockIdx.x % w.taps();
  Wide<T> sum = 0;
  for (Index k = threadIdx.x; k < batch * w.outputs(); k += blockDim.x) {
    Index i = (k / w.outputs() * channels + channel) * w.outputs() + k % w.outputs();
    if (winners[i] == tap) sum += widen(grad[i]);
  }
  sum = block_reduce(sum, Sum());
  if (threadIdx.x == 0) d_weight[blockIdx.x] = T(sum);
}
