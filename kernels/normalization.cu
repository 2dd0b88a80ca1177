// layer_norm over rows of length n, one block per row. weight and bias may be null.

#include "common.cuh"

// Two passes: E[x^2] - E[x]^2 cancels when the mean is large.
template <typename T> struct RowMoments {
  const T* row;
  Wide<T> mean, scale;

  __device__ RowMoments(const T* x, int n, Wide<T> eps) : row(x + Index(blockIdx.x) * n) {
    Wide<T> sum = 0, squares = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) sum += widen(row[i]);
    mean = block_reduce(sum, Sum()) / n;
    for (int i = threadIdx.x; i < n; i += blockDim.x) squares += (widen(row[i]) - mean) * (widen(row[i]) - mean);
    scale = 1 / sqrt(block_reduce(squares, Sum()) / n + eps);
  }

  __device__ Wide<T> operator[](int i) const { return (widen(row[i]) - mean) * scale; }
};

template <typename T>
__global__ void layer_norm_forward(T* y, const T* x, const T* weight, const T* bias, int n, Wide<T> eps) {
  RowMoments<T> normal(x, n, eps);
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    y[Index(blockIdx.x) * n + i] = T(normal[i] * (weight ? widen(weight[i]) : 1) + (bias ? widen(bias[i]) : 0));
}

// Also saves each row's mean and scale in `moments`, for the kernel below.
template <typename T>
__global__ void layer_norm_backward(T* d_x, Wide<T>* moments, const T* grad, const T* x, const T* weight, int n, Wide<T> eps) {
  RowMoments<T> normal(x, n, eps);
  Index start = Index(blockIdx.x) * n;
  auto weighted = [&](int i) { return widen(grad[start + i]) * (weight ? widen(weight[i]) : 1); };
  Wide<T> sum = 0, along = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    sum += weighted(i);
    along += weighted(i) * normal[i];
  }
  sum = block_reduce(sum, Sum()) / n;
  along = block_reduce(along, Sum()) / n;
  for (int i = threadIdx.x; i < n; i += blockDim.x) d_x[start + i] = T((weighted(i) - sum - normal[i] * along) * normal.scale);
  if (threadIdx.x == 0) {
    moments[2 * Index(blockIdx.x)] = normal.mean;
    moments[2 * Index(blockIdx.x) + 1] = normal.scale;
  }
}

// One thread per column, so that a warp reads consecutive addresses.
template <typename T>
__global__ void layer_norm_backward_weights(T* d_weight, T* d_bias, const Wide<T>* moments, const T* grad, const T* x, Index rows, int n) {
  Index column = global_thread();
  if (column >= n) return;
  Wide<T> for_weight = 0, for_bias = 0;
  for (Index row = 0; row < rows; ++row) {
    Wide<T> g = widen(grad[row * n + column]);
    for_weight += g * (widen(x[row * n + column]) - moments[2 * row]) * moments[2 * row + 1];
    for_bias += g;
  }
  d_weight[column] = T(for_weight);
  d_bias[column] = T(for_bias);
}
