// Releases the lanes that wait at a warp operation.
#pragma once

#include "ordering.cuh"
#include "products.cuh"

constexpr u32 ALL_LANES = ~0u, WORDS_OFFERED = OFFER_BYTES / sizeof(u64);

INLINE u64 awaited(const Thread* thread) { return *(const u64*)&thread->group; }
INLINE u32 meeting_of(const Thread* thread) { return thread->meeting % ALIGNED; }

INLINE u32 lanes_in_state(const Thread* lanes, u32 count, u32 states) {
  u32 found = 0;
#pragma unroll 1
  for (u32 lane = 0; lane < count; ++lane) found |= (states >> lanes[lane].state & 1) << lane;
  return found;
}

OUTLINE void count_votes(const Warp* warp, Thread* lanes, u32 group) {
  u32 ballot = 0;
  for (u32 rest = group; rest; rest &= rest - 1)
    if (warp->offered[WORDS_OFFERED * (__ffs(rest) - 1)]) ballot |= rest & -rest;
  for (u32 rest = group; rest; rest &= rest - 1) lanes[__ffs(rest) - 1].ballot = ballot;
}

OUTLINE void check_same_matrix(Launch* launch, const Warp* warp, const Thread* lanes) {
#pragma unroll 1
  for (u32 word = WORDS_OFFERED; word < WORDS_OFFERED * WARP_SIZE; ++word)
    if (warp->offered[word] != warp->offered[word % WORDS_OFFERED])
      return record_pair(launch, UNEQUAL_MATRICES, lanes, lanes + word / WORDS_OFFERED);
}

// The lanes of `group` have all come. `named` are those of their mask that exist.
INLINE void meet(Launch* launch, Thread* lanes, u32 count, u32 group, u32 named) {
  Warp* warp = launch->warp;
  u32 meeting = meeting_of(lanes + __ffs(group) - 1);
  bool everyone = named == ALL_LANES >> (WARP_SIZE - count), orders = meeting == WARP_SYNC;
  u64 now = warp->changed = tick(launch->block);
  if (everyone) warp->converged = now;
  if (everyone && orders) warp->synced = now;
  if (orders && (has_news(launch->block) || !everyone)) share(launch, lanes, count, named, everyone ? 0 : now);
  if (meeting <= VOTE && has_news(launch->block)) share_news(launch, lanes, count, named);
  if (meeting == VOTE) count_votes(warp, lanes, group);
  else if (meeting == MATRIX_PRODUCT) multiply(launch, warp);
  else if (meeting == MATRIX_IN_MEMORY) check_same_matrix(launch, warp, lanes);
  else if (group == ALL_LANES) nh_copy(warp->snapshot, warp->offered, sizeof warp->offered);
  else
    for (u32 rest = group; rest; rest &= rest - 1)
      warp->snapshot[WORDS_OFFERED * (__ffs(rest) - 1)] = warp->offered[WORDS_OFFERED * (__ffs(rest) - 1)];
}

// Frees each group of lanes that all wait at the same operation with the same mask. Lanes that have left don't count.
OUTLINE bool release_lanes(Launch* launch, Thread* lanes, u32 count) {
  u32 existing = ALL_LANES >> (WARP_SIZE - count), alive = lanes_in_state(lanes, count, ~0u << READY);
  bool released = false;
  for (u32 waiting = lanes_in_state(lanes, count, 1 << AT_WARP_OPERATION); waiting;) {
    Thread* first = lanes + __ffs(waiting) - 1;
    u32 mask = first->group, group = 0;
    for (u32 rest = waiting; rest; rest &= rest - 1)
      if (awaited(lanes + __ffs(rest) - 1) == awaited(first)) group |= rest & -rest;
    waiting &= ~group;
    if (group & ~mask || (first->meeting & ALIGNED && alive != ALL_LANES)) {
      Thread* culprit = group & ~mask ? lanes + __ffs(group & ~mask) - 1 : first;
      nh_fault(launch, culprit, group & ~mask ? OUTSIDE_MASK : PARTIAL_WARP, culprit->site, mask);
      launch->stopped = 1;
      return false;
    }
    if (mask & alive & ~group) continue;
    released = true;
    meet(launch, lanes, count, group, mask & existing);
    for (u32 rest = group; rest; rest &= rest - 1) {
      lanes[__ffs(rest) - 1].group = group;
      lanes[__ffs(rest) - 1].state = READY;
    }
  }
  return released;
}

// Lanes at one `activemask` count as converged. The earliest go first, so that they can catch up.
OUTLINE void release_converged(Thread* lanes, u32 count) {
  u32 site = ~0u, group = 0;
#pragma unroll 1
  for (u32 lane = 0; lane < count; ++lane) {
    if (lanes[lane].state != AT_ACTIVE_MASK || lanes[lane].site > site) continue;
    group = (lanes[lane].site == site ? group : 0) | 1u << lane;
    site = lanes[lane].site;
  }
  for (u32 rest = group; rest; rest &= rest - 1) {
    lanes[__ffs(rest) - 1].group = group;
    lanes[__ffs(rest) - 1].state = READY;
  }
}

enum Across { MATCH, SUM, MIN, MAX, AND, OR, XOR };

// Combines what the lanes of the thread's group offered, as signed numbers.
EXPORT u64 nh_across(Launch* launch, Thread* thread, u32 operation) {
  const u64* snapshot = launch->warp->snapshot;
  long long own = snapshot[WORDS_OFFERED * thread->lane];
  long long result = operation == MATCH || operation == SUM || operation == XOR ? 0 : own;
  for (u32 rest = thread->group; rest; rest &= rest - 1) {
    long long value = snapshot[WORDS_OFFERED * (__ffs(rest) - 1)];
    if (operation == MATCH) result |= value == own ? rest & -rest : 0;
    else if (operation == SUM) result += value;
    else if (operation == MIN) result = min(result, value);
    else if (operation == MAX) result = max(result, value);
    else result = operation == AND ? result & value : operation == OR ? result | value : result ^ value;
  }
  return result;
}
