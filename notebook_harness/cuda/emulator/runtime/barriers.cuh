// A block's sixteen barriers. They count warps: one arrives when all of its living lanes have.
#pragma once

#include "warps.cuh"

INLINE u32 barrier_name(const Thread* thread) { return thread->group >> BARRIER_SHIFT; }
INLINE u32 barrier_count(const Thread* thread) { return thread->group % (1 << BARRIER_SHIFT); }
INLINE u32 lanes_of_warp(const Launch* launch, u32 warp) {
  return min(launch->thread_count - warp * WARP_SIZE, u32(WARP_SIZE));
}

INLINE void order_block(Launch* launch) {
  Block* block = launch->block;
  block->barrier = tick(block);
  if (has_news(block)) share(launch, block->threads, launch->thread_count, ALL_LANES, 0);
}

// The barrier learns all that the warp has done, and all that it knows.
OUTLINE void bring(Launch* launch, Barrier* barrier, u32 warp) {
  Block* block = launch->block;
  collect(launch, barrier->knows, ALL_KINDS, block->threads + warp * WARP_SIZE, lanes_of_warp(launch, warp), ALL_LANES);
  learn(launch, barrier->knows + ORDERED, warp * WARP_SIZE, LANE_BITS, block->warps[warp].changed = tick(block));
}

INLINE void complete(Launch* launch, Barrier* barrier, u32 living_warps) {
  Block* block = launch->block;
  bool everyone = barrier->waiting == living_warps;
  if (everyone) order_block(launch);
  u32 threads = 0, votes = 0;
  for (u32 rest = barrier->waiting; rest; rest &= rest - 1) {
    u32 warp = __ffs(rest) - 1;
    if (!everyone) bring(launch, barrier, warp);
#pragma unroll 1
    for (u32 lane = 0; lane < lanes_of_warp(launch, warp); ++lane) {
      bool present = !finished(block->threads + warp * WARP_SIZE + lane);
      threads += present;
      votes += present && block->warps[warp].offered[WORDS_OFFERED * lane];
    }
  }
  for (u32 rest = barrier->waiting; rest; rest &= rest - 1) {
    u32 warp = __ffs(rest) - 1, count = lanes_of_warp(launch, warp);
    Thread* lanes = block->threads + warp * WARP_SIZE;
    if (!everyone) distribute(launch, barrier->knows, lanes, count, ALL_LANES);
#pragma unroll 1
    for (Thread* thread = lanes; thread < lanes + count; ++thread)
      if (!finished(thread)) thread->group = threads, thread->ballot = votes, thread->state = READY;
  }
  forget(launch, barrier->knows);
  barrier->arrived = barrier->waiting = 0;
  block->barriers_in_use &= ~(1 << (barrier - block->barriers));
}

OUTLINE bool complete_if_full(Launch* launch, Barrier* barrier, u32 living_warps) {
  bool full = barrier->expected ? __popc(barrier->arrived) * WARP_SIZE >= barrier->expected
                                : !(living_warps & ~barrier->arrived);
  if (full) complete(launch, barrier, living_warps);
  return full;
}

// The first of the warp's living lanes, if all of them wait at one barrier.
INLINE Thread* gathered(Launch* launch, u32 warp) {
  Thread *lanes = launch->block->threads + warp * WARP_SIZE, *first = nullptr;
#pragma unroll 1
  for (Thread* thread = lanes; thread < lanes + lanes_of_warp(launch, warp); ++thread) {
    if (finished(thread)) continue;
    if (!first) first = thread;
    if (thread->state != AT_BARRIER || thread->group != first->group || meeting_of(thread) != meeting_of(first))
      return nullptr;
    if (thread->site != first->site && thread->meeting & first->meeting & ALIGNED)
      record_pair(launch, DIVERGENT_BARRIER, thread, first);
  }
  return first;
}

