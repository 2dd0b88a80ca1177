// Finds accesses that conflict and that nothing orders, and says what kind of fault each is.
//
// A cell of memory keeps the stamps of its last writer and of one reader: the first that nothing
// since is ordered after. Threads run one at a time, so if any reader races with a later write,
// that one nearly always does, and the reversed order covers the rest.
//
// A reader is "settled" if it found that the whole block may read the cell. While such a reader
// is no older than Launch::floor, more reads have nothing to check or record, and the kernel
// does them inline.
#pragma once

#include "ordering.cuh"

constexpr u32 NO_FAULT = ~0u;

INLINE u32 flags_of(const Launch* launch, u64 stamp) { return launch->accesses[site_of(stamp)].flags; }

INLINE void record_against(Launch* launch, const Thread* thread, u32 kind, u32 site, u64 address, u64 stamp) {
  record(launch, kind, site, thread->index, address, site_of(stamp), thread_of(stamp) % COPIER,
         stamp >> launch->block_shift);
}

INLINE bool has_seen(Launch* launch, const Thread* thread, u64 stamp) {
  return knows(launch, thread, SEEN_IN_BLOCK, stamp) || knows(launch, thread, SEEN_ON_DEVICE, stamp);
}

// `kind` is what it would be between plain accesses.
INLINE u32 classify(Launch* launch, const Thread* thread, u32 kind, u32 mine, u64 stamp) {
  u32 theirs = flags_of(launch, stamp);
  bool in_warp = is_in_warp(launch, thread, stamp);
  if (theirs & READ_ONLY) return in_warp && thread_of(stamp) == thread->index ? UPDATED_IN_PLACE : NOT_READ_ONLY;
  if (kind == RACE && is_unfinished(launch, stamp)) return UNFINISHED_COPY;
  if (mine & theirs & STRONG &&
      (stamp >> launch->block_shift == launch->block->number || !((mine | theirs) & BLOCK_SCOPE))) {
    // Volatile doesn't make threads run in step, so data that is passed in it still needs a barrier or a flag.
    bool passes_data = mine & theirs & VOLATILE && (mine | theirs) & VOLATILE_DATA;
    if (mine & POLLS || (mine | theirs) & CONSTANT_VALUE) passes_data = false;
    if (!(mine & theirs & WRITES)) return passes_data && !has_seen(launch, thread, stamp) ? kind : NO_FAULT;
    if ((mine | theirs) & SPLIT_UPDATE) return LOST_UPDATE;
    return kind == RACE && mine & theirs & VOLATILE && !(mine & POLLS) ? VOLATILE_RACE : NO_FAULT;
  }
  // Triton has every lane store its copy of a sum, and fused multiply-adds can leave those a rounding apart.
  bool same_sum = mine >= SUMMED && !((thread_of(stamp) ^ thread->index) & ~((mine & theirs) / SUMMED));
  if (same_sum && in_warp && stamp >= launch->warp->converged) kind = SAME_VALUE_RACE;
  if (kind == SAME_VALUE_RACE) return mine & theirs & IN_LIBRARY ? NO_FAULT : kind;
  // A flag was read, but no fence followed. Only a plain read can then see a stale value on today's GPUs,
  // and NVIDIA's own last-block reduction does even that.
  if (knows(launch, thread, SEEN_BY_TICKET, stamp)) return mine & theirs & IN_LIBRARY ? NO_FAULT : UNFENCED_ACCESS;
  if (has_seen(launch, thread, stamp))
    return mine & (WRITES | STRONG | UNCACHED | VOLATILE) ? UNFENCED_ACCESS : UNFENCED_READ;
  // A matrix has been loaded by the time that its warp goes on.
  return in_warp && theirs & COLLECTIVE && theirs & READS && stamp < launch->warp->converged ? NO_FAULT : kind;
}

// A huge launch's arrays hold one value throughout, so its writes agree by chance. Tiles that overlap by design are
// those of neighbouring blocks.
OUTLINE bool may_have_wrapped(Launch* launch, u64 address, u64 stamp) {
  if (!launch->page_limit || allocation_of(launch, address)->size <= 1ull << 32) return false;
  u64 position = launch->sample[stamp >> launch->block_shift];
#pragma unroll 1
  for (u32 axis = 0; axis < 3; position /= launch->nctaid[axis++])
    if (position % launch->nctaid[axis] + 1 - launch->ctaid[axis] > 2) return true;
  return false;
}

// Two unordered accesses met in one cell, and one of them writes.
OUTLINE void conflict(Launch* launch, const Thread* thread, u32 kind, u32 site, u32 flags, u64 address, u64 stamp) {
  kind = classify(launch, thread, kind, flags, stamp);
  if (kind == SAME_VALUE_RACE && may_have_wrapped(launch, address, stamp)) kind = WRAPPED_OFFSET;
  if (kind != NO_FAULT) record_against(launch, thread, kind, site, address, stamp);
}

