// Asynchronous copies, mbarriers and tensor cores.

#include <mma.h>

#include "planted.h"

#define COPY(to, from) ASM("cp.async.ca.shared.global [%0], [%1], 4;" ::SHARED(to), "l"(from))
#define COMMIT() ASM("cp.async.commit_group;" ::)
#define WAIT(left) ASM("cp.async.wait_group %0;" ::"n"(left))
#define LDMATRIX(to, row) ASM("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(to) : SHARED(row))
#define INIT(barrier, count) ASM("mbarrier.init.shared.b64 [%0], %1;" ::SHARED(barrier), "r"(count))
#define ARRIVE(barrier) ASM("mbarrier.arrive.shared.b64 _, [%0];" ::SHARED(barrier))
#define AWAIT(barrier, parity) \
  ASM("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::SHARED(barrier), "r"(parity))

using namespace nvcuda::wmma;

KERNEL(own_copy_is_not_awaited) {
  __shared__ float tile[64];
  COPY(tile + T, x + I);  //! race with an unfinished copy in shared memory
  COMMIT();
  UNLESS_FAULTY(WAIT(0));
  y[I] = tile[T];  //!
}

KERNEL(copy_is_never_committed) {
  __shared__ float tile[64];
  COPY(tile + T, x + I);  //! race with an unfinished copy in shared memory
  UNLESS_FAULTY(COMMIT());
  WAIT(0);
  __syncthreads();
  y[I] = tile[63 - T];  //!
}

KERNEL(one_group_too_many_in_flight) {
  __shared__ float tiles[2][64];
  for (int stage = 0; stage < 2; ++stage) {
    COPY(tiles[stage] + T, x + I);  //! race with an unfinished copy in shared memory
    COMMIT();
  }
  WAIT(1 + FAULTY);
  __syncthreads();
  y[I] = tiles[0][63 - T];  //!
}

KERNEL(barrier_before_the_wait) {
  __shared__ float tile[64];
  COPY(tile + T, x + I);  //! race on shared memory
  ASM("cp.async.wait_all;" ::);
  FAULTY ? __syncwarp() : __syncthreads();
  y[I] = T < 32 || n ? tile[63 - T] : 0;  //!
}

KERNEL(copy_into_a_stage_still_read) {
  __shared__ float tile[64];
  float sum = 0;
  for (int start = 0; start < n; start += 64) {
    COPY(tile + T, x + start + T);  //! race on shared memory
    ASM("cp.async.wait_all;" ::);
    __syncthreads();
    sum += tile[63 - T];  //!
    UNLESS_FAULTY(__syncthreads());
  }
  y[I] = sum;
}

KERNEL(source_changes_under_a_copy) {
  __shared__ float tile[64];
  y[I] = x[I];
  COPY(tile + T, y + I);  //! race with an unfinished copy in global memory
  UNLESS_FAULTY(ASM("cp.async.wait_all;" ::));
  y[I] = 0;  //!
}

KERNEL(last_copy_is_whole) {
  __shared__ float2 tile[64];
  int bytes = FAULTY || I + 1 < n ? 8 : 0;
  ASM("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::SHARED(tile + T), "l"(x + (I + 1) / 2 * 2), "r"(bytes));  //! out-of-bounds read of x
}

KERNEL(copy_from_an_odd_row) {
  __shared__ float4 tile[64];
  ASM("cp.async.cg.shared.global [%0], [%1], 16;" ::SHARED(tile + T), "l"(x + (FAULTY ? 2 : 4)));  //! misaligned read of x
}

KERNEL(source_size_is_the_rest_of_the_row) {
  __shared__ float4 tile[64];
  int bytes = FAULTY ? 4 * n : min(4 * n, 16);
  ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::SHARED(tile + T), "l"(x), "r"(bytes));  //! source longer than its copy
}

KERNEL(mbarrier_does_not_track_the_copy) {
  __shared__ float tile[64];
  __shared__ long long full;
  if (T == 0) INIT(&full, 64);
  __syncthreads();
  COPY(tile + T, x + I);  //! race with an unfinished copy in shared memory
  UNLESS_FAULTY(ASM("cp.async.mbarrier.arrive.shared.b64 [%0];" ::SHARED(&full)));
  ARRIVE(&full);
  AWAIT(&full, 0);
  y[I] = tile[63 - T];  //!
}

KERNEL(write_after_arriving) {
  __shared__ float tile[64];
  __shared__ long long full;
  if (T == 0) INIT(&full, 64);
  __syncthreads();
  if (FAULTY) ARRIVE(&full);
  tile[T] = x[I];  //! race on shared memory
  UNLESS_FAULTY(ARRIVE(&full));
  AWAIT(&full, 0);
  y[I] = tile[63 - T];  //!
}

KERNEL(consumer_frees_its_stage_early) {
  __shared__ float tile[32];
  __shared__ long long full, empty;
  if (T == 0) {
    INIT(&full, 32);
    INIT(&empty, 32);
  }
  __syncthreads();
  for (int round = 0; round < n / 64; ++round) {
    if (T < 32) {
      AWAIT(&empty, round % 2 ^ 1);
      tile[T] = x[round + T];  //! race on shared memory
      ARRIVE(&full);
    } else {
      AWAIT(&full, round % 2);
      if (FAULTY) ARRIVE(&empty);
      y[I] = tile[63 - T];  //!
      UNLESS_FAULTY(ARRIVE(&empty));
    }
  }
}

KERNEL(mbarrier_of_the_first_block_only) {
  __shared__ long long done;
  if (T == 0 && !(FAULTY && blockIdx.x)) INIT(&done, 64);
  __syncthreads();
  ARRIVE(&done);  //! mbarrier that is not initialised
}

KERNEL(mbarrier_expects_too_many) {
  __shared__ long long done;
  if (T == 0) INIT(&done, 64 + FAULTY);
  __syncthreads();
  ARRIVE(&done);
  AWAIT(&done, 0);  //! endless loop
}

KERNEL(ldmatrix_straight_after_the_stores) {
  __shared__ float4 rows[16];
  ((float*)rows)[T] = x[I];  //! race on shared memory
  UNLESS_FAULTY(__syncwarp());
  LDMATRIX(((int*)y)[I], rows + T / 32 * 8 + T % 8);  //!
}

KERNEL(rows_padded_by_eight_bytes) {
  __shared__ float4 rows[16];
  ((float*)rows)[T] = x[I];
  __syncthreads();
  LDMATRIX(((int*)y)[I], (char*)rows + T % 8 * (FAULTY ? 24 : 32));  //! misaligned read of shared rows
}

KERNEL(unfilled_rows_reach_the_output) {
  __shared__ float4 rows[8];
  if (T < 16) ((float*)rows)[T] = x[I];
  __syncthreads();
  int bits = 0;
  LDMATRIX(bits, rows + T % 8);  //! read of unwritten shared rows
  y[I] = FAULTY || T % 32 < 16 ? __int_as_float(bits) : 0;
}

KERNEL(mma_after_lanes_have_left) {
  if (I >= n - (FAULTY ? 5 : 32)) return;
  double sums[2] = {};
  ASM("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%2}, {%0, %1};" : "+d"(sums[0]), "+d"(sums[1]) : "d"(1.));  //! matrix instruction in part of a warp
  y[I] = sums[0];
}

KERNEL(each_lane_names_its_own_tile) {
  fragment<accumulator, 8, 8, 4, double> tile;
  load_matrix_sync(tile, (double*)x + (FAULTY ? T % 2 : T / 32) * 64, 8, mem_row_major);  //! lanes that name different matrices
  y[I] = tile.x[0];
}

KERNEL(stride_of_an_odd_width) {
  fragment<matrix_a, 16, 16, 16, __half, row_major> tile;
  load_matrix_sync(tile, (__half*)x, FAULTY ? 20 : 24);  //! misaligned matrix
  y[I] = tile.x[0];
}

KERNEL(two_warps_store_one_tile) {
  fragment<accumulator, 16, 16, 16, float> tile;
  fill_fragment(tile, T / 32);
  if (I < (FAULTY ? 64 : 32)) store_matrix_sync(y, tile, 16, mem_col_major);  //! race on global memory
}

KERNEL(accumulator_is_never_filled) {
  if (I >= 32) return;
  fragment<matrix_a, 16, 16, 16, __half, row_major> left;
  fragment<matrix_b, 16, 16, 16, __half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(left, 1), fill_fragment(right, 1);
  UNLESS_FAULTY(fill_fragment(sums, 0));
  mma_sync(sums, left, right, sums);
  y[I] = 2 * sums.x[0];  //! read of a variable that was never set
}
