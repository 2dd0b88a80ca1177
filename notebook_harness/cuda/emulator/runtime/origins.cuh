// Which bytes hold a value that was never set, in a launch that is being traced: see tracing.py.
#pragma once

#include "support.cuh"

// A word counts as unset only if all of it is: a struct that is copied in words has padding.
EXPORT u32 nh_origin(Launch* launch, Thread* thread, const u8* host, u32 bytes) {
  bool local = u64(host - thread->local) < launch->local_bytes;
  u32 origin = 0;
#pragma unroll 1
  for (const u8* byte = host; byte < host + bytes; ++byte) {
    origin = local && !byte[launch->local_bytes] ? NOT_YET_USED : look_up(&launch->origins, byte);
    if (!origin) break;
  }
  return origin;
}

EXPORT void nh_set_origin(Launch* launch, Thread*, const u8* host, u32 bytes, u32 origin) {
#pragma unroll 1
  for (const u8* byte = host; byte < host + bytes; ++byte)
    if (origin || look_up(&launch->origins, byte)) enter(launch, &launch->origins, byte, origin);
}

EXPORT void nh_copy_origins(Launch* launch, Thread* thread, const u8* target, const u8* source, u32 bytes) {
#pragma unroll 1
  for (u32 i = 0; i < bytes && launch->origins.count; ++i)
    nh_set_origin(launch, thread, target + i, 1, look_up(&launch->origins, source + i));
}

// An unset value has come to matter at `site`. `address` is where it is stored, if it is.
EXPORT void nh_unset(Launch* launch, Thread* thread, u32 site, u32 origin, u64 address) {
  u32 first_use = origin & NOT_YET_USED ? site : origin % NOT_YET_USED - 1;
  record(launch, UNSET_VARIABLE, first_use, thread->index, address, site, thread->index, launch->block->number);
}
