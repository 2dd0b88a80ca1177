// Every write, and each read that the kernel can't clear inline.
#pragma once

#include "races.cuh"

// An access that is within bounds. Memory that needs no race check has no cells.
struct Place {
  u8* host;
  u64* readers;
  u64* writers;
  u32 shift;
  u64 oldest;  // smaller stamps are left from an earlier block's shared memory, or are empty
  const Allocation* allocation;
};

OUTLINE void track(Launch* launch, Allocation* allocation) {
  u64 cells = (allocation->size >> launch->global_shift) + 1;
  if (u64* stamps = take<u64>(launch, 2 * cells)) {
    allocation->readers = stamps;
    allocation->writers = stamps + cells;
    allocation->cell_mask = ~0ull;
  }
}

INLINE bool locate(Launch* launch, Thread* thread, u32 site, u64 address, u32 bytes, bool writes, Place& place) {
  Allocation* allocation = allocation_of(launch, address);
  u64 offset = address - allocation->address;
  u64 size = allocation->space == LOCAL_SPACE ? thread->local_size : allocation->size;
  if (offset >= size || bytes > size - offset || address & (bytes - 1) || (writes && !allocation->writable)) {
    nh_fault(launch, thread, BAD_ACCESS, site, address);
    launch->scratch[0] = launch->scratch[1] = 0;
    return false;
  }
  place = {allocation->host + offset, nullptr, nullptr, 0, 1, allocation};
  if (allocation->space == SHARED_SPACE) {
    const Block* block = launch->block;
    u64 cell = (u64)place.host >> launch->shared_shift;
    place = {block->shared + (u64)place.host, block->readers + cell, block->writers + cell, launch->shared_shift,
             block->start, allocation};
  } else if (allocation->space == LOCAL_SPACE) {
    place.host = thread->local + offset;
  } else if (allocation->writers || (writes && (track(launch, allocation), allocation->writers))) {
    place.shift = launch->global_shift;
    place.readers = allocation->readers + (offset >> place.shift);
    place.writers = allocation->writers + (offset >> place.shift);
  }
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
  if (allocation->poison_width &&
      !holds_poison(allocation->host, allocation->size, allocation->poison_width, launch->poison))
    allocation->poison_width = 0;
  allocation->readers = launch->settled;
  if (allocation->expects_writes || allocation->poison_width) track(launch, allocation);
}

// An element of shared or local memory counts as unwritten only if all of it is: a struct that is
// copied in words has padding.
OUTLINE void check_written(Launch* launch, Thread* thread, u32 site, u64 address, const u8* host, const u64* writers) {
  const Access access = launch->accesses[site];
  const Allocation* allocation = allocation_of(launch, address);
  bool global = allocation->space == GLOBAL_SPACE, local = allocation->space == LOCAL_SPACE;
  if (!global && access.flags & IN_LIBRARY) return;
  u32 shift = global ? launch->global_shift : launch->shared_shift, width = allocation->poison_width;
#pragma unroll 1
  for (u32 start = 0, used = access.used; used; start += access.element_bytes, used >>= 1) {
    if (!(used & 1)) continue;
    bool written = false;
#pragma unroll 1
    for (u32 byte = start; byte < start + access.element_bytes; byte += global ? width : 1) {
      if (!global) {
        written |= local ? host[launch->local_bytes + byte] : writers[byte >> shift] >= launch->block->start;
      } else if (!writers[byte >> shift]) {
        u64 offset = (address + byte - allocation->address) & -u64(width);
        if (offset + width <= allocation->size && holds_poison(allocation->host + offset, width, width, launch->poison))
          return nh_fault(launch, thread, UNWRITTEN_READ, site, address + byte);
      }
    }
    if (!global && !written) return nh_fault(launch, thread, UNWRITTEN_READ, site, address + start);
  }
}

INLINE bool may_be_unwritten(const Place& place) {
  return place.allocation->space == SHARED_SPACE || place.allocation->poison_width;
}

INLINE void acquire(Launch* launch, Thread* thread, u64* writer) {
  thread->acquired = 1;
  launch->block->observed = writer;
}

