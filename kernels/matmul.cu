// dense and batch_matmul. Their gradients are products too, with the operands' strides swapped.

#include "strides.cuh"
#include "tiles.cuh"

// c[p] = a[p] * b[p]
template <typename T>
__global__ void matmul(T* c, const T* a, const T* b, Strides in_a, Strides in_b, Index rows, Index columns, Index depth) {
  Index p = tiled_problem(rows, columns);
  tiled_product<Wide<T>>(
      rows, columns, depth,
      [&](Index i, Index k) { return widen(a[p * in_a.batch + i * in_a.row + k * in_a.column]); },
      [&](Index k, Index j) { return widen(b[p * in_b.batch + k * in_b.row + j * in_b.column]); },
      [&](Index i, Index j, Wide<T> sum) { c[(p * rows + i) * columns + j] = T(sum); });
}

// c = the sum over p of a[p] * b[p]: the gradient of an operand that the whole batch shares.
template <typename T>
__global__ void matmul_summed(T* c, const T* a, const T* b, Strides in_a, Strides in_b, Index rows, Index columns,
                              Index depth, Index batch) {
  tiled_product<Wide<T>>(
      rows, columns, batch * depth,
      [&](Index i, Index k) { return widen(a[k / depth * in_a.batch + i * in_a.row + k % depth * in_a.column]); },
      [&](Index k, Index j) { return widen(b[k / depth * in_b.batch + k % depth * in_b.row + j * in_b.column]); },
      [&](Index i, Index j, Wide<T> sum) { c[i * columns + j] = T(sum); });
}

constexpr int SIDE = 16, PATCH = 4, LARGE_TILE = SIDE * PATCH;

// One vector load from shared memory.
template <typename V> struct alignas(16) Patch {
  V at[PATCH];
};

// tile[k] gets SIDE values of k for LARGE_TILE lines (rows of a, or columns of b). Neighbouring
// threads follow whichever axis is contiguous, so that their reads coalesce.
template <typename T>
__device__ void stage(Patch<Wide<T>> (*tile)[SIDE + 1], const T* from, Index per_line, Index per_k, Index lines, int width) {
  for (int cell = threadIdx.y * SIDE + threadIdx.x; cell < LARGE_TILE * SIDE; cell += SIDE * SIDE) {
    int line = per_k == 1 ? cell / SIDE : cell % LARGE_TILE;
    int k = per_k == 1 ? cell % SIDE : cell / LARGE_TILE;
    if (k < width) tile[k][line / PATCH].at[line % PATCH] = line < lines ? widen(from[line * per_line + k * per_k]) : 0;
  }
}

// As matmul, and with the same bits. A thread keeps PATCH x PATCH sums in registers, so that two
// loads from shared memory feed sixteen multiply-adds. The block is SIDE x SIDE.
template <typename T>
__global__ void matmul_large(T* c, const T* a, const T* b, Strides in_a, Strides in_b, Index rows, Index columns,
                             Index depth) {
  __shared__ Patch<Wide<T>> left[SIDE][SIDE + 1], right[SIDE][SIDE + 1];
  Index across = (columns + LARGE_TILE - 1) / LARGE_TILE, down = (rows + LARGE_TILE - 1) / LARGE_TILE;
  Index p = blockIdx.x / (across * down);
  Index top = blockIdx.x / across % down * LARGE_TILE, first = blockIdx.x % across * LARGE_TILE;
  a += p * in_a.batch + top * in_a.row;
  b += p * in_b.batch + first * in_b.column;
  Wide<T> sums[PATCH][PATCH] = {};
  for (Index start = 0; start < depth; start += SIDE) {
    int width = depth - start < SIDE ? depth - start : SIDE;
    stage(left, a + start * in_a.column, in_a.row, in_a.column, rows - top, width);
    stage(right, b + start * in_b.row, in_b.column, in_b.row, columns - first, width);
    __syncthreads();
    for (int k = 0; k < width; ++k) {
      Patch<Wide<T>> x = left[k][threadIdx.y], y = right[k][threadIdx.x];
#pragma unroll
      for (int n = 0; n < PATCH * PATCH; ++n) sums[n / PATCH][n % PATCH] += x.at[n / PATCH] * y.at[n % PATCH];
    }
    __syncthreads();
  }
#pragma unroll
  for (int n = 0; n < PATCH * PATCH; ++n) {
    Index i = top + threadIdx.y * PATCH + n / PATCH, j = first + threadIdx.x * PATCH + n % PATCH;
    if (i < rows && j < columns) c[(p * rows + i) * columns + j] = T(sums[n / PATCH][n % PATCH]);
  }
}

constexpr int FEW_ROWS = 8, CHUNK = 128;

// out = data * weight^T for a few rows, where reading the weight is the whole cost. A block of WARP x FEW_ROWS
// threads reads WARP of its rows once, coalesced. Splitting a sum among a warp's lanes would be simpler,
// but its order would differ from matmul's, and a sample's bits would then depend on the batch's size.
template <typename T>
__global__ void dense_small_batch(T* out, const T* data, const T* weight, Index rows, Index units, Index depth) {
  __shared__ Wide<T> weights[WARP][CHUNK + 1], values[FEW_ROWS][CHUNK];
  int x = threadIdx.x, y = threadIdx.y;
  Index across = (units + WARP - 1) / WARP;
  Index first = blockIdx.x % across * WARP, row = blockIdx.x / across * FEW_ROWS + y;
  bool inside = row < rows && first + x < units;
  Wide<T> sum = 0;
  for (Index start = 0; start < depth; start += CHUNK) {
    int width = depth - start < CHUNK ? depth - start : CHUNK;
    for (int k = x; k < width; k += WARP) {
      for (int unit = y; unit < WARP && first + unit < units; unit += FEW_ROWS)
        weights[unit][k] = widen(weight[(first + unit) * depth + start + k]);
      if (row < rows) values[y][k] = widen(data[row * depth + start + k]);
    }
    __syncthreads();
    if (inside)
      for (int k = 0; k < width; ++k) sum += values[y][k] * weights[x][k];
    __syncthreads();
  }
  if (inside) out[row * units + first + x] = T(sum);
}
