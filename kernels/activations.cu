// Element-wise activations.

#include "common.cuh"

// The normal distribution function. erfc keeps the left tail that 1 + erf would cancel away.
template <typename V> __device__ V normal_cdf(V x) { return V(0.5) * erfc(-x * V(M_SQRT1_2)); }
template <typename V> __device__ V normal_density(V x) { return exp(V(-0.5) * x * x) * V(0.5 * M_2_SQRTPI * M_SQRT1_2); }

template <typename T> __global__ void gelu_forward(T* y, const T* x, Index count) {
  Index i = global_thread();
  if (i < count) y[i] = T(widen(x[i]) * normal_cdf(widen(x[i])));
}

template <typename T> __global__ void gelu_backward(T* d_x, const T* grad, const T* x, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Wide<T> value = widen(x[i]);
  d_x[i] = T(widen(grad[i]) * (normal_cdf(value) + value * normal_density(value)));
}
