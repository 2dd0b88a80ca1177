// The host's services, and the list of faults.
#pragma once

#include "state.cuh"

#define EXPORT extern "C" __device__
#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__

// native.py supplies these. nh_resume runs a thread until it next stops, and gives its ThreadState.
EXPORT u32 nh_resume(u8* kernel, Launch* launch, Thread* thread, u8* frame);
EXPORT void nh_fill(void* start, u32 byte, u64 count);
EXPORT void* calloc(size_t count, size_t size);
EXPORT int PyErr_CheckSignals();

// Repeats of a fault are counted. Half of the list is kept for errors.
OUTLINE void record(Launch* launch, u32 kind, u32 site, u32 thread, u64 address, u32 other_site, u32 other_thread,
                    u64 other_block) {
#pragma unroll 1
  for (u32 i = 0; i < launch->fault_count; ++i) {
    Fault* seen = launch->faults + i;
    if (seen->kind == kind && seen->site == site && seen->other_site == other_site) {
      ++seen->count;
      return;
    }
  }
  if (launch->fault_count >= (kind < FIRST_WARNING ? MAX_FAULTS : MAX_FAULTS / 2)) return;
  u64 block = launch->block ? launch->block->number : 0;
  launch->faults[launch->fault_count++] =
      {kind, site, other_site, thread, other_thread, block, other_block, address, 1};
}

INLINE void record_pair(Launch* launch, u32 kind, const Thread* one, const Thread* other) {
  record(launch, kind, one->site, one->index, 0, other->site, other->index, launch->block->number);
}

EXPORT void nh_fault(Launch* launch, Thread* thread, u32 kind, u32 site, u64 address) {
  record(launch, kind, site, thread->index, address, 0, 0, 0);
}

// Zeroed memory that lasts until nh_release. If there is none, this gives null and stops the launch.
OUTLINE void* take_bytes(Launch* launch, u64 bytes) {
  u64* memory = (u64*)calloc(bytes + 16, 1);
  if (!memory) {
    record(launch, OUT_OF_MEMORY, 0, 0, bytes, 0, 0, 0);
    launch->stopped = 1;
    return nullptr;
  }
  memory[0] = (u64)launch->owned;
  launch->owned = memory;
  return memory + 2;
}

template <typename T> INLINE T* take(Launch* launch, u64 count) { return (T*)take_bytes(launch, count * sizeof(T)); }

EXPORT void nh_release(Launch* launch) {
  while (u64* memory = launch->owned) {
    launch->owned = (u64*)memory[0];
    free(memory);
  }
}

INLINE Allocation* allocation_of(Launch* launch, u64 address) {
  return launch->allocations + (address >> 32 ? address >> FAR_SHIFT : address >> NEAR_SHIFT) % ALLOCATIONS;
}

EXPORT u32 nh_space(Launch* launch, Thread*, u64 address) { return allocation_of(launch, address)->space; }
