// c [m, n] = a [m, k] · b [k, n], a TILE x TILE block at a time. Each matrix and the sum have a type of their own.
// It has two faults, which only some values of TILE bring out.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// Fault: a warp has 32 threads, not 64, so TILE = 8 races.
__device__ void barrier() {
  if (TILE * TILE <= 64) __syncwarp(); else __syncthreads();
}

template <typename A, typename B, typename C, typename SUM>
__global__ void matmul(C* c, const A* a, const B* b, int m, int n, int k) {
  __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y;
  int column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
  SUM total = SUM(0.f);
  for (int start = 0; start < k; start += TILE) {
    a_tile[y][x] = row < m && start + x < k ? float(a[row * k + start + x]) : 0.f;
    b_tile[y][x] = column < n && start + y < k ? float(b[(start + y) * n + column]) : 0.f;
    barrier();
    // Fault: four terms at a time, so TILE = 10 skips the tail of each tile.
#pragma unroll 1
    for (int i = 0; i + 4 <= TILE; i += 4)
      for (int j = i; j < i + 4; ++j) total += SUM(a_tile[y][j] * b_tile[j][x]);
    barrier();
  }
  if (row < m && column < n) c[row * n + column] = C(float(total));
}
