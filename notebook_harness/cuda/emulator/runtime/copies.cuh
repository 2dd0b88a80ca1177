// Asynchronous copies, and the mbarriers that can track them.
//
// A copy's bytes move at once, but its cells say that it is unfinished until something waits for it.
// Any access that would notice the difference is a fault.
#pragma once

#include "memory.cuh"

constexpr u32 MOST_ARRIVALS = (1 << 20) - 1;

OUTLINE Copy* append_copy(Launch* launch, Extras* extras) {
  Copy* copy = take_spare(launch, launch->spare_copies);
  if (!copy) return nullptr;
  *copy = {};
  (extras->first_copy ? extras->last_copy->next : extras->first_copy) = copy;
  return extras->last_copy = copy;
}

// The first `source_bytes` come from global memory, and the rest are zeros.
EXPORT void nh_start_copy(Launch* launch, Thread* thread, u32 write_site, u64 target, u32 read_site, u64 source,
                          u32 source_bytes) {
  u32 bytes = launch->accesses[write_site].bytes;
  if (source_bytes > bytes) return nh_fault(launch, thread, COPY_SIZE, read_site, source_bytes);
  u64 value[2] = {};
  Place from = {}, to;
  if (source_bytes && locate(launch, thread, read_site, source, source_bytes, bytes, from)) {
    if (from.cells) note_read(launch, thread, read_site, source, source_bytes, from);
    const u8* host = source_of(launch, thread, read_site, source_bytes, from);
    if (source_bytes == sizeof value) nh_copy(value, host, sizeof value);
    else nh_copy(value, host, source_bytes);
  }
  if (!locate(launch, thread, write_site, target, bytes, bytes, to)) return;
  if (!are_quiet(launch->block, to.cells, to.cell_count(bytes), true))
    note_write(launch, thread, write_site, target, to, (u8*)value);
  nh_copy(to.host, value, bytes);
  Extras* extras = extras_of(launch, thread);
  Copy* copy = append_copy(launch, extras);
  if (!copy) return;
  u64 unfinished = stamp_of(launch->block, thread, 0) | never(launch);
  *copy = {nullptr, to.cells, from.cells, nullptr, unfinished | write_site, unfinished | read_site | UNSETTLED,
           to.cell_count(bytes), from.cell_count(source_bytes), extras->committed};
#pragma unroll 1
  for (u32 i = 0; i < copy->target_cells; ++i) to.cells[i] = {0, copy->written};
#pragma unroll 1
  for (u32 i = 0; i < copy->source_cells; ++i)
    if (thread_of(from.cells[i].reader) == thread->index) from.cells[i].reader = copy->read;
}

// The thread's oldest copy becomes an ordinary access, made now. `agent` is 0, or COPIER if an mbarrier may track it.
OUTLINE void finish_copy(Launch* launch, Extras* extras, u32 agent) {
  Copy* copy = extras->first_copy;
  u64 kept = UNSETTLED | (TICK - 1), now = launch->block->now | agent << SITE_BITS;
#pragma unroll 1
  for (Cell* cell = copy->target; cell < copy->target + copy->target_cells; ++cell)
    if (cell->writer == copy->written) cell->writer = (cell->writer & kept) | now;
#pragma unroll 1
  for (Cell* cell = copy->source; cell < copy->source + copy->source_cells; ++cell)
    if (cell->reader == copy->read) cell->reader = (cell->reader & kept) | now;
  if (copy->mbarrier && agent) {  // only that mbarrier's waiters learn of the copies before its mark
    Signal* signal = signal_at(launch, copy->mbarrier);
    Clock** slot = copy->group < signal->phase ? &signal->on_device : &signal->in_block;
    learn(launch, slot, COPIER | u32(extras - launch->block->extras), 0, tick(launch->block));
  }
  extras->first_copy = copy->next;
  give_back(launch->spare_copies, copy);
}

EXPORT void nh_commit_copies(Launch* launch, Thread* thread) { ++extras_of(launch, thread)->committed; }

