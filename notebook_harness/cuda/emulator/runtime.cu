// The emulator's scheduler and slow paths. This runs on the CPU: NVRTC compiles it, and
// native.py lowers the PTX to host code, so that users need no C compiler.

#include "state.cuh"

#define EXPORT extern "C" __device__

// Runs a thread until it next stops, and gives its ThreadState.
EXPORT u32 nh_resume(u8* kernel, Launch* launch, Thread* thread, u8* frame);
EXPORT int PyErr_CheckSignals();

static __device__ void record(Launch* launch, Thread* thread, u32 kind, u32 site, u32 other_site, u64 address) {
  for (u32 i = 0; i < launch->fault_count; ++i) {
    Fault* seen = launch->faults + i;
    if (seen->kind == kind && seen->site == site && seen->other_site == other_site) {
      ++seen->count;
      return;
    }
  }
  if (launch->fault_count < MAX_FAULTS)
    launch->faults[launch->fault_count++] = {kind, site, other_site, thread->index, launch->block, address, 1};
}

EXPORT void nh_fault(Launch* launch, Thread* thread, u32 kind, u32 site) {
  record(launch, thread, kind, site, 0, 0);
}

// The host address for an access of any space. The kernel checks most global and shared accesses
// inline, and comes here only when that check fails.
EXPORT u8* nh_resolve(Launch* launch, Thread* thread, u32 site, u64 address, u64 bytes, u32 writes) {
  u64 number = (address >> 32 ? address >> FAR_SHIFT : address >> NEAR_SHIFT) % ALLOCATIONS;
  Allocation* allocation = launch->allocations + number;
  bool local = number == LOCAL_ALLOCATION;
  u64 size = local ? thread->local_size : writes ? allocation->writable_size : allocation->size;
  u64 offset = address - allocation->address;
  if (offset < size && bytes <= size - offset && address % bytes == 0)
    return (local ? thread->local : allocation->host) + offset;
  record(launch, thread, BAD_ACCESS, site, 0, address);
  for (u64& word : launch->scratch) word = 0;
  return (u8*)launch->scratch;
}

// Called when the fuel runs out. Non-zero stops the launch.
EXPORT u32 nh_refuel(Launch* launch, Thread* thread, u32 site) {
  launch->fuel = FUEL_PER_POLL;
  if (PyErr_CheckSignals()) return 1;
  if (++launch->polls <= launch->polls_per_block) return 0;
  record(launch, thread, ENDLESS_LOOP, site, 0, 0);
  return 1;
}

static __device__ bool finished(const Thread* thread) { return thread->state <= EXITED; }

