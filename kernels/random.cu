// Dropout and noise. An element's draw is a hash of the key and its index, so it needs no state,
// and the backward pass needs no stored mask.

#include "common.cuh"

using Bits = unsigned long long;

// The i-th output of SplitMix64 (Steele, Lea and Flood, 2014).
__device__ inline Bits random_bits(Bits key, Index i) {
  Bits z = key + (i + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

// In [0, 1), from the lowest 24 bits: exact in float.
__device__ inline float uniform(Bits bits) { return (bits & 0xffffff) * 0x1p-24f; }

template <typename T> __global__ void dropout(T* y, const T* x, Bits key, float rate, Wide<T> gain, Index count) {
  map_elements(y, count, [&](Index i) { return widen(x[i]) * (uniform(random_bits(key, i)) < rate ? 0 : gain); });
}

// The Box-Muller transform.
template <typename T> __global__ void gaussian_noise(T* y, const T* x, Bits key, Wide<T> deviation, Index count) {
  map_elements(y, count, [&](Index i) {
    Bits bits = random_bits(key, i);
    Wide<T> u = uniform(bits), turn = uniform(bits >> 32);
    return widen(x[i]) + deviation * sqrt(-2 * log(1 - u)) * cospi(2 * turn);
  });
}
