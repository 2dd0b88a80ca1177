// Volatile, flags, locks, the read-only cache, and variables that are never set.

#include "planted.h"

KERNEL(volatile_counter) {
  if (FAULTY) *(volatile int*)state += 1;  //! lost update in global memory
  else atomicAdd(state, 1);
}

KERNEL(volatile_update_among_atomics) {
  if (FAULTY && I == 100) *(volatile int*)state += 2;  //! lost update in global memory
  else atomicAdd(state, 1);  //!
}

KERNEL(volatile_for_a_barrier) {
  volatile float* v = y;
  v[I] = x[I];  //! race on global memory
  UNLESS_FAULTY(__syncthreads());
  atomicAdd((float*)state, v[I ^ 63]);  //!
}

KERNEL(relaxed_load_and_store) {
  int old = 0;
  ASM("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(old) : "l"(state + (FAULTY ? 0 : blockIdx.x)));
  if (T == 0) ASM("st.relaxed.gpu.s32 [%0], %1;" ::"l"(state + (FAULTY ? 0 : blockIdx.x)), "r"(old + I));  //! lost update in global memory
}

KERNEL(volatile_lock) {
  volatile int* lock = state;
  if (T) return;
#if FAULTY
  while (*lock) {}
  *lock = 1;
#else
  while (atomicCAS(state, 0, 1)) {}
#endif
  __threadfence();
  state[1] += 1;  //! race on global memory
  __threadfence();
  *lock = 0;
}

KERNEL(the_wrong_lock) {
  if (T % 32) return;
  int* lock = state + (FAULTY ? blockIdx.x % 2 : 0);
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  state[2] += 1;  //! race on global memory
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL(lock_with_no_fence_on_entry) {
  while (atomicExch(state, 1)) {}
  UNLESS_FAULTY(__threadfence());
  state[1] += 1;  //! race on global memory
  __threadfence();
  atomicExch(state, 0);
}

template <bool FENCES> __device__ void await(volatile int* flag) {
  while (!*flag) {}
  if (FENCES) __threadfence();
}

KERNEL(reader_has_no_fence) {
  if (I == 0) y[0] = x[0], __threadfence(), atomicExch(state, 1);  //! race on global memory
  if (I == 200) await<!FAULTY>(state), y[1] = y[0];  //!
}

KERNEL(another_flag_than_the_datas) {
  if (I == 0) y[0] = x[0], __threadfence(), atomicExch(state, 1);  //! race on global memory
  if (I == 64) __threadfence(), atomicExch(state + 1, 1);
  if (I == 200) await<true>(state + FAULTY), y[1] = y[0];  //!
}

KERNEL(flag_overwritten_by_a_stranger) {
  if (I == 0) y[0] = x[0], __threadfence(), atomicExch(state, 1);  //! race on global memory
  if (I == 64) await<false>(state), FAULTY ? void(*(volatile int*)state = 2) : void(atomicAdd(state, 1));
  if (I == 64) atomicExch(state + 1, 1);
  if (I != 200) return;
  await<false>(state + 1);
  while (atomicAdd(state, 0) != 2) {}
  __threadfence();
  y[1] = y[0];  //!
}

KERNEL(acquire_within_the_block_alone) {
  if (I == 0) y[0] = x[0], __threadfence(), atomicExch(state, 1);  //! race on global memory
  if (I == 200) await<false>(state), FAULTY ? __threadfence_block() : __threadfence(), y[1] = y[0];  //!
}

KERNEL(release_is_no_fence) {
  if (I == 0) {
    y[0] = x[0];  //! race on global memory
    ASM("st.release.gpu.s32 [%0], 1;" ::"l"(state + FAULTY));
    atomicAdd(state, 1);
  }
  if (I == 200) await<true>(state), y[1] = y[0];  //!
}

KERNEL(ldg_of_what_was_written) {
  y[I] = x[I];  //! __ldg of data that the launch writes
  __syncthreads();
  atomicAdd(state, int(FAULTY ? __ldg(y + (I ^ 1)) : y[I ^ 1]));  //!
}

KERNEL(write_to_what_ldg_read) {
  float step = FAULTY ? __ldg(state + blockIdx.x) : state[blockIdx.x];  //! __ldg of data that the launch writes
  __syncthreads();
  if (T == 5) state[blockIdx.x] = 1;  //!
  y[I] = step;
}

KERNEL(ldg_of_shared_memory) {
  __shared__ float tile[64];
  tile[T] = x[I];
  y[I] = __ldg(FAULTY && n ? tile + T : x + I);  //! address in the wrong kind of memory
}

KERNEL(atomic_on_a_local_variable) {
  int counts[2] = {};
  atomicAdd(FAULTY && n ? counts + T % 2 : state, 1);  //! address in the wrong kind of memory
  y[I] = counts[0];
}

KERNEL(sum_that_starts_from_nothing) {
  float sum;
  UNLESS_FAULTY(sum = 0);
  for (int i = 0; i < n / 64; ++i) sum += x[i];  //! read of a variable that was never set
  y[I] = sum;  //!
}

KERNEL(set_in_one_branch) {
  int sign;
  if (x[I] > 100) sign = 1;
  else UNLESS_FAULTY(sign = -1);
  y[I] = sign * x[I];  //! read of a variable that was never set
}

KERNEL(unset_through_shared_memory_and_a_shuffle) {
  __shared__ float tile[64];
  float peak[2];
  UNLESS_FAULTY(peak[0] = peak[1] = -INFINITY);
  for (int i = 0; i < 2; ++i) peak[i] = fmaxf(peak[i], x[I]);  //! read of a variable that was never set
  tile[T] = __shfl_xor_sync(~0u, peak[0] + peak[1], 1);
  __syncthreads();
  y[I] = tile[63 - T];  //!
}

KERNEL(unset_flag_decides) {
  bool skip;
  UNLESS_FAULTY(skip = false);
  if (x[I] < 0) skip = true;
  if (!skip) y[I] = 1;  //! read of a variable that was never set
}
