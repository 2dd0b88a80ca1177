// What the scheduler, the lowered kernel and Python share.
// state.py reads the enums and structs below, so keep to one plain declaration a line.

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

// Why a thread handed control back to the scheduler.
enum ThreadState {
  RETURNED = 0,
  EXITED = 1,
  READY = 2,
  AT_BARRIER = 3,
  AT_WARP_OPERATION = 4,
  SPINNING = 5,
  ABORTED = 6,
};

enum FaultKind {
  BAD_ACCESS = 0,
  DEADLOCK = 1,
  DIVERGENT_BARRIER = 2,
  FAILED_ASSERT = 3,
  TRAP = 4,
  ENDLESS_LOOP = 5,
  STACK_OVERFLOW = 6,
};

enum Limits {
  WARP_SIZE = 32,
  MAX_FAULTS = 64,
  FUEL_PER_POLL = 65536,  // backward branches between looks at the budget and at Ctrl-C
};

struct Allocation {
  u64 address;
  u64 size;
  u64 writable_size;  // `size`, or 0 when read-only
  u8* host;
};

struct Fault {
  u32 kind;
  u32 site;
  u32 other_site;
  u32 thread;
  u64 block;
  u64 address;
  u64 count;
};

struct Thread {
  u8* frames;  // a frame per active call: where to resume, parameters, saved registers
  u8* frames_end;
  u8* local;
  u64 local_size;  // the part of `local` that the active calls own
  u64 offered;     // this lane's operand of the barrier or warp operation that it waits at
  u64 snapshot;    // `offered` as it was on release, since lanes resume one by one
  u32 tid[3];
  u32 index;
  u32 state;
  u32 site;
  u32 mask;    // the lanes that it waits for; at a barrier, whether its warp must arrive as one
  u32 group;   // the lanes that it was released with
  u32 ballot;  // those of them that offered a non-zero value
};

struct Launch {
  Allocation allocations[ALLOCATIONS];
  Fault faults[MAX_FAULTS];
  u64 scratch[4];  // where a bad access lands, so that the launch can go on and find more
  u8* kernel;
  u8* parameters;
  u8* shared;
  u8* frames;
  u8* locals;
  Thread* threads;
  u32* order;  // the threads in running order, with each warp's lanes together
  u64 shared_bytes;
  u64 frame_bytes;
  u64 local_bytes;
  u64 first_block;
  u64 block_stride;  // shares no factor with the number of blocks, so that each runs once
  u64 block;
  u64 fuel;
  u64 polls;
  u64 polls_per_block;
  u32 nctaid[3];
  u32 ntid[3];
  u32 ctaid[3];
  u32 thread_count;
  u32 dynamic_bytes;
  u32 barrier_arrivals;
  u32 barrier_votes;
  u32 fault_count;
};
