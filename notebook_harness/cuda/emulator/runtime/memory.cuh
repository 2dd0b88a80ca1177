// Every write, and each read that the kernel can't clear inline.
#pragma once

#include "races.cuh"
#include "walks.cuh"

// An access that is within bounds. Memory that needs no race check has no cells.
struct Place {
  u8* host;
  Cell* cells;
  u32 shift;
  u64 oldest;  // see check_read
  const Allocation* allocation;

  __device__ u32 cell_count(u32 bytes) const { return cells ? ((bytes - 1) >> shift) + 1 : 0; }
  __device__ bool is_shared() const { return allocation->space == SHARED_SPACE; }
  __device__ bool may_be_unwritten() const { return is_shared() || allocation->poison_width; }
};

INLINE void mark_tracked(Allocation* allocation) {
  allocation->cell_mask = ~0ull;
  allocation->plain_writes = allocation->writable && !allocation->stand_in ? allocation->plain_reads : 0;
}

OUTLINE void track(Launch* launch, Allocation* allocation) {
  Cell* cells = allocation->reserved;
  if (!cells && !(cells = take<Cell>(launch, (allocation->size >> allocation->shift) + 1))) return;
  allocation->cells = cells;
  mark_tracked(allocation);
}

// A sample of a huge launch must not fill the host's memory.
INLINE void count_page(Launch* launch, const Allocation* allocation, u64 offset) {
  u8* touched = allocation->touched + (offset >> PAGE_SHIFT);
  launch->pages += !*touched;
  *touched = 1;
  if (launch->pages > launch->page_limit) launch->fuel = launch->step_limit = 0;
}

INLINE bool is_in_wrong_space(const Allocation* allocation, u32 flags) {
  u32 space = allocation->space;
  return space == GLOBAL_SPACE ? flags & NAMES_SHARED
                               : flags & (space == SHARED_SPACE ? NAMES_GLOBAL : NAMES_GLOBAL | NAMES_SHARED | ATOMIC);
}

// The access is of `bytes`, at a multiple of `alignment`.
OUTLINE bool locate(Launch* launch, Thread* thread, u32 site, u64 address, u32 bytes, u32 alignment, Place& place) {
  Allocation* allocation = allocation_of(launch, address);
  u32 flags = launch->accesses[site].flags;
  bool writes = flags & WRITES, local = allocation->space == LOCAL_SPACE;
  u64 offset = address - allocation->address, size = local ? thread->local_size : allocation->size;
  bool is_bad = offset >= size || bytes > size - offset || address & (alignment - 1);
  is_bad |= writes && !allocation->writable;
  if (is_bad || is_in_wrong_space(allocation, flags)) {
    nh_fault(launch, thread, is_bad ? BAD_ACCESS : WRONG_SPACE, site, address);
    launch->scratch[0] = launch->scratch[1] = 0;
    return false;
  }
  place = {(local ? thread->local : allocation->host) + offset, nullptr, allocation->shift, 1, allocation};
  if (is_walked(launch, allocation)) {
    place.host = walk_to(launch, allocation, offset, bytes, flags);
    return true;
  }
  if (place.is_shared()) place.oldest = launch->block->start;
  if (writes && !local && !allocation->cell_mask) track(launch, allocation);
  if (allocation->cell_mask) place.cells = allocation->cells + (offset >> place.shift);
  if (allocation->touched) count_page(launch, allocation, offset);
  return true;
}

template <typename T> INLINE bool holds(const u8* start, u64 size, u64 pattern) {
  for (const T* element = (const T*)start; element < (const T*)start + size / sizeof(T); ++element)
    if (*element == T(pattern)) return true;
  return false;
}

OUTLINE bool holds_poison(const u8* start, u64 size, u32 width, u64 pattern) {
  if (width == 4) return holds<u32>(start, size, pattern);
  if (width == 8) return holds<u64>(start, size, pattern);
  return width == 2 ? holds<unsigned short>(start, size, pattern) : holds<u8>(start, size, pattern);
}

