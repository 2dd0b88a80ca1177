// softmax over rows of length n, one block per row.

#include "common.cuh"

template <typename T> struct RowSoftmax {
  const T* row;
  Wide<T> peak, total;

  __device__ RowSoftmax(const T* x, int n) : row(x + Index(blockIdx.x) * n), peak(-INFINITY), total(0) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) peak = fmax(peak, widen(row[i]));
    peak = block_reduce(peak, Max());
    for (int i = threadIdx.x; i < n; i += blockDim.x) total += exp(widen(row[i]) - peak);
    total = block_reduce(total, Sum());
  }

  __device__ Wide<T> operator[](int i) const { return exp(widen(row[i]) - peak) / total; }
};

template <typename T> __global__ void softmax_forward(T* y, const T* x, int n) {
  RowSoftmax<T> p(x, n);
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[Index(blockIdx.x) * n + i] = T(p[i]);
}

template <typename T> __global__ void softmax_backward(T* d_x, const T* grad, const T* x, int n) {
  RowSoftmax<T> p(x, n);
  Index start = Index(blockIdx.x) * n;
  Wide<T> mean = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) mean += p[i] * widen(grad[start + i]);
  mean = block_reduce(mean, Sum());
  for (int i = threadIdx.x; i < n; i += blockDim.x) d_x[start + i] = T(p[i] * (widen(grad[start + i]) - mean));
}
