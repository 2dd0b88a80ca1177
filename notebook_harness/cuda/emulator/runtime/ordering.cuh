// Which accesses come before which: the causality order of the PTX memory model.
//
// Barriers and __syncwarp order the threads that meet at them. All other order goes through one
// location: a fence and then a strong write release, and a strong read and then a fence acquire.
#pragma once

#include "clocks.cuh"

constexpr u32 ALL_KINDS = ~0u;

// What has been released at one address. An mbarrier is one too.
struct Signal {
  Clock* in_block;  // of an mbarrier, by all arrivals so far
  Clock* on_device;  // of an mbarrier, by its completed phases
  Clock* absorbed;  // is part of `in_block` already
  Clock* withheld;  // of the grid's barrier, by all arrivals so far
  u64 block;  // the one that `in_block` is for
  u64 releaser;  // the stamp of the last release, without its time and site
  u64 initialised;  // the stamp of mbarrier.init: the mbarrier is valid while nothing else has written there
  u32 expected, pending, phase;
  u32 landed;  // the phase that its copies have been finished up to
};

INLINE bool is_before_barrier(const Block* block, u64 stamp) { return stamp >= block->start && stamp < block->barrier; }

INLINE bool knows(Launch* launch, const Thread* thread, u32 kind, u64 stamp) {
  const Block* block = launch->block;
  return block->kinds_known >> kind & 1 && covers(launch, block->extras[thread->index].knows[kind], stamp);
}

INLINE bool is_in_warp(const Launch* launch, const Thread* thread, u64 stamp) {
  return stamp >> launch->block_shift == launch->block->number && (thread_of(stamp) ^ thread->index) < WARP_SIZE;
}

// Whether the access with this stamp is sure to come before what the running thread does now.
OUTLINE bool is_ordered(Launch* launch, const Thread* thread, u64 stamp) {
  if (is_before_barrier(launch->block, stamp)) return true;
  if (is_in_warp(launch, thread, stamp) &&
      (thread_of(stamp) == thread->index ? !is_unfinished(launch, stamp) : stamp < launch->warp->synced))
    return true;
  return knows(launch, thread, ORDERED, stamp);
}

OUTLINE void gain(Launch* launch, const Thread* thread, u32 kind, Clock* clock) {
  if (!clock) return;
  launch->block->kinds_known |= 1 << kind;
  merge(launch, extras_of(launch, thread)->knows + kind, clock);
}

// Reads from now on are no longer spoken for by earlier ones: see Launch::floor in races.cuh.
INLINE u64 mark_change(Launch* launch) {
  u64 now = launch->warp->changed = tick(launch->block);
  launch->floor = max(launch->floor, now);
  return now;
}

// Adds what comes before the running thread's present through its own program order, its warp and its block.
OUTLINE void learn_own_past(Launch* launch, Clock** slot, const Thread* thread) {
  learn(launch, slot, thread->index, THREAD_BITS, launch->block->barrier);
  learn(launch, slot, thread->index, LANE_BITS, launch->warp->synced);
  learn(launch, slot, thread->index, 0, mark_change(launch));
}

OUTLINE Clock* past_of(Launch* launch, const Thread* thread) {
  Clock* past = hold(extras_of(launch, thread)->knows[ORDERED]);
  learn_own_past(launch, &past, thread);
  return past;
}

EXPORT void nh_fence(Launch* launch, Thread* thread, u32 flags) {
  Clock** knows = extras_of(launch, thread)->knows;
  bool device = !(flags & BLOCK_SCOPE);
  if (flags & ACQUIRES) {
    gain(launch, thread, ORDERED, knows[SEEN_IN_BLOCK]);
    if (device) gain(launch, thread, ORDERED, knows[SEEN_ON_DEVICE]);
  }
  if (!(flags & RELEASES)) return;
  replace(launch, knows[FENCED_IN_BLOCK], past_of(launch, thread));
  if (device) replace(launch, knows[FENCED_ON_DEVICE], hold(knows[FENCED_IN_BLOCK]));
  launch->block->kinds_known |= 1 << FENCED_IN_BLOCK | device << FENCED_ON_DEVICE;
}

INLINE Signal* signal_at(Launch* launch, const u8* host) { return (Signal*)look_up(&launch->signals, host); }

// The signal there, made if need be, and without what an earlier block kept for itself.
OUTLINE Signal* claim_signal(Launch* launch, const u8* host, bool shared) {
  Signal* signal = signal_at(launch, host);
  if (!signal) {
    if (!(signal = take<Signal>(launch, 1))) return nullptr;
    enter(launch, &launch->signals, host, (u64)signal);
  }
  if (signal->block != launch->block->number) {
    replace(launch, signal->in_block, nullptr);
    if (shared) replace(launch, signal->on_device, nullptr);
    signal->block = launch->block->number;
  }
  return signal;
}

// A strong read.
OUTLINE void observe(Launch* launch, const Thread* thread, const u8* host, u32 flags) {
  const Signal* signal = signal_at(launch, host);
  if (!signal) return;
#pragma unroll 1
  for (u32 kind = SEEN_IN_BLOCK; kind <= SEEN_ON_DEVICE; ++kind) {
    if (kind == SEEN_IN_BLOCK ? signal->block != launch->block->number : flags & BLOCK_SCOPE) continue;
    Clock* released = kind == SEEN_IN_BLOCK ? signal->in_block : signal->on_device;
    gain(launch, thread, flags & ACQUIRES ? ORDERED : kind, released);
    if ((flags & (TICKET | ACQUIRES)) == TICKET) gain(launch, thread, SEEN_BY_TICKET, released);
  }
}

