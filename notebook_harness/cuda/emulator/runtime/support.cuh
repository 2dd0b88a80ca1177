// The host's services, and the list of faults.
#pragma once

#include "state.cuh"

#define EXPORT extern "C" __device__
#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__

// native.py supplies these. nh_resume runs a thread until it next stops, and gives its ThreadState.
EXPORT u32 nh_resume(u8* kernel, Launch* launch, Thread* thread, u8* frame);
EXPORT void nh_fill(void* start, u32 byte, u64 count);
EXPORT void nh_copy(void* target, const void* source, u64 count);
// Eight sums: each gains a row of `left` times one of eight neighbouring columns of `right`.
EXPORT void nh_add_products(double* sums, const double* left, const double* right, u64 depth, u64 stride);
EXPORT void* calloc(size_t count, size_t size);
EXPORT int PyErr_CheckSignals();

// Repeats of a fault are counted. Warnings may fill half of the list, and races, which come in crowds, three quarters.
OUTLINE void record(Launch* launch, u32 kind, u32 site, u32 thread, u64 address, u32 other_site, u32 other_thread,
                    u64 other_block) {
  if (launch->tracing && kind != UNSET_VARIABLE) return;
#pragma unroll 1
  for (u32 i = 0; i < launch->fault_count; ++i) {
    Fault* seen = launch->faults + i;
    if (seen->kind == kind && seen->site == site && seen->other_site == other_site) {
      ++seen->count;
      return;
    }
  }
  u32 quarters = kind >= FIRST_WARNING ? 2 : kind > BAD_ACCESS && kind <= NOT_READ_ONLY ? 3 : 4;
  if (launch->fault_count >= MAX_FAULTS / 4 * quarters) return;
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

// Small records are taken many at a time, and go back to `spare`. Their first word is the link.
OUTLINE void* take_record(Launch* launch, void** spare, u32 bytes) {
  constexpr u32 BATCH = 256;
  if (!*spare) {
    u8* batch = take<u8>(launch, BATCH * bytes);
    if (!batch) return nullptr;
#pragma unroll 1
    for (u32 i = 1; i < BATCH; ++i) *(void**)(batch + (i - 1) * bytes) = batch + i * bytes;
    *spare = batch;
  }
  void** first = (void**)*spare;
  *spare = *first;
  return first;
}

template <typename T> INLINE T* take_spare(Launch* launch, T*& spare) {
  return (T*)take_record(launch, (void**)&spare, sizeof(T));
}

template <typename T> INLINE void give_back(T*& spare, T* used) {
  *(T**)used = spare;
  spare = used;
}

INLINE u64 hash_of(u64 key) { return key * 0x9e3779b97f4a7c15 >> 32; }

OUTLINE u64* slot_in(const Table* table, u64 key) {
  u64 slot = hash_of(key);
  while (u64 held = table->pairs[2 * (slot &= table->capacity - 1)]) {
    if (held == key) break;
    ++slot;
  }
  return table->pairs + 2 * slot;
}

INLINE u64 look_up(const Table* table, const void* key) { return table->count ? slot_in(table, (u64)key)[1] : 0; }

OUTLINE void enter(Launch* launch, Table* table, const void* key, u64 value) {
  if (2 * table->count >= table->capacity) {
    Table larger = {nullptr, max(4 * table->capacity, 64ull), table->count};
    if (!(larger.pairs = take<u64>(launch, 2 * larger.capacity))) return;
#pragma unroll 1
    for (u64* pair = table->pairs; pair < table->pairs + 2 * table->capacity; pair += 2)
      if (pair[0]) nh_copy(slot_in(&larger, pair[0]), pair, 2 * sizeof(u64));
    *table = larger;
  }
  u64* pair = slot_in(table, (u64)key);
  table->count += !pair[0];
  pair[0] = (u64)key;
  pair[1] = value;
}

INLINE bool finished(const Thread* thread) { return thread->state <= EXITED; }

INLINE Extras* extras_of(Launch* launch, const Thread* thread) {
  launch->block->used_extras = 1;
  return launch->block->extras + thread->index;
}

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
