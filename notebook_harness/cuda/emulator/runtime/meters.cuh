// Coalescing and bank conflicts. Lanes run one at a time, so their addresses are kept until the
// warp stops: the n-th time that each lane ran an instruction then makes one request.
#pragma once

#include "support.cuh"

constexpr u32 SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, MAX_ROWS = 1 << 18;

INLINE bool add_if_new(u64* values, u32& count, u64 value) {
#pragma unroll 1
  for (u32 i = count; i--;)
    if (values[i] == value) return false;
  values[count++] = value;
  return true;
}

// Shared memory serves 128 bytes a pass, so wide accesses go by half or quarter warps.
OUTLINE void count_request(Launch* launch, Meter* meter, u32 row) {
  u64 sectors[WARP_SIZE], words[WARP_SIZE];
  u32 sector_count = 0, lanes = BANKS * BANK_BYTES / max(meter->bytes, BANK_BYTES);
  bool shared = false;
#pragma unroll 1
  for (u32 first = 0; first < WARP_SIZE; first += lanes) {
    u32 word_count = 0, passes = 0;
    u8 depth[BANKS];
    nh_fill(depth, 0, BANKS);
#pragma unroll 1
    for (u32 lane = first; lane < first + lanes; ++lane) {
      if (meter->seen[lane] <= row) continue;
      u64 address = meter->addresses[row * WARP_SIZE + lane];
      const Allocation* allocation = allocation_of(launch, address);
      if (allocation->space == GLOBAL_SPACE) {
        ++meter->executions;
        add_if_new(sectors, sector_count, address / SECTOR_BYTES);
      } else if (allocation->space == SHARED_SPACE) {
        u64 word = (allocation->offset + address - allocation->address) / BANK_BYTES;
        if (!depth[word % BANKS]) words[word_count++] = word;
        else if (!add_if_new(words, word_count, word)) continue;
        passes = max(passes, u32(++depth[word % BANKS]));
      }
    }
    if (passes) meter->bank_conflicts += passes - 1;
    shared |= passes != 0;
  }
  meter->shared_requests += shared;
  meter->requests += sector_count != 0;
  meter->sectors += sector_count;
}

OUTLINE void count_requests(Launch* launch) {
  for (Meter* meter = launch->pending_meters; meter; meter = meter->next) {
    for (u32 row = 0; row < meter->rows; ++row) count_request(launch, meter, row);
    meter->rows = 0;
    nh_fill(meter->seen, 0, sizeof meter->seen);
  }
  launch->pending_meters = nullptr;
}

EXPORT void nh_meter(Launch* launch, Thread* thread, u32 number, u32 bytes, u64 address) {
  Meter* meter = launch->meters + number;
  u32 lane = thread->lane;
  if (meter->seen[lane] == MAX_ROWS) count_requests(launch);
  if (meter->seen[lane] == meter->capacity) {
    u32 capacity = max(2 * meter->capacity, 4);
    u64* larger = take<u64>(launch, capacity * WARP_SIZE);
    if (!larger) return;
#pragma unroll 1
    for (u32 i = 0; i < meter->capacity * WARP_SIZE; ++i) larger[i] = meter->addresses[i];
    meter->addresses = larger;
    meter->capacity = capacity;
    meter->bytes = bytes;
  }
  if (!meter->rows) {
    meter->next = launch->pending_meters;
    launch->pending_meters = meter;
  }
  meter->addresses[meter->seen[lane]++ * WARP_SIZE + lane] = address;
  meter->rows = max(meter->rows, meter->seen[lane]);
}
