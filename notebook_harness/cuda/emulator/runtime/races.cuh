// Which accesses are ordered before which.
//
// Every access gets a stamp. From the top bit down it holds: UNSETTLED, the block's number, the
// block's clock, the thread and the site. The clock ticks whenever threads meet or fence, so "was
// that before the last barrier?" is one comparison.
//
// A cell of memory keeps the stamps of its last writer and of one reader: the first that nothing
// since is ordered after. Threads run one at a time, so if any reader races with a later write,
// that one nearly always does, and the reversed order covers the rest.
//
// A reader is "settled" if it found that the whole block may read the cell. While such a reader
// is no older than Launch::floor, more reads have nothing to check or record, and the kernel
// does them inline.
#pragma once

#include "support.cuh"

constexpr u64 TICK = 1ull << (SITE_BITS + 10), UNSETTLED = 1ull << 63, FOREVER = UNSETTLED - 1;

INLINE u32 site_of(u64 stamp) { return stamp % (1 << SITE_BITS); }
INLINE u32 thread_of(u64 stamp) { return stamp % TICK >> SITE_BITS; }
INLINE u64 stamp_of(const Block* block, const Thread* thread, u32 site) {
  return block->now | thread->index << SITE_BITS | site;
}
INLINE u64 tick(Block* block) { return block->now += TICK; }

// A fence publishes what is ordered before it. A thread that has then read an atomic or a flag
// that another wrote is ordered after all that is published, whichever flag that was.
enum Scope { TO_BLOCK, TO_DEVICE, SCOPES };

EXPORT void nh_fence(Launch* launch, Thread* thread, u32 widest) {
  Block* block = launch->block;
  if (!launch->fences && !(launch->fences = take<u64*>(launch, launch->blocks))) return;
  u64*& fences = launch->fences[block->number];
  if (!fences && !(fences = take<u64>(launch, (launch->thread_count + 1) * SCOPES))) return;
  const Warp* warp = block->warps + thread->index / WARP_SIZE;
  u32 lane = thread->index % WARP_SIZE, first = thread->index - lane;
  bool beyond_warp = warp->warps_synced;
  u32 from = beyond_warp ? 0 : first, to = beyond_warp ? launch->thread_count : first + WARP_SIZE;
  u64 now = tick(block);
#pragma unroll 1
  for (u32 scope = 0; scope <= widest; ++scope) {
    fences[launch->thread_count * SCOPES + scope] = block->barrier;
#pragma unroll 1
    for (u32 other = from; other < min(to, launch->thread_count); ++other) {
      u64 known = beyond_warp ? warp->warps_synced[other / WARP_SIZE] : 0;
      if (other - first < WARP_SIZE) {
        known = max(known, warp->synced);
        if (warp->lanes_synced) known = max(known, warp->lanes_synced[lane * WARP_SIZE + other - first]);
      }
      fences[other * SCOPES + scope] = max(fences[other * SCOPES + scope], other == thread->index ? now : known);
    }
  }
}

OUTLINE bool is_ordered_by_rare_means(Launch* launch, const Thread* thread, u64 stamp) {
  const Block* block = launch->block;
  u64 number = stamp >> launch->block_shift;
  u32 other = thread_of(stamp);
  if (number == block->number) {
    const Warp* warp = block->warps + thread->index / WARP_SIZE;
    if (warp->warps_synced && stamp < warp->warps_synced[other / WARP_SIZE]) return true;
    if (warp->lanes_synced && other / WARP_SIZE == thread->index / WARP_SIZE &&
        stamp < warp->lanes_synced[thread->index % WARP_SIZE * WARP_SIZE + other % WARP_SIZE])
      return true;
  }
  const u64* fences = thread->acquired && launch->fences ? launch->fences[number] : nullptr;
  if (!fences) return false;
  fences += number == block->number ? TO_BLOCK : TO_DEVICE;
  if (stamp < fences[other * SCOPES] || stamp < fences[launch->thread_count * SCOPES]) return true;
  // The atomic that signals comes after the fence.
  return launch->accesses[site_of(stamp)].flags & STRONG && fences[other * SCOPES];
}

INLINE bool is_before_barrier(const Block* block, u64 stamp) { return stamp >= block->start && stamp < block->barrier; }

// Whether the access with this stamp is sure to come before what the thread does now.
INLINE bool is_ordered(Launch* launch, const Thread* thread, u64 stamp) {
  const Block* block = launch->block;
  if (stamp >> launch->block_shift == block->number) {
    u32 other = thread_of(stamp), warp = thread->index / WARP_SIZE;
    if (stamp < block->barrier || other == thread->index) return true;
    if (other / WARP_SIZE == warp && stamp < block->warps[warp].synced) return true;
  }
  return is_ordered_by_rare_means(launch, thread, stamp);
}

// Two unordered accesses met in one cell, and one of them writes.
OUTLINE void conflict(Launch* launch, const Thread* thread, u32 kind, u32 site, u64 address, u64 stamp) {
  u32 mine = launch->accesses[site].flags, theirs = launch->accesses[site_of(stamp)].flags;
  u64 number = stamp >> launch->block_shift;
  if (mine & theirs & STRONG && (number == launch->block->number || !((mine | theirs) & BLOCK_SCOPE))) return;
  if (kind == SAME_VALUE_RACE && mine & theirs & IN_LIBRARY) return;
  record(launch, kind, site, thread->index, address, site_of(stamp), thread_of(stamp), number);
}

// Lanes of one warp meet. `everyone` says that the mask named every lane that exists.
INLINE void order_lanes(Launch* launch, Warp* warp, u32 group, bool everyone) {
  warp->changed = tick(launch->block);
  if (everyone) {
    warp->synced = warp->changed;
    return;
  }
  if (!warp->lanes_synced && !(warp->lanes_synced = take<u64>(launch, WARP_SIZE * WARP_SIZE))) return;
#pragma unroll 1
  for (u32 other = 0; other < WARP_SIZE; ++other) {
    u64 known = group >> other & 1 ? warp->changed : 0;
    for (u32 rest = group; rest && !(group >> other & 1); rest &= rest - 1)
      known = max(known, warp->lanes_synced[(__ffs(rest) - 1) * WARP_SIZE + other]);
    for (u32 rest = group; rest && known; rest &= rest - 1)
      warp->lanes_synced[(__ffs(rest) - 1) * WARP_SIZE + other] = known;
  }
}

// A warp reaches a barrier that is for part of the block, and brings along all that it is ordered after.
EXPORT void nh_arrive(Launch* launch, Thread* thread, u32 barrier) {
  Block* block = launch->block;
  u32 warp = thread->index / WARP_SIZE;
  if (!block->arrivals && !(block->arrivals = take<u64>(launch, BARRIERS * WARP_SIZE))) return;
  u64* known = block->arrivals + barrier % BARRIERS * WARP_SIZE;
  if (const u64* brought = block->warps[warp].warps_synced)
#pragma unroll 1
    for (u32 other = 0; other < WARP_SIZE; ++other) known[other] = max(known[other], brought[other]);
  known[warp] = block->warps[warp].changed = tick(block);
  block->arrived[barrier % BARRIERS] |= 1u << warp;
}

INLINE void depart(Launch* launch, Warp* warp, u32 barrier) {
  if (!warp->warps_synced && !(warp->warps_synced = take<u64>(launch, WARP_SIZE))) return;
#pragma unroll 1
  for (u32 other = 0; other < WARP_SIZE; ++other)
    warp->warps_synced[other] = max(warp->warps_synced[other], launch->block->arrivals[barrier * WARP_SIZE + other]);
}
