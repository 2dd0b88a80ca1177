// The emulator's scheduler. This folder runs on the CPU: NVRTC compiles it, and native.py lowers
// the PTX to host code, so that users need no C compiler. Loops say `#pragma unroll 1` because
// NVRTC's unrolling is meant for a GPU, and would only make this slower to compile.
//
// Blocks run one after another. One whose threads keep waiting on memory is parked, so that the
// block that it waits for can start.

#include "memory.cuh"
#include "meters.cuh"
#include "waiting.cuh"

constexpr u32 SPINS_BEFORE_PARKING = 4;

// Called when the fuel runs out. Non-zero stops the launch. A thread that ends renews its block's budget.
EXPORT u32 nh_refuel(Launch* launch, Thread* thread, u32 site) {
  Block* block = launch->block;
  launch->fuel = FUEL_PER_POLL;
  if (launch->stopped || PyErr_CheckSignals()) return 1;
  u32 done = 0;
#pragma unroll 1
  for (u32 i = 0; i < launch->thread_count; ++i) done += finished(block->threads + i);
  if (done != block->finished_at_poll) block->polls = launch->polls = 0;
  block->finished_at_poll = done;
  bool clock_is_spent = (block->now - block->start) >> (launch->block_shift - 1);
  // Parked blocks share one budget, or a deadlock among them would take as many times as long.
  if (++(block->was_parked ? launch->polls : block->polls) <= launch->poll_budget && !clock_is_spent) return 0;
  nh_fault(launch, thread, ENDLESS_LOOP, site, 0);
  return 1;
}

// Runs each warp as far as it goes by itself. Gives the set of states that threads stopped in.
INLINE u32 run_warps(Launch* launch) {
  Block* block = launch->block;
  u32 states = 0;
  for (u32 start = 0; start < launch->thread_count;) {
    u32 first = launch->order[start] / WARP_SIZE * WARP_SIZE;
    u32 count = min(launch->thread_count - first, u32(WARP_SIZE)), warp_states;
    for (u32 runnable = 1 << READY | 1 << SPINNING;; runnable = 1 << READY) {
      // A parked block can meet the stamps of later ones, which would pass for its own.
      launch->floor = block->was_parked ? FOREVER : max(block->barrier, block->warps[first / WARP_SIZE].changed);
      warp_states = 0;
#pragma unroll 1
      for (u32 i = start; i < start + count; ++i) {
        Thread* thread = block->threads + launch->order[i];
        if (runnable >> thread->state & 1) thread->state = nh_resume(launch->kernel, launch, thread, thread->frames);
        if (thread->state == ABORTED) return 1 << ABORTED;
        warp_states |= 1 << thread->state;
      }
      if (launch->pending_meters) count_requests(launch);
      if (warp_states >> AT_WARP_OPERATION & 1 && release_warp(launch, block->threads + first, count)) continue;
      if (!(warp_states >> AT_ACTIVE_MASK & 1)) break;
      release_converged(block->threads + first, count);
    }
    states |= warp_states;
    start += count;
  }
  return states;
}

// Gives RETURNED, SPINNING or ABORTED.
OUTLINE u32 run_block(Launch* launch, Block* block) {
  launch->block = block;
  launch->shared = block->shared;
  launch->shared_readers = block->readers;
  for (u32 axis = 0; axis < 3; ++axis) launch->ctaid[axis] = block->ctaid[axis];
  for (u32 spins = 0;;) {
    u32 states = run_warps(launch);
    if (states >> ABORTED & 1 || launch->stopped) return ABORTED;
    if (states < 1 << READY) return RETURNED;
    // A round takes time even if few threads loop.
    launch->fuel -= min(launch->fuel, u64(launch->thread_count / 2));
    if (states >> AT_BARRIER & 1 && release_a_barrier(launch, states < 2 << AT_BARRIER)) continue;
    if (!(states >> SPINNING & 1)) {
      record_deadlock(launch, states >> AT_WARP_OPERATION & 1 ? AT_WARP_OPERATION : AT_BARRIER);
      return ABORTED;
    }
    if (++spins >= SPINS_BEFORE_PARKING) return SPINNING;
  }
}

OUTLINE Block* make_block(Launch* launch) {
  u64 count = launch->thread_count, cells = (launch->shared_bytes >> launch->shared_shift) + 1;
  u64 thread_bytes = launch->frame_bytes + 2 * launch->local_bytes;
  Block* block = take<Block>(launch, 1);
  Thread* threads = take<Thread>(launch, count);
  u64* stamps = take<u64>(launch, 2 * cells);
  u8* memory = take<u8>(launch, launch->shared_bytes + count * thread_bytes);
  if (launch->stopped) return nullptr;
  block->threads = threads;
  block->shared = memory;
  block->readers = stamps;
  block->writers = stamps + cells;
  u32 x = 0, y = 0, z = 0;
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) {
    Thread* thread = threads + i;
    thread->index = i;
    thread->tid[0] = x, thread->tid[1] = y, thread->tid[2] = z;
    if (++x == launch->ntid[0] && (x = 0, ++y == launch->ntid[1])) y = 0, ++z;
    thread->frames = memory + launch->shared_bytes + i * thread_bytes;
    thread->local = thread->frames_end = thread->frames + launch->frame_bytes;
  }
  return block;
}

// Stamps only ever grow, so those that the last block left need no clearing.
INLINE void begin_block(Launch* launch, Block* block, u64 number, u64 position) {
  block->number = number;
  block->start = block->barrier = block->now = number << launch->block_shift | TICK;
  block->polls = block->finished_at_poll = block->was_parked = 0;
  block->observed = nullptr;
  if (block->arrivals) nh_fill(block->arrived, 0, sizeof block->arrived);
  block->ctaid[0] = position % launch->nctaid[0];
  block->ctaid[1] = position / launch->nctaid[0] % launch->nctaid[1];
  block->ctaid[2] = position / launch->nctaid[0] / launch->nctaid[1];
  nh_fill(block->shared, 0xff, launch->shared_bytes);  // a NaN in every float type
#pragma unroll 1
  for (Thread* thread = block->threads; thread < block->threads + launch->thread_count; ++thread) {
    thread->state = READY;
    thread->local_size = thread->acquired = 0;
    *(u32*)thread->frames = 0;
  }
}

EXPORT void nh_launch(Launch* launch) {
  for (u64& stamp : launch->settled) stamp = FOREVER;
#pragma unroll 1
  for (Allocation& allocation : launch->allocations)
    if (allocation.space) prepare_allocation(launch, &allocation);
  launch->fuel = FUEL_PER_POLL;
  Block *spare = nullptr, *first_parked = nullptr, *last_parked = nullptr;
  u64 started = 0, resident = 0, position = launch->first_block;
  while (!launch->stopped && (started < launch->blocks || first_parked) && !PyErr_CheckSignals()) {
    Block* block;
    if (started < launch->blocks && resident < launch->max_resident) {
      if (!(block = spare ? spare : make_block(launch))) return;
      spare = spare ? spare->next : nullptr;
      begin_block(launch, block, started++, position);
      position = (position + launch->block_stride) % launch->blocks;
      ++resident;
    } else {
      block = first_parked;
      first_parked = block->next;
    }
    u32 state = run_block(launch, block);
    if (state == ABORTED) return;
    if (state == RETURNED) {
      block->next = spare;
      spare = block;
      --resident;
      launch->polls = 0;
    } else {
      block->was_parked = 1;
      block->next = nullptr;
      (first_parked ? last_parked->next : first_parked) = block;
      last_parked = block;
    }
  }
}
