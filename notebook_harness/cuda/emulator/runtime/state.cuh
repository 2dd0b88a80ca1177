// What the runtime, the lowered kernel and Python share.
// state.py reads the enums and structs below, so keep to one plain declaration a line.
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

// A pointer carries its allocation's number in its high bits, and starts in the middle of that
// number's range. An overrun in either direction therefore never lands in a neighbour.
// Shared, local, constant and parameter pointers are "near": PTX may keep them in 32 bits.
enum Addressing {
  NEAR_SHIFT = 24,
  FAR_SHIFT = 40,
  LOCAL_ALLOCATION = 1,
  PARAMETER_ALLOCATION = 2,
  DYNAMIC_ALLOCATION = 3,
  FIRST_NEAR_ALLOCATION = 4,
  FIRST_FAR_ALLOCATION = 128,
  ALLOCATIONS = 512,
};

enum Space {
  NO_SPACE = 0,
  GLOBAL_SPACE = 1,
  SHARED_SPACE = 2,
  LOCAL_SPACE = 3,
  CONST_SPACE = 4,
};

// Why a thread handed control back to the scheduler.
enum ThreadState {
  RETURNED = 0,
  EXITED = 1,
  READY = 2,
  AT_BARRIER = 3,
  AT_WARP_OPERATION = 4,
  AT_ACTIVE_MASK = 5,
  SPINNING = 6,
  ABORTED = 7,
};

enum FaultKind {
  BAD_ACCESS = 0,
  UNWRITTEN_READ = 1,
  RACE = 2,
  DEADLOCK = 3,
  DIVERGENT_BARRIER = 4,
  FAILED_ASSERT = 5,
  TRAP = 6,
  ENDLESS_LOOP = 7,
  STACK_OVERFLOW = 8,
  WILD_CALL = 9,
  OUT_OF_MEMORY = 10,
  FIRST_WARNING = 11,
  SAME_VALUE_RACE = 11,
  SPLIT_BARRIER = 12,
  INACTIVE_LANE = 13,
};

enum AccessFlag {
  READS = 1,
  WRITES = 2,
  STRONG = 4,  // atomic, or meant to overlap with atomics: it never races with another strong access
  BLOCK_SCOPE = 8,  // strong within its own block only
  ACQUIRES = 16,  // the thread can learn from it what others have published
  IN_LIBRARY = 32,  // CUB and cooperative groups read scratch space that they then ignore
  SPECULATIVE = 64,  // a read that the compiler may have moved out of its `if`: see speculation.py
};

enum Limits {
  WARP_SIZE = 32,
  BARRIERS = 16,
  MAX_FAULTS = 128,
  SITE_BITS = 14,
  FUEL_PER_POLL = 65536,  // loop steps between looks at the budget and at Ctrl-C
  PRINT_BYTES = 256,  // printf takes 32 arguments at most
  MAX_PRINTS = 16384,
};

struct Allocation {
  u64 address;
  u64 size;
  u8* host;  // for shared memory, an offset into the block's own
  u64* readers;  // see races.cuh. Until the allocation is tracked, this is Launch::settled
  u64* writers;
  u64 cell_mask;  // all ones once it is tracked
  u8 space;
  u8 writable;
  u8 expects_writes;
  u8 poison_width;  // bytes that must match nh.empty's pattern to count as unwritten; 0 if none can
  u8 padding[12];
};

// What a site does to memory.
struct Access {
  u32 bytes;
  u32 element_bytes;
  u32 used;  // a bit for each element of a load whose value the kernel uses
  u32 flags;
};

struct Fault {
  u32 kind;
  u32 site;
  u32 other_site;
  u32 thread;
  u32 other_thread;
  u64 block;  // blocks are numbered here in the order that they started
  u64 other_block;
  u64 address;
  u64 count;
};

struct Print {
  u64 format;
  u8 arguments[PRINT_BYTES];
};

// Counts for one instruction.
struct Meter {
  u64 executions;
  u64 requests;
  u64 sectors;
  u64 shared_requests;
  u64 bank_conflicts;
  u64* addresses;  // rows of one address for each lane, not yet counted
  Meter* next;  // in the list of those that have such rows
  u32 capacity;
  u32 rows;
  u32 bytes;
  u32 seen[WARP_SIZE];
};

struct Thread {
  u8* frames;  // a frame per active call: where to resume, parameters, saved registers
  u8* frames_end;
  u8* local;  // followed by as many flags, which say whether each byte was written
  u64 local_size;  // the part of `local` that the active calls own
  u64 offered;  // this lane's operand of the barrier or warp operation that it waits at
  u64 snapshot;  // `offered` as it was on release, since lanes resume one by one
  u32 tid[3];
  u32 index;
  u32 state;
  u32 site;
  u32 mask;  // the lanes that it waits for; at a barrier, whether its warp must arrive as one
  u32 group;  // the lanes that it was released with; after a barrier, how many threads
  u32 ballot;  // those of them that offered a non-zero value; after a barrier, how many
  u32 barrier;
  u32 expected;  // threads that the barrier waits for; 0 for the whole block
  u32 acquired;
};

// Times in Warp and Block are stamps: see races.cuh.
struct Warp {
  u64 synced;  // when all lanes last met
  u64 changed;  // when any of them last met another thread
  u64* lanes_synced;  // [lane][other lane], after partial masks
  u64* warps_synced;  // [other warp], after barriers for part of the block
};

struct Block {
  Warp warps[WARP_SIZE];
  u32 arrived[BARRIERS];  // warps that passed bar.arrive
  u64* arrivals;  // [barrier][warp]: what those warps were ordered after
  Block* next;
  Thread* threads;
  u8* shared;
  u64* readers;
  u64* writers;
  u64* observed;  // the cell that a thread last acquired through
  u64 number;
  u64 start;
  u64 barrier;
  u64 now;
  u64 polls;
  u32 finished_at_poll;
  u32 was_parked;
  u32 ctaid[3];
};

struct Launch {
  // Of the block and warp that are running.
  u64 floor;
  u8* shared;
  u64* shared_readers;
  Block* block;
  u64 fuel;
  u32 ctaid[3];
  // Set by Python.
  u32 nctaid[3];
  u32 ntid[3];
  u32 thread_count;
  u32 dynamic_bytes;
  u32 global_shift;  // log2 of the bytes that one cell stands for
  u32 shared_shift;
  u32 block_shift;  // where a stamp holds the block's number
  u32 max_resident;
  u8* kernel;
  u8* parameters;
  u8* executed;  // a flag for each run of instructions
  Access* accesses;
  Meter* meters;
  u32* order;  // the threads in running order, with each warp's lanes together
  u64 shared_bytes;
  u64 frame_bytes;
  u64 local_bytes;
  u64 blocks;
  u64 first_block;
  u64 block_stride;  // shares no factor with the number of blocks, so that each runs once
  u64 poll_budget;
  u64 poison;
  // Kept by the runtime.
  u64* owned;  // a list of all that it has allocated
  u64** fences;  // [block][thread or whole block][scope]: see races.cuh
  Meter* pending_meters;
  Print* prints;
  u64 print_count;
  u64 polls;
  u64 clock;
  u32 fault_count;
  u32 stopped;
  u64 settled[4];
  u64 scratch[4];  // where a bad access lands, so that the launch can go on and find more
  Fault faults[MAX_FAULTS];
  Allocation allocations[ALLOCATIONS];
};