// Frees each group of lanes that all wait with the same mask. Lanes that have left don't count.
static __device__ bool release_warp(Thread* lanes, u32 count) {
  u32 alive = 0, waiting = 0;
  for (u32 lane = 0; lane < count; ++lane) {
    alive |= u32(!finished(lanes + lane)) << lane;
    waiting |= u32(lanes[lane].state == AT_WARP_OPERATION) << lane;
  }
  bool released = false;
  while (waiting) {
    u32 mask = lanes[__ffs(waiting) - 1].mask, group = 0, ballot = 0;
    for (u32 lane = 0; lane < count; ++lane) {
      if (!(waiting >> lane & 1) || lanes[lane].mask != mask) continue;
      group |= 1u << lane;
      ballot |= u32(lanes[lane].offered != 0) << lane;
    }
    waiting &= ~group;
    if (mask & alive & ~group) continue;
    released = true;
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

// Runs each warp as far as it goes by itself. Gives the set of states that threads stopped in.
static __device__ u32 run_warps(Launch* launch) {
  u32 states = 0;
  for (u32 start = 0; start < launch->thread_count;) {
    u32 first = launch->order[start] / WARP_SIZE * WARP_SIZE;
    u32 count = min(launch->thread_count - first, u32(WARP_SIZE)), warp_states;
    for (u32 again = 1 << SPINNING;; again = 0) {
      warp_states = 0;
      for (u32 i = start; i < start + count; ++i) {
        Thread* thread = launch->threads + launch->order[i];
        if ((1 << READY | again) >> thread->state & 1)
          thread->state = nh_resume(launch->kernel, launch, thread, thread->frames);
        if (thread->state == ABORTED) return 1 << ABORTED;
        warp_states |= 1 << thread->state;
      }
      if (!(warp_states >> AT_WARP_OPERATION & 1) || !release_warp(launch->threads + first, count)) break;
    }
    states |= warp_states;
    start += count;
  }
  return states;
}

static __device__ void release_barrier(Launch* launch) {
  u32 arrivals = 0, votes = 0;
  Thread* previous = nullptr;
  for (Thread* thread = launch->threads; thread < launch->threads + launch->thread_count; ++thread) {
    if (thread->state != AT_BARRIER) continue;
    if (previous && previous->site != thread->site && thread->mask &&
        previous->index / WARP_SIZE == thread->index / WARP_SIZE)
      record(launch, thread, DIVERGENT_BARRIER, thread->site, previous->site, 0);
    previous = thread;
    ++arrivals;
    votes += thread->offered != 0;
    thread->state = READY;
  }
  launch->barrier_arrivals = arrivals;
  launch->barrier_votes = votes;
}

static __device__ void record_deadlock(Launch* launch) {
  Thread* stuck = launch->threads;
  while (stuck->state != AT_WARP_OPERATION) ++stuck;
  u32 first = stuck->index / WARP_SIZE * WARP_SIZE, other_site = stuck->site;
  for (u32 lane = 0; lane < WARP_SIZE && first + lane < launch->thread_count; ++lane) {
    Thread* awaited = launch->threads + first + lane;
    bool elsewhere = awaited->state == AT_BARRIER || awaited->mask != stuck->mask;
    if (stuck->mask >> lane & 1 && !finished(awaited) && elsewhere) other_site = awaited->site;
  }
  record(launch, stuck, DEADLOCK, stuck->site, other_site, 0);
}

static __device__ bool run_block(Launch* launch) {
  launch->ctaid[0] = launch->block % launch->nctaid[0];
  launch->ctaid[1] = launch->block / launch->nctaid[0] % launch->nctaid[1];
  launch->ctaid[2] = launch->block / launch->nctaid[0] / launch->nctaid[1];
  launch->polls = 0;
  // All ones is a NaN in every float type, so that reading unwritten shared memory shows.
  for (u64 i = 0, words = launch->shared_bytes / 8; i < words; ++i) ((u64*)launch->shared)[i] = ~0ull;
  for (u32 i = 0; i < launch->thread_count; ++i) {
    Thread* thread = launch->threads + i;
    thread->state = READY;
    thread->local_size = 0;
    *(u32*)thread->frames = 0;
  }
  for (;;) {
    u32 states = run_warps(launch);
    if (states >> ABORTED & 1) return false;
    if (states >> SPINNING & 1) continue;
    if (states >> AT_WARP_OPERATION & 1) {
      record_deadlock(launch);
      return false;
    }
    if (!(states >> AT_BARRIER & 1)) return true;
    release_barrier(launch);
  }
}

EXPORT void nh_launch(Launch* launch) {
  for (u32 i = 0; i < launch->thread_count; ++i) {
    Thread* thread = launch->threads + i;
    thread->index = i;
    thread->tid[0] = i % launch->ntid[0];
    thread->tid[1] = i / launch->ntid[0] % launch->ntid[1];
    thread->tid[2] = i / launch->ntid[0] / launch->ntid[1];
    thread->frames = launch->frames + i * launch->frame_bytes;
    thread->frames_end = thread->frames + launch->frame_bytes;
    thread->local = launch->locals + i * launch->local_bytes;
  }
  launch->fuel = FUEL_PER_POLL;
  launch->block = launch->first_block;
  u64 blocks = u64(launch->nctaid[0]) * launch->nctaid[1] * launch->nctaid[2];
  for (u64 done = 0; done < blocks && run_block(launch) && !PyErr_CheckSignals(); ++done)
    launch->block = (launch->block + launch->block_stride) % blocks;
}
