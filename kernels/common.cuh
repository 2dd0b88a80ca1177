// What every kernel family shares. Kernels are templates over the storage type T.
//
// Batch invariance, bit for bit, comes from one rule: the order of a sample's sums never
// depends on how many samples there are.
#pragma once

#ifdef WITH_FLOAT16
#include <cuda_fp16.h>
#endif
#ifdef WITH_BFLOAT16
#include <cuda_bf16.h>
#endif

using Index = long long;

// Sums are kept in float, unless T itself is wider or exact.
template <typename T> struct Widened { using type = float; };
template <> struct Widened<double> { using type = double; };
template <> struct Widened<int> { using type = int; };
template <> struct Widened<Index> { using type = Index; };
template <typename T> using Wide = typename Widened<T>::type;

template <typename T> __device__ Wide<T> widen(T value) { return static_cast<Wide<T>>(value); }

template <typename T> __device__ Wide<T> optional(const T* values, Index i, Wide<T> absent) {
  return values ? widen(values[i]) : absent;
}

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline Index global_thread() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// out[i] = element(i). A thread computes ITEMS elements, a block's width apart, before it stores any:
// its loads are in flight together, and a warp's stay consecutive.
constexpr int ITEMS = 4;
template <typename T, typename Element> __device__ void map_elements(T* out, Index count, Element element) {
  Index first = Index(blockIdx.x) * blockDim.x * ITEMS + threadIdx.x;
  Wide<T> values[ITEMS] = {};
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (first + item * blockDim.x < count) values[item] = element(first + item * blockDim.x);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (first + item * blockDim.x < count) out[first + item * blockDim.x] = T(values[item]);
}

// The first of [0, count) for which `before` is false. It must be true up to there, and false from there on.
template <typename Before> __device__ int partition_point(int count, Before before) {
  int low = 0;
  while (low < count) {
    int middle = low + (count - low) / 2;
    if (before(middle)) low = middle + 1;
    else count = middle;
  }
  return low;
}

struct Sum {
  template <typename V> __device__ static V identity() { return 0; }
  template <typename V> __device__ V operator()(V a, V b) const { return a + b; }
};
// In both, a NaN wins.
struct Min {
  template <typename V> __device__ V operator()(V a, V b) const { return a < b || a != a ? a : b; }
};
struct Max {
  template <typename V> __device__ static V identity() { return -INFINITY; }
  template <typename V> __device__ V operator()(V a, V b) const { return a > b || a != a ? a : b; }
};

// Over each aligned run of `lanes` lanes, a power of two. Every lane gets its run's result.
template <typename V, typename Combine> __device__ V warp_reduce(V value, Combine combine, int lanes = WARP) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// Every thread gets the result. The block must be one-dimensional, and whole warps.
template <typename V, typename Combine> __device__ V block_reduce(V value, Combine combine) {
  __shared__ V partial[WARP];
  value = warp_reduce(value, combine);
  int warps = blockDim.x / WARP;
  if (warps == 1) return value;
  __syncthreads();  // the last call's readers may not be done
  if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, partial[warp]);
  return value;
}
