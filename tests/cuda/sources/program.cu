// A whole program, with its launchers and its main. Größe: 行ごとに1ブロック.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>
#include "common.h"

namespace {
constexpr int twice(int n) { return 2 * n; }
constexpr float LOWEST = -INFINITY;
}  // namespace

namespace ops {
__constant__ float gain[2] = {1, 0};
__device__ unsigned rows_seen;

// One warp for each row, whose length is a multiple of 4.
template <typename T> __global__ void __launch_bounds__(twice(64)) centre(T* out, const T* in, int rows, int n) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float sum = 0;
  for (int i = lane * Packed<T>::size; i < n; i += 32 * Packed<T>::size) {
    Packed<T> packed = *reinterpret_cast<const Packed<T>*>(in + row * n + i);
    for (int k = 0; k < Packed<T>::size; ++k) sum += std::max<float>(packed[k], LOWEST);
  }
  float mean = std::min(warp_sum(sum) / n, std::numeric_limits<float>::max());
  for (int i = lane; i < n; i += 32) __stcs(out + row * n + i, gain[0] * (__ldcs(in + row * n + i) - mean) + gain[1]);
  if (lane == 0) atomicAdd(&rows_seen, 1);
}

__global__ void report(unsigned* out) { *out = rows_seen; }

__device__ float draw(curandState* state) { return curand_uniform(state); }
__global__ void noise(float* out, curandState* states) { out[threadIdx.x] = draw(states + threadIdx.x); }

#ifdef _WIN32
void launch(float* out, const float* in, int rows, int n, int) {
#else
void launch(float* out, const float* in, int rows, int n) {
#endif
  centre<<<CEIL_DIV(rows, 4), 128>>>(out, in, rows, n);
  check(cudaGetLastError());
}
}  // namespace ops

int main(int argc, char** argv) {
  std::vector<float> host(1'024, '}');
  std::cout << R"(a "raw" string })" << std::endl;
  return 0;
}
