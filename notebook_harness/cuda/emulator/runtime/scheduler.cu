// The emulator's scheduler. This folder runs on the CPU: NVRTC compiles it, and native.py lowers
// the PTX to host code, so that users need no C compiler. Loops say `#pragma unroll 1` because
// NVRTC's unrolling is meant for a GPU, and would only make this slower to compile.
//
// Blocks run one after another. One whose threads keep waiting on memory is parked, so that the
// block that it waits for can start.

#include "barriers.cuh"
#include "copies.cuh"
#include "meters.cuh"
#include "origins.cuh"

constexpr u32 SPINS_BEFORE_PARKING = 4, FINISHED = (1 << READY) - 1;
constexpr u32 CAN_RUN = 1 << READY | 1 << SPINNING | 1 << GIVING_WAY;
// How long the blocks of a sample may go on waiting, perhaps for blocks that are not in it.
constexpr u64 STEPS_OF_GRACE = 1 << 20;

INLINE u64 steps_taken(const Launch* launch) { return launch->steps + FUEL_PER_POLL - launch->fuel; }

// Called when the fuel runs out. Non-zero stops the launch. A thread that ends renews its block's budget.
EXPORT u32 nh_refuel(Launch* launch, Thread* thread, u32 site) {
  Block* block = launch->block;
  launch->steps += FUEL_PER_POLL;
  launch->fuel = FUEL_PER_POLL;
  if (launch->stopped || PyErr_CheckSignals()) return 1;
  u32 done = 0;
#pragma unroll 1
  for (u32 i = 0; i < launch->thread_count; ++i) done += finished(block->threads + i);
  if (done != block->finished_at_poll) block->polls = launch->polls = 0;
  block->finished_at_poll = done;
  bool clock_is_spent = (block->now - block->start) >> (launch->block_shift - 1);
  // Parked blocks share one budget, or a deadlock among them would take as many times as long.
  bool endless = ++(block->was_parked ? launch->polls : block->polls) > launch->poll_budget || clock_is_spent;
  bool overdue = launch->steps > min(launch->step_limit, block->first_step + launch->block_limit);
  if (launch->sample && (endless ? block->was_parked && launch->started < launch->grid_blocks : overdue))
    return block->is_given_up = launch->cut_short = 1;
  if (endless) nh_fault(launch, thread, ENDLESS_LOOP, site, 0);
  return endless;
}

// Where some threads have stopped. Those that are alive all wait for the same thing if `every` equals `any`.
struct Stops {
  u32 states = 0;
  u64 every = ~0ull, any = 0;

  __device__ bool all_wait(u32 state) const { return (states & ~FINISHED) == 1 << state && every == any; }
};

// Runs the lanes whose states are in `runnable`, and then the warp as far as it goes by itself.
INLINE Stops run_warp(Launch* launch, const u32* order, u32 count, u32 runnable) {
  Block* block = launch->block;
  Thread *threads = block->threads, *lanes = threads + *order / WARP_SIZE * WARP_SIZE;
  launch->warp = block->warps + *order / WARP_SIZE;
  for (u8* kernel = launch->kernel;;) {
    // A parked block can meet the stamps of later ones, which would pass for its own.
    launch->floor = block->was_parked ? FOREVER : max(block->barrier, launch->warp->changed);
    Stops stops;
#pragma unroll 1
    for (const u32* next = order; next < order + count; ++next) {
      Thread* thread = threads + *next;
      u32 state = thread->state;
      if (runnable >> state & 1) thread->state = state = nh_resume(kernel, launch, thread, thread->frames);
      stops.states |= 1 << state;
      if (state == ABORTED) return stops;
      if (state > EXITED) stops.every &= awaited(thread), stops.any |= awaited(thread);
    }
    if (launch->pending_meters) count_requests(launch);
    runnable = 1 << READY;
    if (stops.states == 1 << AT_WARP_OPERATION && stops.every == stops.any && count == WARP_SIZE &&
        lanes->group == ALL_LANES) {
      meet(launch, lanes, WARP_SIZE, ALL_LANES, ALL_LANES);
      runnable = 1 << AT_WARP_OPERATION;
    } else if (!(stops.states >> AT_WARP_OPERATION & 1 && release_lanes(launch, lanes, count))) {
      if (!(stops.states >> AT_ACTIVE_MASK & 1) || launch->stopped) return stops;
      release_converged(lanes, count);
    }
  }
}

