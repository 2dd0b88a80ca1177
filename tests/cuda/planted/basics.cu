// Bounds, unwritten memory, barriers, and kernels that never end.

#include "planted.h"

KERNEL(guard_off_by_one) {
  if (I < n - 1 + FAULTY) y[I] = x[I + 1];  //! out-of-bounds read of x
}

KERNEL(left_halo) {
  y[I] = x[FAULTY ? I - 1 : max(I - 1, 0)];  //! out-of-bounds read of x
}

KERNEL(stride_loop_runs_once_more) {
  for (int i = I; i < n + FAULTY; i += blockDim.x * gridDim.x) y[i] = 0;  //! out-of-bounds write of y
}

KERNEL(index_overflows_32_bits) {
  int big = n << 23;
  y[I] = x[FAULTY ? (long long)big : 0];  //! out-of-bounds read of x
}

KERNEL(bin_past_the_histogram) {
  atomicAdd(state + T % (16 + FAULTY), 1);  //! out-of-bounds update of state
}

KERNEL(tile_too_small) {
  __shared__ float tile[64 - FAULTY];
  tile[T] = x[I];  //! out-of-bounds write of shared tile
  __syncthreads();
  y[I] = tile[T / 2];
}

KERNEL(dynamic_size_in_elements) {
  extern __shared__ float staged[];
  staged[T * (FAULTY ? 4 : 1)] = x[I];  //! out-of-bounds write of dynamic shared memory
}

KERNEL(local_array_overrun) {
  float window[4];
  for (int i = 0; i < 4; ++i) window[i] = x[i];
  y[I] = window[T % (4 + FAULTY) + state[0]];  //! out-of-bounds read of local memory
}

__constant__ float taps[3] = {1, 2, 1};
KERNEL(constant_overrun) {
  y[I] = taps[T % (3 + FAULTY)];  //! out-of-bounds read of constant taps
}

KERNEL(null_bias) {
  const float* bias = state[0] ? x : nullptr;
  y[I] = FAULTY || bias ? *(const volatile float*)bias : 0;  //! out-of-bounds read through a null pointer
}

KERNEL(vector_load_at_an_odd_offset) {
  float4 v = *(const float4*)(x + (FAULTY ? 2 : 4));  //! misaligned read of x
  y[I] = v.x + v.y + v.z + v.w;
}

KERNEL(double_after_an_odd_count_of_floats) {
  extern __shared__ float staged[];
  if (T == 0) *(double*)(staged + n / 64 - FAULTY) = 1;  //! misaligned write of dynamic shared memory
}

KERNEL(input_used_as_scratch) {
  (FAULTY ? const_cast<float*>(x) : y)[I] = 0;  //! write to read-only x
}

KERNEL(partials_of_absent_warps) {
  __shared__ float partial[32];
  if (T % 32 == 0) partial[T / 32] = x[I];
  __syncthreads();
  y[I] = T < (FAULTY ? 32 : 2) ? partial[T] : 0;  //! read of unwritten shared partial
}

KERNEL(only_the_first_block_clears) {
  __shared__ int count;
  if (T == 0 && (!FAULTY || blockIdx.x == 0)) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);  //! read of unwritten shared count
}

KERNEL(local_array_half_filled) {
  float window[8];
  for (int i = 0; i < n / 32 - FAULTY; ++i) window[i % 8] = x[i];
  y[I] = window[T % 8];  //! read of unwritten local memory
}

KERNEL(beta_zero_still_reads) {
  y[I] = x[I] + (FAULTY ? state[0] * y[I] : 0);  //! read of unwritten y
}

KERNEL(no_barrier_after_staging) {
  __shared__ float tile[64];
  tile[T] = x[I];  //! race on shared memory
  UNLESS_FAULTY(__syncthreads());
  y[I] = tile[63 - T];  //!
}

KERNEL(no_barrier_before_the_next_tile) {
  __shared__ float tile[64];
  float sum = 0;
  for (int start = 0; start < n; start += 64) {
    tile[T] = x[start + T];  //! race on shared memory
    __syncthreads();
    for (int k = 0; k < 64; ++k) sum += tile[k];  //!
    UNLESS_FAULTY(__syncthreads());
  }
  y[I] = sum;
}

KERNEL(scan_in_place) {
  __shared__ float sums[64];
  sums[T] = x[I];
  for (int step = 1; step < 64; step *= 2) {
    __syncthreads();
    float left = T >= step ? sums[T - step] : 0;  //! race on shared memory
    UNLESS_FAULTY(__syncthreads());
    sums[T] += left;  //!
  }
  y[I] = sums[T];
}

KERNEL(volatile_lanes_in_step) {
  __shared__ volatile float sums[64];
  sums[T] = x[I];
  __syncthreads();
  for (int step = 32; step > 0 && T < 32; step /= 2) {
    float sum = sums[T] + sums[T + step];  //! race on shared memory
    UNLESS_FAULTY(__syncwarp());
    sums[T] = sum;  //!
    UNLESS_FAULTY(__syncwarp());
  }
}

KERNEL(syncwarp_across_warps) {
  __shared__ float tile[64];
  tile[T] = x[I];  //! race on shared memory
  __syncwarp();
  y[I] = tile[T ^ (FAULTY ? 32 : 16)];  //!
}

KERNEL(syncwarp_for_half_the_lanes) {
  __shared__ float tile[64];
  tile[T] = x[I];  //! race on shared memory
  __syncwarp(T & 16 ? 0xffff0000 : 0xffff);
  y[I] = tile[T ^ (FAULTY ? 16 : 8)];  //!
}