EXPORT u8* nh_read(Launch* launch, Thread* thread, u32 site, u64 address) {
  const Access* access = launch->accesses + site;
  Place place;
  if (!locate(launch, thread, site, address, access->bytes, false, place)) return (u8*)launch->scratch;
  if (!place.writers) {
    const u8* written = place.host + launch->local_bytes;
    if (place.allocation->space == LOCAL_SPACE && (access->bytes > access->element_bytes || !*written))
      check_written(launch, thread, site, address, place.host, nullptr);
    return place.host;
  }
  const Block* block = launch->block;
  bool suspect = false;
#pragma unroll 1
  for (u32 cell = 0; cell << place.shift < access->bytes; ++cell) {
    u32 byte = cell << place.shift;
    if (1u << place.shift <= access->element_bytes && !(access->used >> (byte >> __ffs(access->element_bytes) - 1) & 1))
      continue;
    u64 writer = place.writers[cell], reader = place.readers[cell] & FOREVER;
    bool settled = is_before_barrier(block, writer);
    if (writer < place.oldest) {
      settled = !may_be_unwritten(place);
      suspect |= !settled;
    } else if (!settled) {
      if (!is_ordered(launch, thread, writer)) conflict(launch, thread, RACE, site, address + byte, writer);
      if (access->flags & ACQUIRES) acquire(launch, thread, place.writers + cell);
    }
    // A plain reader displaces a strong one, since it races with more.
    if (reader < place.oldest || ((launch->accesses[site_of(reader)].flags ^ access->flags) & STRONG
                                      ? !(access->flags & STRONG)
                                      : is_ordered(launch, thread, reader)))
      place.readers[cell] = stamp_of(block, thread, site) | (settled && !(access->flags & STRONG) ? 0 : UNSETTLED);
  }
  if (suspect) check_written(launch, thread, site, address, place.host, place.writers);
  return place.host;
}

// Writing what another thread has just written changes nothing, so it is only a warning.
OUTLINE void check_overwrite(Launch* launch, Thread* thread, u32 site, u64 address, u64* writer, u64* reader,
                             u64 oldest, bool same_value) {
  u64 wrote = *writer, read = *reader & FOREVER, mine = stamp_of(launch->block, thread, site);
  u32 flags = launch->accesses[site].flags;
  bool overlaps = wrote >= oldest && !is_ordered(launch, thread, wrote);
  u32 kind = overlaps && same_value ? SAME_VALUE_RACE : RACE;
  if (overlaps) {
    bool strong = launch->accesses[site_of(wrote)].flags & STRONG;
    // The thread that drew a counter's last ticket may reset it.
    if (!(strong && !(flags & STRONG) && thread->acquired && launch->block->observed == writer))
      conflict(launch, thread, kind, site, address, wrote);
    if (strong && flags & STRONG) mine = wrote;  // of many atomics, the first is the likeliest to race
  }
  if (wrote >= oldest && flags & ACQUIRES) acquire(launch, thread, writer);
  if (read >= oldest && !is_ordered(launch, thread, read)) conflict(launch, thread, kind, site, address, read);
  *writer = mine;
  // Later atomics won't race with this one, so they must still meet the last plain access.
  bool keeps_plain = wrote >= oldest && !(launch->accesses[site_of(wrote)].flags & STRONG);
  if (flags & STRONG && keeps_plain && (read < oldest || launch->accesses[site_of(read)].flags & STRONG)) read = wrote;
  *reader = flags & STRONG && read ? read | UNSETTLED : 0;
}

INLINE void note_write(Launch* launch, Thread* thread, u32 site, u64 address, u32 bytes, const Place& place,
                       bool has_value, u64 low, u64 high) {
  if (!place.writers) {
    if (place.allocation->space == LOCAL_SPACE) nh_fill(place.host + launch->local_bytes, 1, bytes);
    return;
  }
  u64 mine = stamp_of(launch->block, thread, site);
  bool plain = !(launch->accesses[site].flags & STRONG);
#pragma unroll 1
  for (u32 cell = 0; cell << place.shift < bytes; ++cell) {
    u64 writer = place.writers[cell], reader = place.readers[cell] & FOREVER;
    if (plain && (writer < place.oldest || is_before_barrier(launch->block, writer)) &&
        (reader < place.oldest || is_before_barrier(launch->block, reader))) {
      place.writers[cell] = mine;
      if (reader) place.readers[cell] = 0;
    } else {
      bool same = has_value;
#pragma unroll 1
      for (u32 byte = cell << place.shift; same && byte < (cell + 1) << place.shift; ++byte)
        same = place.host[byte] == u8((byte < 8 ? low : high) >> byte % 8 * 8);
      check_overwrite(launch, thread, site, address + (cell << place.shift), place.writers + cell, place.readers + cell,
                      place.oldest, same);
    }
  }
}

// The kernel itself then stores the value, which `low` and `high` hold.
EXPORT u8* nh_write(Launch* launch, Thread* thread, u32 site, u64 address, u64 low, u64 high) {
  u32 bytes = launch->accesses[site].bytes;
  Place place;
  if (!locate(launch, thread, site, address, bytes, true, place)) return (u8*)launch->scratch;
  note_write(launch, thread, site, address, bytes, place, true, low, high);
  return place.host;
}

EXPORT u8* nh_update(Launch* launch, Thread* thread, u32 site, u64 address) {
  u32 bytes = launch->accesses[site].bytes;
  Place place;
  if (!locate(launch, thread, site, address, bytes, true, place)) return (u8*)launch->scratch;
  if (place.writers && *place.writers < place.oldest && may_be_unwritten(place))
    check_written(launch, thread, site, address, place.host, place.writers);
  note_write(launch, thread, site, address, bytes, place, false, 0, 0);
  return place.host;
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
