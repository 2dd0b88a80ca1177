// A block that is followed far into huge arrays, without touching a page for each write: see walks.py.
#pragma once

#include "support.cuh"

// An access is aligned to its size, so it lies within one piece of this many bytes.
constexpr u32 PIECE = 16;

INLINE bool is_walked(const Launch* launch, const Allocation* allocation) {
  return launch->walk_limit && allocation->space == GLOBAL_SPACE;
}

INLINE void note_reach(Launch* launch, Allocation* allocation, u64 reach) {
  if (reach <= allocation->reach) return;
  u64 step = allocation->reach ? reach - allocation->reach : 0;
  allocation->reach = reach;
  allocation->stride = max(allocation->stride, step);
  if (2 * step > allocation->stride) allocation->last_stride = launch->walked;
}

// Where the bytes at this offset are. Writes go to a private copy of their piece, which later reads then see.
// A copy is followed by a flag for each byte that it holds, so that a store needn't touch the array at all.
OUTLINE u8* walk_to(Launch* launch, Allocation* allocation, u64 offset, u32 bytes, u32 flags) {
  if (++launch->walked > launch->walk_limit) launch->fuel = launch->step_limit = 0;
  note_reach(launch, allocation, offset + bytes);
  u32 first = offset % PIECE;
  u8 *piece = allocation->host + offset - first, *copy = (u8*)look_up(&launch->pieces, piece);
  if (!copy) {
    if (!(flags & WRITES)) return piece + first;
    if (!(copy = (u8*)take_record(launch, (void**)&launch->spare_pieces, 2 * PIECE))) return (u8*)launch->scratch;
    enter(launch, &launch->pieces, piece, (u64)copy);
  }
#pragma unroll 1
  for (u32 byte = first; byte < first + bytes; copy[PIECE + byte++] = 1)
    if (flags & (READS | ATOMIC) && !copy[PIECE + byte]) copy[byte] = piece[byte];
  return copy + first;
}