// All but the last `left` groups finish.
EXPORT void nh_await_copies(Launch* launch, Thread* thread, u32 left) {
  Extras* extras = extras_of(launch, thread);
  while (Copy* copy = extras->first_copy) {
    if (!copy->mbarrier && extras->committed - copy->group <= left) break;
    finish_copy(launch, extras, extras->uses_mbarrier ? COPIER : 0);
  }
  if (!extras->uses_mbarrier) return;  // if it does, another thread's wait may have finished them
  launch->block->kinds_known |= 1 << ORDERED;
  learn(launch, extras->knows + ORDERED, COPIER | thread->index, 0, tick(launch->block));
}

// Copies finish as late as they may: when a thread first sees that their phase is complete.
OUTLINE void land_copies(Launch* launch, Signal* signal, const u8* host) {
  Block* block = launch->block;
  signal->landed = signal->phase;
#pragma unroll 1
  for (Extras* extras = block->extras; extras < block->extras + launch->thread_count; ++extras) {
    u32 count = 0, landing = 0;
    for (const Copy* copy = extras->first_copy; copy; copy = copy->next)
      if (++count, copy->mbarrier == host && copy->group < signal->phase) landing = count;
    while (landing--) finish_copy(launch, extras, COPIER);
  }
}

INLINE void arrive(Launch* launch, Thread* thread, u32 site, Signal* signal, u32 operation, u32 count) {
  if (count > signal->pending || (count == signal->pending && operation & MUST_NOT_COMPLETE))
    return nh_fault(launch, thread, MBARRIER_COUNT, site, count);
  if ((operation & OPERATION_MASK) == ARRIVE) {
    Clock* known = extras_of(launch, thread)->knows[ORDERED];
    if (known != signal->absorbed) merge(launch, &signal->in_block, known);
    replace(launch, signal->absorbed, hold(known));
    learn_own_past(launch, &signal->in_block, thread);
  }
  launch->block->spins = 0;
  if (operation & DROPS) signal->expected -= count;
  if (!count || (signal->pending -= count)) return;
  signal->pending = signal->expected;
  ++signal->phase;
  merge(launch, &signal->on_device, signal->in_block);
}

// An arrival gives the state before it: the phase, and above that the count of pending arrivals.
// A test gives whether the phase is complete. A fault makes it so, or the kernel would wait for ever.
EXPORT u64 nh_mbarrier(Launch* launch, Thread* thread, u32 site, u64 address, u32 operation, u64 operand) {
  Place place;
  if (!locate(launch, thread, site, address, sizeof(u64), sizeof(u64), place)) return 1;
  Signal* signal = claim_signal(launch, place.host, true);
  if (!signal) return 1;
  u32 what = operation & OPERATION_MASK;
  if (what == INITIALISE) {
    if (operand - 1 >= MOST_ARRIVALS) return nh_fault(launch, thread, MBARRIER_COUNT, site, operand), 1;
    note_write(launch, thread, site, address, place, (u8*)&operand);
    *(u64*)place.host = operand;  // so that threads which all give the same count make a same-value race
    replace(launch, signal->in_block, nullptr);
    replace(launch, signal->on_device, nullptr);
    replace(launch, signal->absorbed, nullptr);
    signal->expected = signal->pending = operand;
    signal->phase = signal->landed = 0;
    signal->initialised = place.cells->writer;
    return 0;
  }
  if (signal->initialised != place.cells->writer || signal->initialised < place.oldest)
    return nh_fault(launch, thread, NO_MBARRIER, site, address), 1;
  note_read(launch, thread, site, address, sizeof(u64), place);
  u64 state = u64(signal->pending) << 32 | signal->phase;
  if (what == INVALIDATE) return signal->initialised = 0;
  if (what == TRACK_COPIES) {
    Extras* extras = extras_of(launch, thread);
    extras->uses_mbarrier = 1;
    if (Copy* mark = append_copy(launch, extras)) mark->mbarrier = place.host, mark->group = signal->phase;
  }
  if (what == ARRIVE || what == TRACK_COPIES) return arrive(launch, thread, site, signal, operation, operand), state;
  if (what == TEST_PARITY ? !((signal->phase ^ operand) & 1) : signal->phase == u32(operand)) return 0;
  if (signal->landed != signal->phase) land_copies(launch, signal, place.host);
  gain(launch, thread, ORDERED, signal->on_device);
  return 1;
}
