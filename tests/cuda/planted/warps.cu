// Warp operations and named barriers.

#include "planted.h"

KERNEL(shuffle_for_a_barrier) {
  __shared__ float tile[64];
  tile[T] = x[I];  //! race on shared memory
  float other = __shfl_down_sync(~0u, x[I], 1);
  UNLESS_FAULTY(__syncwarp());
  y[I] = tile[T ^ 7] + other;  //!
}

KERNEL(vote_for_a_barrier) {
  y[I] = x[I];  //! race on global memory
  if (!__any_sync(~0u, x[I] > 0)) return;
  UNLESS_FAULTY(__syncwarp());
  atomicAdd(state, int(y[I ^ 1]));  //!
}

KERNEL(match_before_an_overwrite) {
  __shared__ float tile[64];
  tile[T] = x[I];
  __syncthreads();
  float seen = tile[T ^ 1];  //! race on shared memory
  unsigned peers = __match_any_sync(~0u, T / 4);
  UNLESS_FAULTY(__syncwarp());
  tile[T] = peers;  //!
  y[I] = seen;
}

KERNEL(shuffle_between_a_read_and_an_overwrite) {
  y[I] = x[I];
  __syncthreads();
  float moved = __shfl_xor_sync(~0u, y[I ^ 1], 2);  //! race on global memory
  UNLESS_FAULTY(__syncwarp());
  y[I] = moved;  //!
}

KERNEL(two_halves_of_a_warp_store_their_sums_in_one_place) {
  float sum = x[I];
#pragma unroll
  for (int step = 8; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (T % 16 == 0) y[I / (FAULTY ? 32 : 16)] = sum;  //! race on global memory
}

KERNEL(warps_store_their_sums_in_one_place) {
  __shared__ float sums[2];
  float sum = x[I];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (T % 32 == 0) sums[FAULTY ? 0 : T / 32] = sum;  //! race on shared memory
  __syncthreads();
  y[I] = sums[0];
}

KERNEL(two_kinds_of_shuffle_meet) {
  if (T % 2) y[I] = FAULTY ? __shfl_up_sync(~0u, x[I], 1) : 2 * __shfl_down_sync(~0u, x[I], 1);  //! deadlock
  else atomicAdd(state, __shfl_down_sync(~0u, T, 1));  //!
}

KERNEL(two_masks_meet) {
  if (T % 32 < 16) y[I] = __shfl_sync(~0u, x[I], 0);  //! deadlock
  else atomicAdd(state, __shfl_sync(FAULTY ? 0xffff0001 : ~0u, T, 0));  //!
}

KERNEL(ballot_with_a_mask_of_others) {
  unsigned mask = __ballot_sync(~0u, T % 32 < 20);
  if (FAULTY || T % 32 < 20) y[I] = __ballot_sync(mask, x[I] > 9);  //! lane outside its own mask
}

KERNEL(shuffle_among_twelve) {
  y[I] = __shfl_down_sync(~0u, x[I], 1, FAULTY ? n / 20 : n / 16);  //! undefined shuffle width
}

KERNEL(barrier_for_one_warp) {
  __shared__ float tile[64];
  tile[T] = x[I];  //! race on shared memory
  ASM("bar.sync 3, %0;" ::"n"(FAULTY ? 32 : 64));
  y[I] = tile[63 - T];  //!
}

KERNEL(barrier_for_a_warp_and_a_half) {
  ASM("bar.sync 1, %0;" ::"r"(FAULTY ? 48 : 64));  //! undefined barrier count
}

KERNEL(seventeenth_barrier) {
  ASM("bar.sync %0, 64;" ::"r"(n / 16 - !FAULTY));  //! no such barrier
}

KERNEL(producer_and_consumer_count_differently) {
  if (T < 32) ASM("bar.arrive 1, %0;" ::"n"(FAULTY ? 96 : 64));  //! two counts for one barrier
  else ASM("bar.sync 1, %0;" ::"n"(FAULTY ? 128 : 64));  //!
}

KERNEL(producer_runs_ahead) {
  for (int round = 0; round < n / 128; ++round) {
    if (T < 32) ASM("bar.arrive 1, 64;" ::);  //! second arrival at a barrier
    else UNLESS_FAULTY(ASM("bar.sync 1, 64;" ::));
    __syncthreads();
  }
}
