// Releases threads that wait at warp operations and barriers.
#pragma once

#include "races.cuh"

INLINE bool finished(const Thread* thread) { return thread->state <= EXITED; }

// What one thread of a group has acquired, all have once they meet.
OUTLINE void share_acquired(Thread* threads, u32 count, u32 lanes, u32 state) {
  u32 acquired = 0;
#pragma unroll 1
  for (u32 pass = 0; pass < 2; ++pass)
#pragma unroll 1
    for (u32 i = 0; i < count; ++i)
      if (lanes >> i % WARP_SIZE & 1 && threads[i].state == state)
        threads[i].acquired = acquired |= threads[i].acquired;
}

// Frees each group of lanes that all wait with the same mask. Lanes that have left don't count.
INLINE bool release_warp(Launch* launch, Thread* lanes, u32 count) {
  u32 alive = 0, waiting = 0, existing = ~0u >> (WARP_SIZE - count);
#pragma unroll 1
  for (u32 lane = 0; lane < count; ++lane) {
    alive |= u32(!finished(lanes + lane)) << lane;
    waiting |= u32(lanes[lane].state == AT_WARP_OPERATION) << lane;
  }
  bool released = false;
  while (waiting) {
    u32 mask = lanes[__ffs(waiting) - 1].mask, group = 0, ballot = 0;
#pragma unroll 1
    for (u32 lane = 0; lane < count; ++lane) {
      if (!(waiting >> lane & 1) || lanes[lane].mask != mask) continue;
      group |= 1u << lane;
      ballot |= u32(lanes[lane].offered != 0) << lane;
    }
    waiting &= ~group;
    if (mask & alive & ~group) continue;
    released = true;
    if (launch->block->observed) share_acquired(lanes, count, group, AT_WARP_OPERATION);
    order_lanes(launch, launch->block->warps + lanes->index / WARP_SIZE, mask & existing, !(existing & ~mask));
#pragma unroll 1
    for (u32 lane = 0; lane < count; ++lane) {
      if (!(group >> lane & 1)) continue;
      lanes[lane].snapshot = lanes[lane].offered;
      lanes[lane].group = group & mask;
      lanes[lane].ballot = ballot & mask;
      lanes[lane].state = READY;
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
EXPORT u64 nh_across(Launch*, Thread* thread, u32 operation) {
  const Thread* lanes = thread - thread->index % WARP_SIZE;
  long long own = thread->snapshot, result = operation == MATCH || operation == SUM || operation == XOR ? 0 : own;
  for (u32 rest = thread->group; rest; rest &= rest - 1) {
    long long value = lanes[__ffs(rest) - 1].snapshot;
    if (operation == MATCH) result |= value == own ? rest & -rest : 0;
    else if (operation == SUM) result += value;
    else if (operation == MIN) result = min(result, value);
    else if (operation == MAX) result = max(result, value);
    else result = operation == AND ? result & value : operation == OR ? result | value : result ^ value;
  }
  return result;
}

OUTLINE void check_barrier_sites(Launch* launch, const Thread* one, const Thread* other) {
  if (!one->mask || !other->mask) return;
  if (one->index / WARP_SIZE == other->index / WARP_SIZE) record_pair(launch, DIVERGENT_BARRIER, one, other);
  else if (!one->expected) record_pair(launch, SPLIT_BARRIER, one, other);
}

// Frees the threads at one barrier, if all that it waits for have come.
INLINE bool release_barrier(Launch* launch, const Thread* first, bool all_waiting) {
  Block* block = launch->block;
  Thread* end = block->threads + launch->thread_count;
  u32 barrier = first->barrier, expected = first->expected, arrivals = 0, votes = 0, warps = 0, elsewhere = 0;
  const Thread* previous = first;
#pragma unroll 1
  for (Thread* thread = block->threads; thread < end; ++thread) {
    if (thread->state != AT_BARRIER || thread->barrier != barrier) {
      elsewhere |= u32(!finished(thread)) << thread->index / WARP_SIZE;
      continue;
    }
    if (previous->site != thread->site && previous < thread) check_barrier_sites(launch, thread, previous);
    previous = thread;
    ++arrivals;
    votes += thread->offered != 0;
    warps |= 1u << thread->index / WARP_SIZE;
  }
  if (expected ? warps & elsewhere || __popc(warps | block->arrived[barrier]) * WARP_SIZE < expected
               : elsewhere || !all_waiting)
    return false;
  if (block->observed) share_acquired(block->threads, launch->thread_count, ~0u, AT_BARRIER);
  if (expected) {
    for (u32 rest = warps; rest; rest &= rest - 1)
      nh_arrive(launch, block->threads + (__ffs(rest) - 1) * WARP_SIZE, barrier);
    for (u32 rest = warps; rest && !launch->stopped; rest &= rest - 1)
      depart(launch, block->warps + __ffs(rest) - 1, barrier);
    block->arrived[barrier] = 0;
  } else {
    block->barrier = tick(block);
  }
#pragma unroll 1
  for (Thread* thread = block->threads; thread < end; ++thread) {
    if (thread->state != AT_BARRIER || thread->barrier != barrier) continue;
    thread->group = arrivals;
    thread->ballot = votes;
    thread->state = READY;
  }
  return true;
}

OUTLINE bool release_a_barrier(Launch* launch, bool all_waiting) {
  u32 tried = 0;
#pragma unroll 1
  for (Thread* thread = launch->block->threads; thread < launch->block->threads + launch->thread_count; ++thread) {
    if (thread->state != AT_BARRIER || tried >> thread->barrier & 1) continue;
    if ((all_waiting || thread->expected) && release_barrier(launch, thread, all_waiting)) return true;
    tried |= 1 << thread->barrier;
  }
  return false;
}

// Names a thread that is stuck, and one that it waits for.
OUTLINE void record_deadlock(Launch* launch, u32 state) {
  Thread* stuck = launch->block->threads;
  while (stuck->state != state) ++stuck;
  Thread* awaited = stuck;
#pragma unroll 1
  for (Thread* other = launch->block->threads; other < launch->block->threads + launch->thread_count; ++other) {
    bool wanted = other->index / WARP_SIZE == stuck->index / WARP_SIZE && stuck->mask >> other->index % WARP_SIZE & 1;
    bool elsewhere = other->state != state ||
                     (state == AT_BARRIER ? other->barrier != stuck->barrier : other->mask != stuck->mask);
    if (awaited == stuck && (wanted || state == AT_BARRIER) && elsewhere && !finished(other)) awaited = other;
  }
  record_pair(launch, DEADLOCK, stuck, awaited);
}