INLINE void switch_to(Launch* launch, Block* block) {
  for (u32 axis = 0; axis < 3; ++axis) launch->ctaid[axis] = block->ctaid[axis];
  launch->block = block;
  if (launch->shared == block->shared) return;
  launch->shared = block->shared;
  launch->shared_cells = block->cells;
#pragma unroll 1
  for (u32 number = 0; number < launch->near_allocations; ++number) {
    Allocation* variable = launch->allocations + number;
    if (variable->space != SHARED_SPACE) continue;
    variable->host = block->shared + variable->offset;
    variable->cells = block->cells + (variable->offset >> launch->shared_shift);
  }
}

// Gives RETURNED, SPINNING or ABORTED.
OUTLINE u32 run_block(Launch* launch, Block* block) {
  switch_to(launch, block);
  block->spins = 0;
  for (u32 runnable = CAN_RUN;;) {
    Stops stops;
    for (u32 start = 0, count; start < launch->thread_count; start += count) {
      count = lanes_of_warp(launch, launch->order[start] / WARP_SIZE);
      Stops in_warp = run_warp(launch, launch->order + start, count, runnable);
      if (in_warp.states >> ABORTED & 1 || launch->stopped) return ABORTED;
      stops = {stops.states | in_warp.states, stops.every & in_warp.every, stops.any | in_warp.any};
    }
    if (!(stops.states & ~FINISHED)) return RETURNED;
    // A round takes time even if few threads loop.
    launch->fuel -= min(launch->fuel, u64(launch->thread_count / 2));
    runnable = CAN_RUN;
    bool is_syncthreads = !u32(stops.any) && (stops.any >> 32) % ALIGNED == BARRIER_SYNC;
    if (stops.all_wait(AT_BARRIER) && is_syncthreads && !block->barriers_in_use) {
      order_block(launch);
      runnable = 1 << AT_BARRIER;
    } else if (stops.states >> AT_BARRIER & 1 && release_barriers(launch)) {
      if (launch->stopped) return ABORTED;
    } else if (!(stops.states & CAN_RUN)) {
      record_deadlock(launch, stops.states >> AT_WARP_OPERATION & 1 ? AT_WARP_OPERATION : AT_BARRIER);
      return ABORTED;
    } else if (stops.states >> GIVING_WAY & 1 || ++block->spins >= SPINS_BEFORE_PARKING) {
      return SPINNING;
    }
  }
}

OUTLINE Block* make_block(Launch* launch) {
  u64 count = launch->thread_count, thread_bytes = launch->frame_bytes + 2 * launch->local_bytes;
  Block* block = take<Block>(launch, 1);
  if (!block) return nullptr;
  block->threads = take<Thread>(launch, count);
  block->extras = take<Extras>(launch, count);
  block->warps = take<Warp>(launch, (count + WARP_SIZE - 1) / WARP_SIZE);
  block->cells = take<Cell>(launch, (launch->shared_bytes >> launch->shared_shift) + 1);
  block->shared = take<u8>(launch, launch->shared_bytes + count * thread_bytes);
  if (launch->stopped) return nullptr;
  u32 x = 0, y = 0, z = 0;
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) {
    Thread* thread = block->threads + i;
    thread->index = i;
    thread->lane = i % WARP_SIZE;
    thread->tid[0] = x, thread->tid[1] = y, thread->tid[2] = z;
    if (++x == launch->ntid[0] && (x = 0, ++y == launch->ntid[1])) y = 0, ++z;
    thread->frames = block->shared + launch->shared_bytes + i * thread_bytes;
    thread->local = thread->frames_end = thread->frames + launch->frame_bytes;
  }
  return block;
}