// An array that is only read, and holds no poison, can have no fault but a bad address.
INLINE void prepare_allocation(Launch* launch, Allocation* allocation) {
  allocation->cells = launch->settled;
  if (is_walked(launch, allocation)) return;
  allocation->plain_reads = allocation->touched ? 0 : allocation->size;
  allocation->shift = allocation->space == SHARED_SPACE ? launch->shared_shift : launch->global_shift;
  if (allocation->space == SHARED_SPACE) return mark_tracked(allocation);
  if (allocation->poison_width &&
      !holds_poison(allocation->host, allocation->size, allocation->poison_width, launch->poison))
    allocation->poison_width = 0;
  if (allocation->expects_writes || allocation->poison_width) track(launch, allocation);
}

// An element of shared or local memory counts as unwritten only if all of it is: a struct that is
// copied in words has padding.
OUTLINE void check_written(Launch* launch, Thread* thread, u32 site, u64 address, u32 bytes, const Place& place) {
  const Access access = launch->accesses[site];
  const Allocation* allocation = place.allocation;
  bool global = allocation->space == GLOBAL_SPACE, local = allocation->space == LOCAL_SPACE;
  // Tiles are loaded whole, even where only part of one was filled and the rest of the result is dropped.
  u32 kind = !global && access.flags & (COLLECTIVE | IN_LIBRARY) ? PADDING_READ : UNWRITTEN_READ;
  u32 width = allocation->poison_width;
#pragma unroll 1
  for (u32 start = 0, used = access.used; used && start < bytes; start += access.element_bytes, used >>= 1) {
    if (!(used & 1)) continue;
    bool written = false;
#pragma unroll 1
    for (u32 byte = start; byte < min(start + access.element_bytes, bytes); byte += global ? width : 1) {
      if (!global) {
        written |= local ? place.host[launch->local_bytes + byte]
                         : place.cells[byte >> place.shift].writer >= place.oldest;
      } else if (!place.cells[byte >> place.shift].writer) {
        u64 offset = (address + byte - allocation->address) & -u64(width);
        if (offset + width <= allocation->size && holds_poison(allocation->host + offset, width, width, launch->poison))
          return nh_fault(launch, thread, kind, site, address + byte);
      }
    }
    if (!global && !written) return nh_fault(launch, thread, kind, site, address + start);
  }
}

INLINE void note_observation(Launch* launch, Thread* thread, const Place& place, u32 flags) {
  if (place.cells->writer < place.oldest) return;
  extras_of(launch, thread)->has_observed = 1;
  launch->block->observed = place.cells;
  observe(launch, thread, place.host, flags);
}

OUTLINE void note_read(Launch* launch, Thread* thread, u32 site, u64 address, u32 bytes, const Place& place) {
  const Access* access = launch->accesses + site;
  if (!place.cells) {
    if (place.allocation->space == LOCAL_SPACE && (bytes > access->element_bytes || !place.host[launch->local_bytes]))
      check_written(launch, thread, site, address, bytes, place);
    return;
  }
  u32 flags = access->flags;
  if (flags & OBSERVES) {
    note_observation(launch, thread, place, flags);
    if (remember_read(launch, thread, place.cells, flags)) flags |= POLLS;
  }
  bool all_written = true;
#pragma unroll 1
  for (u32 cell = 0; cell < place.cell_count(bytes); ++cell) {
    u32 byte = cell << place.shift;
    if (1u << place.shift > access->element_bytes || access->used >> (byte >> __ffs(access->element_bytes) - 1) & 1)
      all_written &= check_read(launch, thread, site, flags, address + byte, place.cells + cell, place.oldest,
                                !place.may_be_unwritten());
  }
  if (!all_written && place.may_be_unwritten()) check_written(launch, thread, site, address, bytes, place);
}