// A count of 0 stands for the whole block.
INLINE bool is_sound(Launch* launch, Thread* thread, const Barrier* barrier, u32 living_warps) {
  u32 count = barrier_count(thread), whole = __popc(living_warps) * WARP_SIZE, kind;
  if (count % WARP_SIZE || (!count && meeting_of(thread) == BARRIER_ARRIVE))
    return nh_fault(launch, thread, BARRIER_COUNT, thread->site, count), false;
  if (!barrier->arrived) return true;
  bool both_aligned = thread->meeting & barrier->first->meeting & ALIGNED;
  if (barrier->arrived >> thread->index / WARP_SIZE & 1) kind = SECOND_ARRIVAL;
  else if ((count ? count : whole) != (barrier->expected ? barrier->expected : whole)) kind = UNEQUAL_COUNTS;
  else if (!count && thread->site != barrier->site && both_aligned) kind = SPLIT_BARRIER;
  else return true;
  record(launch, kind, thread->site, thread->index, 0, barrier->site, barrier->first->index, launch->block->number);
  return kind >= FIRST_WARNING;
}

// Counts the warps that have come, in running order. Gives whether any thread can now go on.
OUTLINE bool release_barriers(Launch* launch) {
  Block* block = launch->block;
  u32 living_warps = 0, counted = 0;
#pragma unroll 1
  for (u32 i = 0; i < launch->thread_count; ++i) living_warps |= u32(!finished(block->threads + i)) << i / WARP_SIZE;
  for (u32 rest = block->barriers_in_use; rest; rest &= rest - 1) counted |= block->barriers[__ffs(rest) - 1].waiting;
  bool released = false;
  for (u32 start = 0, warp; start < launch->thread_count; start += lanes_of_warp(launch, warp)) {
    warp = launch->order[start] / WARP_SIZE;
    Thread* thread = counted >> warp & 1 ? nullptr : gathered(launch, warp);
    if (!thread) continue;
    u32 name = barrier_name(thread);
    if (name >= BARRIERS) nh_fault(launch, thread, BARRIER_NAME, thread->site, name);
    Barrier* barrier = block->barriers + name;
    if (name >= BARRIERS || !is_sound(launch, thread, barrier, living_warps)) return launch->stopped = 1;
    if (!barrier->arrived)
      barrier->first = thread, barrier->site = thread->site, barrier->expected = barrier_count(thread);
    barrier->arrived |= 1u << warp;
    block->barriers_in_use |= 1 << name;
    if (meeting_of(thread) == BARRIER_ARRIVE) {
      bring(launch, barrier, warp);
#pragma unroll 1
      for (Thread* end = block->threads + warp * WARP_SIZE + lanes_of_warp(launch, warp); thread < end; ++thread)
        if (!finished(thread)) thread->state = READY;
      released = true;
    } else {
      barrier->waiting |= 1u << warp;
    }
    released |= complete_if_full(launch, barrier, living_warps);
  }
  // The warp that one was waiting for may have ended instead.
  for (u32 rest = block->barriers_in_use; rest; rest &= rest - 1)
    released |= complete_if_full(launch, block->barriers + __ffs(rest) - 1, living_warps);
  return released;
}

// Names a thread that is stuck, and one that it waits for.
OUTLINE void record_deadlock(Launch* launch, u32 state) {
  Thread* stuck = launch->block->threads;
  while (stuck->state != state) ++stuck;
  Thread* missing = stuck;
#pragma unroll 1
  for (Thread* other = launch->block->threads; other < launch->block->threads + launch->thread_count; ++other) {
    bool wanted = other->index / WARP_SIZE == stuck->index / WARP_SIZE && stuck->group >> other->lane & 1;
    bool elsewhere = other->state != state ||
                     (state == AT_BARRIER ? other->group != stuck->group : awaited(other) != awaited(stuck));
    if (missing == stuck && (wanted || state == AT_BARRIER) && elsewhere && !finished(other)) missing = other;
  }
  record_pair(launch, DEADLOCK, stuck, missing);
}
