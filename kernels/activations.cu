// Element-wise activations. Each is a value and a slope; `p` is its parameter, if it has one.

#include "common.cuh"

struct ReLU {
  template <typename V> __device__ static V value(V x, V) { return x < 0 ? 0 : x; }
  template <typename V> __device__ static V slope(V x, V) { return x > 0 ? 1 : 0; }
};

struct LeakyReLU {
  template <typename V> __device__ static V value(V x, V p) { return x > 0 ? x : p * x; }
  template <typename V> __device__ static V slope(V x, V p) { return x > 0 ? 1 : p; }
};

// Only exp(-|x|) is taken, which can't overflow, and nothing cancels in either tail.
struct Sigmoid {
  template <typename V> __device__ static V value(V x, V) {
    V small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
  }
  template <typename V> __device__ static V slope(V x, V) {
    V small = exp(-fabs(x));
    return small / ((1 + small) * (1 + small));
  }
};

struct Tanh {
  template <typename V> __device__ static V value(V x, V) { return tanh(x); }
  template <typename V> __device__ static V slope(V x, V p) { return 4 * Sigmoid::slope(2 * x, p); }
};

struct Softplus {
  template <typename V> __device__ static V value(V x, V p) { return ReLU::value(x, p) + log1p(exp(-fabs(p * x))) / p; }
  template <typename V> __device__ static V slope(V x, V p) { return Sigmoid::value(p * x, p); }
};

struct SiLU {
  template <typename V> __device__ static V value(V x, V p) { return x * Sigmoid::value(x, p); }
  template <typename V> __device__ static V slope(V x, V p) { return Sigmoid::value(x, p) + x * Sigmoid::slope(x, p); }
};

struct GELU {
  // erfc keeps the left tail that 1 + erf would cancel away.
  template <typename V> __device__ static V cdf(V x) { return V(0.5) * erfc(-x * V(M_SQRT1_2)); }
  template <typename V> __device__ static V density(V x) { return exp(V(-0.5) * x * x) * V(0.5 * M_2_SQRTPI * M_SQRT1_2); }
  template <typename V> __device__ static V value(V x, V) { return x * cdf(x); }
  template <typename V> __device__ static V slope(V x, V) { return cdf(x) + x * density(x); }
};

struct Abs {
  template <typename V> __device__ static V value(V x, V) { return fabs(x); }
  template <typename V> __device__ static V slope(V x, V) { return (x > 0) - (x < 0); }
};

struct Square {
  template <typename V> __device__ static V value(V x, V) { return x * x; }
  template <typename V> __device__ static V slope(V x, V) { return 2 * x; }
};

struct Sqrt {
  template <typename V> __device__ static V value(V x, V) { return sqrt(x); }
  template <typename V> __device__ static V slope(V x, V) { return V(0.5) / sqrt(x); }
};

struct Log {
  template <typename V> __device__ static V value(V x, V) { return log(x); }
  template <typename V> __device__ static V slope(V x, V) { return 1 / x; }
};

template <typename T, typename F> __global__ void activation_forward(T* y, const T* x, Wide<T> p, Index count) {
  map_elements(y, count, [&](Index i) { return F::value(widen(x[i]), p); });
}

template <typename T, typename F>
__global__ void activation_backward(T* d_x, const T* grad, const T* x, Wide<T> p, Index count) {
  map_elements(d_x, count, [&](Index i) { return widen(grad[i]) * F::slope(widen(x[i]), p); });
}
