// dense and batch_matmul in float16 and bfloat16, on tensor cores, with sums in float.
//
// An element's terms are added sixteen at a time, in order of k, whatever the tile's size and however
// the operands lie in memory. So its bits never depend on the batch.

#include "strides.cuh"

// A block of four warps computes ROWS x COLUMNS. Each stage of its pipeline holds DEPTH values of k.
constexpr int THREADS = 4 * WARP, COLUMNS = 64, DEPTH = 32, STAGES = 3;
// One mma multiplies 16 x 16 by 16 x 8. A chunk is the 16 bytes that a copy moves, and that ldmatrix reads.
constexpr int SIDE = 16, CHUNK = 8;

__device__ inline unsigned in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// LINES rows of a, or columns of b. The tile lies in shared memory as it does in global memory.
template <typename T, int LINES> struct Operand {
  // A spare chunk after each run puts the eight that ldmatrix reads together in different banks.
  static constexpr int SIZE = LINES * DEPTH + CHUNK * (LINES > DEPTH ? LINES : DEPTH);

  const T* start;
  Index per_line, per_k, lines, depth;

  __device__ bool along_k() const { return per_k == 1; }

  // Starts to fill the tile, from `k` on. What lies outside the matrix becomes zero.
  __device__ void fetch(T* tile, Index k) const {
    int width = along_k() ? DEPTH : LINES;
    Index per_run = along_k() ? per_line : per_k, step = along_k() ? per_k : per_line;
    Index runs = along_k() ? lines : depth - k, length = along_k() ? depth - k : lines;
    bool aligned = step == 1 && per_run % CHUNK == 0 && size_t(start) % (CHUNK * sizeof(T)) == 0;
#pragma unroll 1
    for (int first = threadIdx.x * CHUNK; first < LINES * DEPTH; first += THREADS * CHUNK) {
      int run = first / width, along = first % width;
      int count = run < runs ? max(min(length - along, Index(CHUNK)), Index(0)) : 0;
      const T* from = count ? start + k * per_k + run * per_run + along * step : start;
      T* to = tile + run * (width + CHUNK) + along;
      if (aligned) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(to)), "l"(from),
                     "r"(count * int(sizeof(T)))
                     : "memory");
      } else {
        unsigned long long halves[2] = {};
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          unsigned long long bits = ((const unsigned short*)from)[i * step];
          halves[0] |= i < 4 ? bits << 16 * i : 0;
          halves[1] |= i < 4 ? 0 : bits << 16 * (i - 4);
        }
        *(ulonglong2*)to = {halves[0], halves[1]};
      }
    }
  }

  // 16 lines by 16 values of k, as four quarters: the lines' halves, and then those of k.
  __device__ void load(unsigned (&to)[4], const T* tile, int line, int k) const {
    int lane = threadIdx.x % WARP;
    line += lane / 8 % 2 * 8;
    k += lane / 16 * 8;
    if (along_k())
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(in_shared(tile + (line + lane % 8) * (DEPTH + CHUNK) + k))
                   : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(in_shared(tile + (k + lane % 8) * (LINES + CHUNK) + line))
                   : "memory");
  }
};

#ifdef WITH_BFLOAT16
#define FACTORS "bf16.bf16"
#else
#define FACTORS "f16.f16"
#endif

__device__ inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." FACTORS ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// c[p] = a[p] * b[p]. ROWS is 16, with the warps side by side, or 64, with them in a square.
template <typename T, int ROWS>
__global__ void __launch_bounds__(THREADS) matmul_on_tensor_cores(
    T* c, const T* a, const T* b, Strides in_a, Strides in_b, Index rows, Index columns, Index depth) {
  constexpr int PATCHES = ROWS == SIDE ? 1 : 2, PATCH = PATCHES * SIDE;
  using Left = Operand<T, ROWS>;
  using Right = Operand<T, COLUMNS>;
  __shared__ alignas(16) T left_tiles[STAGES][Left::SIZE];
  __shared__ alignas(16) T right_tiles[STAGES][Right::SIZE];
  Index across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
  Index p = blockIdx.x / (across * down);
  Index top = blockIdx.x / across % down * ROWS, first = blockIdx.x % across * COLUMNS;
  Left left{a + p * in_a.batch + top * in_a.row, in_a.row, in_a.column, rows - top, depth};
  Right right{b + p * in_b.batch + first * in_b.column, in_b.column, in_b.row, columns - first, depth};
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  int row = warp / (COLUMNS / PATCH) * PATCH, column = warp % (COLUMNS / PATCH) * PATCH;
  bool has_work = top + row < rows && first + column < columns;

  float sums[PATCHES][2 * PATCHES][4] = {};
  // Each step fetches the stage that the last one used, and multiplies the one fetched STAGES - 1 steps before.
  for (Index step = 1 - STAGES; step * DEPTH < depth; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    Index ahead = step + STAGES - 1;
    if (ahead * DEPTH < depth) {
      left.fetch(left_tiles[ahead % STAGES], ahead * DEPTH);
      right.fetch(right_tiles[ahead % STAGES], ahead * DEPTH);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step < 0 || !has_work) continue;
#pragma unroll 1
    for (int k = 0; k < DEPTH && step * DEPTH + k < depth; k += SIDE) {
      unsigned x[PATCHES][4] = {}, y[PATCHES][4] = {};
#pragma unroll
      for (int i = 0; i < PATCHES; ++i) {
        left.load(x[i], left_tiles[step % STAGES], row + i * SIDE, k);
        right.load(y[i], right_tiles[step % STAGES], column + i * SIDE, k);
      }
#pragma unroll
      for (int i = 0; i < PATCHES; ++i)
#pragma unroll
        for (int j = 0; j < 2 * PATCHES; ++j) multiply_add(sums[i][j], x[i], y[j / 2][j % 2], y[j / 2][j % 2 + 2]);
    }
  }

  // Of each 16 x 8 result, a lane holds two neighbours in one row, and the two that lie eight rows below.
#pragma unroll
  for (int n = 0; n < PATCHES * 2 * PATCHES * 4; ++n) {
    int patch_row = n / (8 * PATCHES), patch_column = n / 4 % (2 * PATCHES), element = n % 4;
    Index i = top + row + patch_row * SIDE + element / 2 * 8 + lane / 4;
    Index j = first + column + patch_column * 8 + lane % 4 * 2 + element % 2;
    if (i < rows && j < columns) c[(p * rows + i) * columns + j] = T(sums[patch_row][patch_column][element]);
  }
}