// A strong write. An atomic passes on what earlier writers released, and a store puts an end to that.
OUTLINE void publish(Launch* launch, const Thread* thread, const u8* host, u32 flags, bool shared) {
  Clock** knows = launch->block->extras[thread->index].knows;
  bool is_atomic = flags & ATOMIC, releases = flags & RELEASES || knows[FENCED_IN_BLOCK];
  if (!releases && (is_atomic || !signal_at(launch, host))) return;
  Signal* signal = claim_signal(launch, host, shared);
  if (!signal) return;
  u64 releaser = launch->block->start | thread->index;
  if (!is_atomic && signal->releaser != releaser) {
    replace(launch, signal->in_block, nullptr);
    replace(launch, signal->on_device, nullptr);
  }
  signal->releaser = releaser;
  Clock* past = flags & RELEASES ? past_of(launch, thread) : nullptr;
  merge(launch, &signal->in_block, past ? past : knows[FENCED_IN_BLOCK]);
  if (!shared && !(flags & BLOCK_SCOPE)) merge(launch, &signal->on_device, past ? past : knows[FENCED_ON_DEVICE]);
  drop(launch, past);
}

// A block that is slow to leave the grid's barrier must learn nothing from those that have come to it again.
OUTLINE void arrive_in_grid(Launch* launch, const Thread* thread, const u8* host, u32 flags) {
  Signal* signal = claim_signal(launch, host, false);
  if (!signal) return;
  Clock* completed = hold(signal->on_device);
  publish(launch, thread, host, flags, false);
  merge(launch, &signal->withheld, signal->on_device);
  replace(launch, signal->on_device, completed);
  if (++signal->pending % (launch->nctaid[0] * launch->nctaid[1] * launch->nctaid[2]) == 0)
    merge(launch, &signal->on_device, signal->withheld);
}

// Threads that meet pool these kinds of knowledge. `lanes` picks from each 32 of the `count`.
OUTLINE void collect(Launch* launch, Clock** pool, u32 kinds, const Thread* first, u32 count, u32 lanes) {
  const Extras* extras = launch->block->extras + first->index;
  for (u32 rest = kinds & launch->block->kinds_known; rest; rest &= rest - 1)
#pragma unroll 1
    for (u32 i = 0, kind = __ffs(rest) - 1; i < count; ++i)
      if (lanes >> i % WARP_SIZE & 1) merge(launch, pool + kind, extras[i].knows[kind]);
}

OUTLINE void distribute(Launch* launch, Clock** pool, const Thread* first, u32 count, u32 lanes) {
#pragma unroll 1
  for (u32 kind = 0; kind < KINDS_OF_KNOWLEDGE; ++kind) {
    if (!pool[kind]) continue;
    launch->block->kinds_known |= 1 << kind;
#pragma unroll 1
    for (u32 i = 0; i < count; ++i)
      if (lanes >> i % WARP_SIZE & 1) replace(launch, extras_of(launch, first + i)->knows[kind], hold(pool[kind]));
  }
}

OUTLINE void share_observations(Launch* launch, const Thread* first, u32 count, u32 lanes) {
  Extras* extras = launch->block->extras + first->index;
  u32 observed = 0;
#pragma unroll 1
  for (u32 pass = 0; pass < 2 && launch->block->observed; ++pass)
#pragma unroll 1
    for (u32 i = 0; i < count; ++i)
      if (lanes >> i % WARP_SIZE & 1) extras[i].has_observed = observed |= extras[i].has_observed;
}

// What one thread has fenced or seen counts for all that it is then ordered with. The ISA promises less,
// but the usual code has all threads fence and one of them signal, or one wait and all of them fence.
// With `ordered_at`, the lanes' own accesses before that time are pooled too.
OUTLINE void share(Launch* launch, const Thread* first, u32 count, u32 lanes, u64 ordered_at) {
  Clock* pool[KINDS_OF_KNOWLEDGE] = {};
  collect(launch, pool, ALL_KINDS, first, count, lanes);
  for (u32 rest = ordered_at ? lanes : 0; rest; rest &= rest - 1)
    learn(launch, pool + ORDERED, first->index + __ffs(rest) - 1, 0, ordered_at);
  distribute(launch, pool, first, count, lanes);
  forget(launch, pool);
  share_observations(launch, first, count, lanes);
}

// A shuffle or a vote orders nothing, but it can carry the news that one lane has seen a flag. What that
// lane has acquired is to the others as if they had drawn its ticket: cooperative groups rely on this.
OUTLINE void share_news(Launch* launch, const Thread* first, u32 count, u32 lanes) {
  Clock* pool[KINDS_OF_KNOWLEDGE] = {};
  collect(launch, pool, (1 << FENCED_IN_BLOCK) - 1, first, count, lanes);
  merge(launch, pool + SEEN_BY_TICKET, pool[ORDERED]);
  replace(launch, pool[ORDERED], nullptr);
  distribute(launch, pool, first, count, lanes);
  forget(launch, pool);
  share_observations(launch, first, count, lanes);
}

INLINE bool has_news(const Block* block) { return block->kinds_known || block->observed; }