// What a read gives, in a replay that asks whether the values of racing reads are kept: see replays.py.
OUTLINE u8* with_stand_ins(Launch* launch, Thread* thread, u32 site, u32 bytes, const Place& place) {
  u8 *value = (u8*)launch->scratch, *stand_in = place.allocation->stand_in + (place.host - place.allocation->host);
#pragma unroll 1
  for (u32 byte = 0; byte < bytes; ++byte) {
    u64 writer = place.cells[byte >> place.shift].writer;
    bool races = writer && !is_ordered(launch, thread, writer) &&
                 classify(launch, thread, RACE, launch->accesses[site].flags, writer) == RACE;
    launch->raced_bytes += races;
    value[byte] = (races ? stand_in : place.host)[byte];
  }
  return value;
}

INLINE u8* source_of(Launch* launch, Thread* thread, u32 site, u32 bytes, const Place& place) {
  return place.cells && place.allocation->stand_in ? with_stand_ins(launch, thread, site, bytes, place) : place.host;
}

// `value` is what a store writes, and null for an atomic.
OUTLINE void note_write(Launch* launch, Thread* thread, u32 site, u64 address, const Place& place, const u8* value) {
  u32 bytes = launch->accesses[site].bytes, flags = launch->accesses[site].flags;
  if (!place.cells) {
    if (place.allocation->space == LOCAL_SPACE) nh_fill(place.host + launch->local_bytes, 1, bytes);
    return;
  }
  if (place.allocation->stand_in) launch->footprint += hash_of(address);
  if (flags & OBSERVES) note_observation(launch, thread, place, flags);
  if (flags & STRONG && value) flags = check_split_update(launch, thread, site, address, place.cells);
#pragma unroll 1
  for (u32 cell = 0; cell < place.cell_count(bytes); ++cell) {
    bool same = value && place.cells[cell].writer >= place.oldest;
#pragma unroll 1
    for (u32 byte = cell << place.shift; same && byte < (cell + 1) << place.shift; ++byte)
      same = place.host[byte] == value[byte];
    check_write(launch, thread, site, flags, address + (cell << place.shift), place.cells + cell, place.oldest, same);
  }
  if (place.allocation == launch->allocations + launch->grid_barrier) arrive_in_grid(launch, thread, place.host, flags);
  else if (flags & STRONG) publish(launch, thread, place.host, flags, place.is_shared());
}

// These three take any access, and give its place on the host. The kernel itself then loads or stores.
EXPORT __noinline__ u8* nh_read(Launch* launch, Thread* thread, u32 site, u64 address) {
  u32 bytes = launch->accesses[site].bytes;
  Place place;
  if (!locate(launch, thread, site, address, bytes, bytes, place)) return (u8*)launch->scratch;
  note_read(launch, thread, site, address, bytes, place);
  return source_of(launch, thread, site, bytes, place);
}

EXPORT __noinline__ u8* nh_write(Launch* launch, Thread* thread, u32 site, u64 address, u64 low, u64 high) {
  u32 bytes = launch->accesses[site].bytes;
  u64 value[] = {low, high};
  Place place;
  if (!locate(launch, thread, site, address, bytes, bytes, place)) return (u8*)launch->scratch;
  note_write(launch, thread, site, address, place, (u8*)value);
  return place.host;
}

EXPORT u8* nh_update(Launch* launch, Thread* thread, u32 site, u64 address) {
  u32 bytes = launch->accesses[site].bytes;
  Place place;
  if (!locate(launch, thread, site, address, bytes, bytes, place)) return (u8*)launch->scratch;
  if (place.cells && place.cells->writer < place.oldest && place.may_be_unwritten())
    check_written(launch, thread, site, address, bytes, place);
  note_write(launch, thread, site, address, place, nullptr);
  return place.host;
}

