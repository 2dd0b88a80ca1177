// What the kernels of a PyTorch extension take from its headers: the 16-bit types, accessors and a few macros.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define C10_DEVICE __device__
#define C10_HOST_DEVICE __host__ __device__
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)
// As in PyTorch, the count goes on in 64 bits, but the body sees it as `type`.
#define CUDA_KERNEL_LOOP_TYPE(i, n, type)                                                      \
  if (int64_t nh_position = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; false) {           \
  } else                                                                                       \
    for (type i = nh_position; nh_position < (n); i = nh_position += blockDim.x * gridDim.x)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

// As in PyTorch, two of these give another, and one with a float or a double gives that type.
template <class Storage> struct nh_narrow {
  Storage stored;
  nh_narrow() = default;
  __device__ nh_narrow(float value) : stored(value) {}
  __device__ explicit nh_narrow(Storage value) : stored(value) {}
  __device__ operator float() const { return float(stored); }
  __device__ nh_narrow operator-() const { return -float(stored); }
#define NH_OPERATOR(op)                                                                                     \
  __device__ friend nh_narrow operator op(nh_narrow a, nh_narrow b) { return float(a) op float(b); }        \
  __device__ friend nh_narrow operator op(nh_narrow a, int b) { return a op nh_narrow(float(b)); }          \
  __device__ friend nh_narrow operator op(int a, nh_narrow b) { return nh_narrow(float(a)) op b; }          \
  __device__ friend float operator op(nh_narrow a, float b) { return float(a) op b; }                       \
  __device__ friend float operator op(float a, nh_narrow b) { return a op float(b); }                       \
  __device__ friend double operator op(nh_narrow a, double b) { return float(a) op b; }                     \
  __device__ friend double operator op(double a, nh_narrow b) { return a op float(b); }                     \
  __device__ nh_narrow& operator op##=(nh_narrow other) { return *this = *this op other; }
  NH_OPERATOR(+) NH_OPERATOR(-) NH_OPERATOR(*) NH_OPERATOR(/)
#undef NH_OPERATOR
};

namespace c10 {
using Half = nh_narrow<__half>;
using BFloat16 = nh_narrow<__nv_bfloat16>;
}

namespace at {
using namespace c10;

template <class T> struct nh_summed { using type = T; };
template <class T> struct nh_summed<nh_narrow<T>> { using type = float; };
template <class T> using opmath_type = typename nh_summed<T>::type;

template <class T> struct DefaultPtrTraits { using PtrType = T*; };
template <class T> struct RestrictPtrTraits { using PtrType = T* __restrict__; };

template <class T, size_t N, class Index> struct nh_slice {
  T* start;
  const Index *sizes, *strides;
  __device__ T* data() const { return start; }
  __device__ Index size(Index axis) const { return sizes[axis]; }
  __device__ Index stride(Index axis) const { return strides[axis]; }
  __device__ decltype(auto) operator[](Index i) const {
    if constexpr (N == 1) return start[i * *strides];
    else return nh_slice<T, N - 1, Index>{start + i * *strides, sizes + 1, strides + 1};
  }
};

template <class T, size_t N, class Index> struct nh_accessor {
  T* start;
  Index sizes[N], strides[N];
  __device__ T* data() const { return start; }
  __device__ Index size(Index axis) const { return sizes[axis]; }
  __device__ Index stride(Index axis) const { return strides[axis]; }
  __device__ decltype(auto) operator[](Index i) const { return nh_slice<T, N, Index>{start, sizes, strides}[i]; }
};

template <class T, size_t N, template <class> class = DefaultPtrTraits>
using PackedTensorAccessor32 = nh_accessor<T, N, int32_t>;
template <class T, size_t N, template <class> class = DefaultPtrTraits>
using PackedTensorAccessor64 = nh_accessor<T, N, int64_t>;
}

namespace torch {
using namespace at;
}

template <class T, class Value> __device__ T gpuAtomicAdd(T* address, Value value) {
  return atomicAdd(address, T(value));
}
template <class T, class Value> __device__ nh_narrow<T> gpuAtomicAdd(nh_narrow<T>* address, Value value) {
  return nh_narrow<T>(atomicAdd(&address->stored, T(float(value))));
}