// The thread that drew a counter's last ticket may reset it.
INLINE bool follows_its_atomics(Launch* launch, const Thread* thread, const Cell* cell) {
  return launch->block->observed == cell && flags_of(launch, cell->writer) & STRONG &&
         launch->block->extras[thread->index].has_observed;
}

// A plain reader displaces a strong one, since it races with more.
INLINE bool displaces(Launch* launch, const Thread* thread, u32 flags, u64 reader) {
  if (is_unfinished(launch, reader)) return false;
  return (flags_of(launch, reader) ^ flags) & STRONG ? !(flags & STRONG) : is_ordered(launch, thread, reader);
}

// `oldest` is the least stamp that counts: smaller ones are empty, or left from an earlier block's shared memory.
// Gives whether the cell has been written.
OUTLINE bool check_read(Launch* launch, Thread* thread, u32 site, u32 flags, u64 address, Cell* cell, u64 oldest,
                        bool settles) {
  u64 writer = cell->writer, reader = cell->reader & FOREVER, mine = stamp_of(launch->block, thread, site);
  bool written = writer >= oldest;
  if (written) {
    settles = is_before_barrier(launch->block, writer);
    if (flags & READ_ONLY) record_against(launch, thread, NOT_READ_ONLY, site, address, writer);
    else if (!settles && !is_ordered(launch, thread, writer))
      conflict(launch, thread, RACE, site, flags, address, writer);
  }
  if (flags & READ_ONLY && !written) {
    // It holds for the whole launch. Once two threads have read the cell, neither can call it its own.
    mine |= never(launch) | UNSETTLED;
    bool is_shared = reader >= oldest && (reader ^ mine) << 1 >> 1 >> SITE_BITS && !is_ordered(launch, thread, reader);
    cell->reader = mine | (is_shared ? COPIER << SITE_BITS : 0);
  } else if (reader < oldest || displaces(launch, thread, flags, reader)) {
    cell->reader = mine | (settles && !(flags & STRONG) ? 0 : UNSETTLED);
  }
  return written;
}

// Writing what another thread has just written changes nothing, so it is only a warning.
OUTLINE void check_write(Launch* launch, Thread* thread, u32 site, u32 flags, u64 address, Cell* cell, u64 oldest,
                         bool same_value) {
  u64 wrote = cell->writer, read = cell->reader & FOREVER, mine = stamp_of(launch->block, thread, site);
  bool overlaps = wrote >= oldest && !is_ordered(launch, thread, wrote);
  u32 kind = overlaps && same_value ? SAME_VALUE_RACE : RACE;
  if (overlaps) {
    if (flags & STRONG || !follows_its_atomics(launch, thread, cell))
      conflict(launch, thread, kind, site, flags, address, wrote);
    // Of many atomics, the first is the likeliest to race.
    if (flags & flags_of(launch, wrote) & ATOMIC) mine = wrote;
  }
  if (read >= oldest && !is_ordered(launch, thread, read)) conflict(launch, thread, kind, site, flags, address, read);
  cell->writer = mine;
  // Later atomics won't race with this one, so they must still meet the last plain access.
  bool keeps_plain = wrote >= oldest && !(flags_of(launch, wrote) & STRONG);
  if (flags & STRONG && keeps_plain && (read < oldest || flags_of(launch, read) & STRONG)) read = wrote;
  cell->reader = flags & STRONG && read ? read | UNSETTLED : 0;
}

INLINE RecentRead* recent_read(Extras* extras, const Cell* cell) {
#pragma unroll 1
  for (RecentRead& read : extras->reads)
    if (read.cell == cell) return &read;
  return nullptr;
}

// Gives whether the thread has waited for the value that the cell now holds.
OUTLINE bool remember_read(Launch* launch, Thread* thread, Cell* cell, u32 flags) {
  Extras* extras = extras_of(launch, thread);
  RecentRead* read = recent_read(extras, cell);
  bool polled = flags & POLLS || (read && read->polled && read->writer == cell->writer);
  *(read ? read : extras->reads + extras->read_count++ % RECENT_READS) = {cell, cell->writer, polled};
  return polled;
}

// A strong load and then a strong store are each atomic, but the pair is not. Gives the store's flags.
OUTLINE u32 check_split_update(Launch* launch, Thread* thread, u32 site, u64 address, const Cell* cell) {
  u32& flags = launch->accesses[site].flags;
  RecentRead* read = recent_read(launch->block->extras + thread->index, cell);
  if (!read) return flags;
  if (!read->polled) return flags & CONSTANT_VALUE ? flags : flags |= SPLIT_UPDATE;
  // The thread waited for its turn. That fails if another has taken the same turn since.
  if (read->writer != cell->writer && !(flags_of(launch, cell->writer) & ATOMIC) &&
      !is_ordered(launch, thread, cell->writer))
    record_against(launch, thread, LOST_UPDATE, site, address, cell->writer);
  return flags | POLLS;
}