// Whether all that the cells remember is from before the block's last barrier.
INLINE bool are_quiet(const Block* block, const Cell* cell, u32 count, bool shared) {
  u64 start = shared ? 0 : block->start, span = block->barrier - start;
#pragma unroll 1
  for (const Cell* end = cell + count; cell < end; ++cell)
    if ((cell->writer && cell->writer - start >= span) || (cell->reader && (cell->reader & FOREVER) - start >= span))
      return false;
  return true;
}

// These three are short cuts for the usual cases of a plain access. `bytes` is as the site has it.
EXPORT __noinline__ u8* nh_plain_read(Launch* launch, Thread* thread, u32 site, u64 address, u32 bytes) {
  const Allocation* allocation = allocation_of(launch, address);
  u64 offset = address - allocation->address;
  if (offset >= (allocation->plain_reads & -u64(bytes)) || address & (bytes - 1) ||
      is_in_wrong_space(allocation, launch->accesses[site].flags))
    return nh_read(launch, thread, site, address);
  if (!allocation->cell_mask) return allocation->host + offset;
  const Block* block = launch->block;
  Cell* last = allocation->cells + ((offset + bytes - 1) >> allocation->shift);
#pragma unroll 1
  for (Cell* cell = allocation->cells + (offset >> allocation->shift); cell <= last; ++cell) {
    u64 reader = cell->reader;
    if (!is_before_barrier(block, cell->writer)) return nh_read(launch, thread, site, address);
    if (reader && !is_before_barrier(block, reader)) {
      if (reader >> launch->block_shift != block->number || block->kinds_known)
        return nh_read(launch, thread, site, address);
      u32 apart = thread_of(reader) ^ thread->index;
      if (apart && (apart >= WARP_SIZE || reader >= launch->warp->synced)) continue;
    }
    cell->reader = stamp_of(block, thread, site);
  }
  return allocation->host + offset;
}

// For a read of one cell, which the kernel has found. If the read is out of bounds, `cell` is null.
EXPORT u8* nh_first_read(Launch* launch, Thread* thread, u32 site, u64 address, Cell* cell, u8* host) {
  const Block* block = launch->block;
  if (!cell || cell->reader || cell->writer - block->start >= block->barrier - block->start)
    return nh_plain_read(launch, thread, site, address, launch->accesses[site].bytes);
  cell->reader = stamp_of(block, thread, site);
  return host;
}

EXPORT u8* nh_plain_write(Launch* launch, Thread* thread, u32 site, u64 address, u64 low, u64 high) {
  const Allocation* allocation = allocation_of(launch, address);
  u64 offset = address - allocation->address, bytes = launch->accesses[site].bytes;
  Cell* cell = allocation->cells + (offset >> allocation->shift);
  u32 count = bytes >> allocation->shift;
  if (offset >= (allocation->plain_writes & -bytes) || address & (bytes - 1) ||
      is_in_wrong_space(allocation, launch->accesses[site].flags) ||
      !are_quiet(launch->block, cell, count, allocation->space == SHARED_SPACE))
    return nh_write(launch, thread, site, address, low, high);
  u64 mine = stamp_of(launch->block, thread, site);
#pragma unroll 1
  for (Cell* end = cell + count; cell < end; ++cell) *cell = {0, mine};
  return allocation->host + offset;
}

// Python formats the text after the launch, as a GPU's driver does.
EXPORT void nh_print(Launch* launch, Thread* thread, u64 format, u64 arguments) {
  if (!launch->prints && !(launch->prints = take<Print>(launch, MAX_PRINTS))) return;
  if (++launch->print_count > MAX_PRINTS) return;
  Print* print = launch->prints + launch->print_count - 1;
  print->format = format;
  u64 offset = arguments - launch->allocations[LOCAL_ALLOCATION].address;
#pragma unroll 1
  for (u64 i = 0; i < PRINT_BYTES && offset < thread->local_size && i < thread->local_size - offset; ++i)
    print->arguments[i] = thread->local[offset + i];
}