// Stamps only ever grow, so those that the last block left need no clearing.
INLINE void begin_block(Launch* launch, Block* block, u64 number, u64 position) {
  block->number = number;
  block->start = block->barrier = block->now = number << launch->block_shift | TICK;
  block->polls = block->finished_at_poll = block->was_parked = block->is_given_up = 0;
  block->first_step = launch->steps;
  block->ctaid[0] = position % launch->nctaid[0];
  block->ctaid[1] = position / launch->nctaid[0] % launch->nctaid[1];
  block->ctaid[2] = position / launch->nctaid[0] / launch->nctaid[1];
  nh_fill(block->shared, launch->undefined, launch->shared_bytes);
#pragma unroll 1
  for (Thread* thread = block->threads; thread < block->threads + launch->thread_count; ++thread) {
    thread->state = READY;
    thread->local_size = 0;
    *(u32*)thread->frames = 0;
  }
  launch->steps += launch->thread_count;
}

INLINE void end_block(Launch* launch, Block* block) {
  for (u32 rest = block->barriers_in_use; rest; rest &= rest - 1) {
    Barrier* barrier = block->barriers + __ffs(rest) - 1;
    forget(launch, barrier->knows);
    barrier->arrived = barrier->waiting = 0;
  }
  if (block->used_extras) {
#pragma unroll 1
    for (Extras* extras = block->extras; extras < block->extras + launch->thread_count; ++extras) {
      if (block->kinds_known) forget(launch, extras->knows);
      while (extras->first_copy) finish_copy(launch, extras, 0);
    }
    nh_fill(block->extras, 0, launch->thread_count * sizeof(Extras));
  }
  block->barriers_in_use = block->used_extras = block->kinds_known = 0;
  block->observed = nullptr;
  launch->polls = 0;
}

// A sample ends where its budget does.
INLINE bool has_more_blocks(Launch* launch, bool some_wait) {
  if (!launch->sample) return launch->started < launch->blocks;
  bool affordable = launch->started < launch->required_blocks || steps_taken(launch) < launch->step_budget;
  if (affordable && launch->started < launch->blocks && launch->step_limit) return true;
  if (some_wait && launch->started < launch->grid_blocks)
    launch->step_limit = min(launch->step_limit, launch->steps + STEPS_OF_GRACE);
  return false;
}

// Launch::stopped says whether it ended early.
EXPORT void nh_launch(Launch* launch) {
  for (Cell& cell : launch->settled) cell = {FOREVER, FOREVER};
#pragma unroll 1
  for (Allocation& allocation : launch->allocations)
    if (allocation.space) prepare_allocation(launch, &allocation);
  launch->fuel = FUEL_PER_POLL;
  Block *spare = nullptr, *first_parked = nullptr, *last_parked = nullptr;
  u64 resident = 0, position = launch->first_block;
  while (!launch->stopped && !PyErr_CheckSignals()) {
    Block* block;
    if (has_more_blocks(launch, first_parked) && resident < launch->max_resident) {
      if (!(block = spare ? spare : make_block(launch))) return;
      spare = spare ? spare->next : nullptr;
      begin_block(launch, block, launch->started, launch->sample ? launch->sample[launch->started] : position);
      position = (position + launch->block_stride) % launch->blocks;
      ++launch->started, ++resident;
    } else {
      if (!(block = first_parked)) return;
      first_parked = block->next;
    }
    u32 state = run_block(launch, block);
    if (state == ABORTED && !(block->is_given_up && !block->was_parked)) {
      launch->stopped = 1;
    } else if (state != SPINNING) {
      end_block(launch, block);
      block->next = spare;
      spare = block;
      --resident;
    } else {
      block->was_parked = 1;
      block->next = nullptr;
      (first_parked ? last_parked->next : first_parked) = block;
      last_parked = block;
    }
  }
}