KERNEL(one_warp_overwrites_what_another_reads) {
  __shared__ float total;
  if (T == 0) total = x[I];
  __syncthreads();
  float seen = __shfl_xor_sync(~0u, total, 1);  //! race on shared memory
  UNLESS_FAULTY(__syncthreads());
  if (T == 63) total = x[I];  //!
  y[I] = seen;
}

KERNEL(neighbouring_bytes) {
  __shared__ unsigned char flags[64];
  flags[T / (1 + FAULTY)] = T;  //! race on shared memory
  __syncthreads();
  y[I] = flags[T / 2];
}

KERNEL(histogram_without_atomics) {
  if (FAULTY) state[T % 16] += 1;  //! race on global memory
  else atomicAdd(state + T % 16, 1);
}

KERNEL(blocks_share_an_output) {
  y[FAULTY ? T : I] = x[I];  //! race on global memory
}

KERNEL(barrier_taken_for_the_grid) {
  y[I] = x[I];  //! race on global memory
  __syncthreads();
  if (I == n - 1) state[0] = y[FAULTY ? 0 : I - 63];  //!
}

KERNEL(cleared_inside_the_kernel) {
  if (FAULTY ? I == 0 : T == 0) state[FAULTY ? 0 : blockIdx.x] = 0;  //! race on global memory
  __syncthreads();
  atomicAdd(state + (FAULTY ? 0 : blockIdx.x), 1);  //!
}

KERNEL(sum_read_before_it_is_whole) {
  atomicAdd(state + blockIdx.x, 1);  //! race on global memory
  UNLESS_FAULTY(__syncthreads());
  if (T == 63) y[I] = state[blockIdx.x];  //!
}

KERNEL(block_atomic_across_blocks) {
  atomicAdd_block(state + (FAULTY ? 0 : blockIdx.x), 1);  //! race on global memory
}

template <bool TO_DEVICE> __device__ bool is_last_block(int* tickets) {
  __shared__ bool last;
  if (T == 0) {
    if (TO_DEVICE) __threadfence();
    else __threadfence_block();
    last = atomicAdd(tickets, 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

KERNEL(last_block_with_too_narrow_a_fence) {
  y[I] = x[I];  //! race on global memory
  __syncthreads();
  if (!is_last_block<!FAULTY>(state)) return;
  if (T < 4) state[1 + T] = y[64 * T + 5];  //!
  if (T == 0) state[0] = 0;
}

KERNEL(lock_without_a_fence) {
  while (atomicCAS(state, 0, 1)) {}
  UNLESS_FAULTY(__threadfence());
  state[1] += 1;  //! race on global memory
  UNLESS_FAULTY(__threadfence());
  atomicExch(state, 0);
}

KERNEL(flag_raised_before_the_data) {
  volatile int* ready = state;
  if (T) return;
  if (blockIdx.x) while (!ready[blockIdx.x - 1]) {}
  __threadfence();
  float sum = x[I] + (blockIdx.x ? y[I - 64] : 0);  //! race on global memory
  if (FAULTY) ready[blockIdx.x] = 1;
  y[I] = sum;  //!
  UNLESS_FAULTY((__threadfence(), ready[blockIdx.x] = 1));
}

KERNEL(consumer_skips_the_named_barrier) {
  __shared__ float tile[32];
  if (T < 32) {
    tile[T] = x[I];  //! race on shared memory
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  } else {
    UNLESS_FAULTY(asm volatile("bar.sync 1, 64;" ::: "memory"));
    y[I] = tile[63 - T];  //!
  }
}

KERNEL(barrier_in_both_branches) {
  if (FAULTY ? T % 2 : blockIdx.x % 2) {
    y[I] = x[I];
    __syncthreads();  //! divergent barrier
    atomicAdd(state, 1);
  } else {
    atomicMax(state + 1, T);
    __syncthreads();  //!
    y[I] = 0;
  }
}

KERNEL(full_mask_in_a_branch) {
  if (T < 16) y[I] = __shfl_xor_sync(FAULTY ? ~0u : 0xffff, x[I], 1);  //! deadlock
  __syncthreads();  //!
}

KERNEL(barrier_for_more_threads_than_exist) {
  asm volatile("bar.sync 1, %0;" ::"r"(FAULTY ? 96 : 64));  //! deadlock
}

KERNEL(assumes_a_power_of_two) {
  assert(n % (FAULTY ? 512 : 256) == 0);  //! failed assert
}

KERNEL(unsigned_countdown) {
  for (unsigned i = n; FAULTY ? i >= state[0] : i > state[0]; --i) asm volatile("");  //! endless loop
}

KERNEL(waits_for_a_flag_that_never_comes) {
  if (I == n - 1) atomicExch(state, 1);
  if (T == 0) while (atomicAdd(state + FAULTY, 0) == 0) {}  //! endless loop
}

__device__ __noinline__ float depth(const float* x, int n) {
  return n == 0 ? 0 : sqrtf(depth(x, n - 2) + x[0]);  //! stack overflow
}
KERNEL(recursion_steps_over_its_base) {
  y[I] = depth(x, n / 16 + FAULTY);
}

__device__ float half_of(float v) { return v / 2; }
__device__ float (*activations[2])(float) = {half_of};
KERNEL(empty_slot_in_a_function_table) {
  y[I] = activations[state[0] + FAULTY](x[I]);  //! call through a wild pointer
}
