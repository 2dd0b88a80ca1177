// Stamps, and vector clocks over them.
//
// Every access gets a stamp. From the top bit down it holds: UNSETTLED, the block's number, the
// block's clock, the thread and the site. The clock ticks whenever threads meet or fence, so "was
// that before the last barrier?" is one comparison.
//
// All other order is kept in vector clocks. One is a binary tree over the bits of (block, thread):
// a node says that all threads under it are known up to its time. So a block or a warp takes one
// node. Trees share their nodes, which are counted, and copied when a shared one has to change.
#pragma once

#include "support.cuh"

// A thread's number has one bit more than a block needs. With it set, it names the thread's asynchronous copies.
constexpr u32 LANE_BITS = 5, THREAD_BITS = 11, COPIER = 1 << (THREAD_BITS - 1);
constexpr u64 TICK = 1ull << (SITE_BITS + THREAD_BITS), UNSETTLED = 1ull << 63, FOREVER = UNSETTLED - 1;

INLINE u32 site_of(u64 stamp) { return stamp % (1 << SITE_BITS); }
INLINE u32 thread_of(u64 stamp) { return stamp % TICK >> SITE_BITS; }
INLINE u64 stamp_of(const Block* block, const Thread* thread, u32 site) {
  return block->now | thread->index << SITE_BITS | site;
}
INLINE u64 tick(Block* block) { return block->now += TICK; }

// An access that is still going on has the last time that its block's clock can hold. Nothing comes after it.
INLINE u64 never(const Launch* launch) { return (1ull << launch->block_shift) - TICK; }
INLINE bool is_unfinished(const Launch* launch, u64 stamp) { return !(~stamp & never(launch)); }

INLINE u32 key_bits(const Launch* launch) { return 63 - launch->block_shift + THREAD_BITS; }

INLINE Clock* hold(Clock* clock) {
  if (clock) ++clock->references;
  return clock;
}

OUTLINE void drop(Launch* launch, Clock* clock) {
  if (!clock || --clock->references) return;
  drop(launch, clock->halves[0]);
  drop(launch, clock->halves[1]);
  give_back(launch->spare_clocks, clock);
}

// Takes over the reference to `clock`.
INLINE void replace(Launch* launch, Clock*& slot, Clock* clock) {
  drop(launch, slot);
  slot = clock;
}

OUTLINE bool covers(const Launch* launch, const Clock* clock, u64 stamp) {
  u64 key = stamp >> launch->block_shift << THREAD_BITS | thread_of(stamp);
  for (u32 bit = key_bits(launch); clock; clock = clock->halves[key >> (--bit & 63) & 1])
    if (stamp < clock->time) return true;
  return false;
}

// Adds what the running block did before `time`, in the threads that differ from `thread` in the low `bits` alone.
OUTLINE void learn(Launch* launch, Clock** slot, u32 thread, u32 bits, u64 time) {
  u64 key = launch->block->number << THREAD_BITS | thread;
  for (u32 bit = key_bits(launch);; slot = (*slot)->halves + (key >> --bit & 1)) {
    Clock* old = *slot;
    if (old && old->time >= time) return;
    if (!old || old->references > 1) {
      Clock* own = take_spare(launch, launch->spare_clocks);
      if (!own) return;
      *own = old ? Clock{{hold(old->halves[0]), hold(old->halves[1])}, old->time, 1} : Clock{{}, 0, 1};
      replace(launch, *slot, own);
    }
    if (bit == bits) break;
  }
  (*slot)->time = time;
}

// Gives one of its arguments wherever it can, so that the next join finds equal pointers and stops early.
OUTLINE Clock* join(Launch* launch, Clock* first, Clock* second) {
  if (!first || !second || first == second) return hold(first ? first : second);
  Clock* low = join(launch, first->halves[0], second->halves[0]);
  Clock* high = join(launch, first->halves[1], second->halves[1]);
  u64 time = max(first->time, second->time);
  auto is_result = [&](Clock* one) { return one->halves[0] == low && one->halves[1] == high && one->time == time; };
  if (Clock* same = is_result(second) ? second : is_result(first) ? first : nullptr) {
    drop(launch, low);
    drop(launch, high);
    return hold(same);
  }
  Clock* joined = take_spare(launch, launch->spare_clocks);
  if (joined) *joined = {{low, high}, time, 1};
  return joined;
}

// Thread after thread asks for the same join, so the last few are remembered.
OUTLINE void merge(Launch* launch, Clock** slot, Clock* other) {
  if (!other || *slot == other) return;
  if (!*slot) return void(*slot = hold(other));
  Join* known = launch->joins + ((u64)*slot + 3 * (u64)other) / sizeof(Clock) % REMEMBERED_JOINS;
  if (known->first != *slot || known->second != other) {
    replace(launch, known->result, join(launch, *slot, other));
    replace(launch, known->first, hold(*slot));
    replace(launch, known->second, hold(other));
  }
  replace(launch, *slot, hold(known->result));
}

OUTLINE void forget(Launch* launch, Clock** knows) {
#pragma unroll 1
  for (u32 kind = 0; kind < KINDS_OF_KNOWLEDGE; ++kind) replace(launch, knows[kind], nullptr);
}
