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
  PAGE_SHIFT = 12,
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
  GIVING_WAY = 7,  // to every other thread, in any block
  ABORTED = 8,
};

// What a thread waits at. Thread::meeting holds one of these, and above them the operation's number.
enum Meeting {
  EXCHANGE = 0,
  VOTE = 1,
  WARP_SYNC = 2,
  MATRIX_MOVE = 3,
  MATRIX_IN_MEMORY = 4,  // every lane offers the same address and stride
  MATRIX_PRODUCT = 5,
  BARRIER_SYNC = 6,
  BARRIER_REDUCE = 7,
  BARRIER_ARRIVE = 8,
  ALIGNED = 16,  // the whole warp must be at this very instruction
  OPERATION_SHIFT = 8,
  BARRIER_SHIFT = 16,  // where Thread::group holds a barrier's name, above its count of threads
};

enum FaultKind {
  BAD_ACCESS = 0,
  UNWRITTEN_READ = 1,
  RACE = 2,
  UNFENCED_READ = 3,
  UNFINISHED_COPY = 4,
  LOST_UPDATE = 5,
  NOT_READ_ONLY = 6,
  DEADLOCK = 7,
  DIVERGENT_BARRIER = 8,
  FAILED_ASSERT = 9,
  TRAP = 10,
  ENDLESS_LOOP = 11,
  STACK_OVERFLOW = 12,
  WILD_CALL = 13,
  OUT_OF_MEMORY = 14,
  OUTSIDE_MASK = 15,
  SHUFFLE_WIDTH = 16,
  PARTIAL_WARP = 17,
  UNEQUAL_MATRICES = 18,
  MISALIGNED_MATRIX = 19,
  BARRIER_NAME = 20,
  BARRIER_COUNT = 21,
  UNEQUAL_COUNTS = 22,
  SECOND_ARRIVAL = 23,
  WRONG_SPACE = 24,
  COPY_SIZE = 25,
  NO_MBARRIER = 26,
  MBARRIER_COUNT = 27,
  UNSET_VARIABLE = 28,
  WRAPPED_OFFSET = 29,
  FIRST_WARNING = 30,
  SAME_VALUE_RACE = 30,
  VOLATILE_RACE = 31,
  UNFENCED_ACCESS = 32,
  UPDATED_IN_PLACE = 33,
  SPLIT_BARRIER = 34,
  INACTIVE_LANE = 35,
  LOOSE_MATRIX = 36,
  PADDING_READ = 37,  // of unwritten memory, where right code does that: an error only if it reaches an output
};

enum AccessFlag {
  READS = 1,
  WRITES = 2,
  STRONG = 4,  // ATOMIC, or meant to overlap with atomics
  BLOCK_SCOPE = 8,  // strong within its own block only
  OBSERVES = 16,  // a strong read whose value is used: the thread learns what was released there
  ACQUIRES = 32,
  RELEASES = 64,
  POLLS = 128,  // in a loop that does nothing but watch this address
  TICKET = 256,  // counts arrivals, and waits for none
  VOLATILE = 512,
  UNCACHED = 1024,
  READ_ONLY = 2048,  // ld.global.nc
  CONSTANT_VALUE = 4096,  // a store of the same value every time
  SPLIT_UPDATE = 8192,  // set by the runtime: a strong store to what the thread has just read
  COLLECTIVE = 16384,  // by a whole warp, as ldmatrix is
  IN_LIBRARY = 32768,  // CUB and cooperative groups read scratch space that they then ignore
  SPECULATIVE = 65536,  // a read that the compiler may have moved out of its `if`: see replays.py
  ATOMIC = 131072,
  NAMES_GLOBAL = 262144,  // the instruction is for this kind of memory alone
  NAMES_SHARED = 524288,
  VOLATILE_DATA = 1048576,  // a volatile load that no branch depends on, and so is of no flag
  SUMMED = 2097152,  // the first of five bits. A store of a warp's sum has those in which the lanes with one sum differ
};

// What a thread knows of other threads' accesses, beyond its block's and its warp's last meetings.
enum Knowledge {
  ORDERED = 0,
  SEEN_IN_BLOCK = 1,  // released to a flag that it has read. A fence makes that ORDERED
  SEEN_ON_DEVICE = 2,
  SEEN_BY_TICKET = 3,
  FENCED_IN_BLOCK = 4,  // what its next strong write releases
  FENCED_ON_DEVICE = 5,
  KINDS_OF_KNOWLEDGE = 6,
};

enum MbarrierOperation {
  INITIALISE = 0,
  INVALIDATE = 1,
  ARRIVE = 2,
  TEST_STATE = 3,
  TEST_PARITY = 4,
  TRACK_COPIES = 5,
  OPERATION_MASK = 7,
  DROPS = 8,
  MUST_NOT_COMPLETE = 16,
};

enum Element {
  F16 = 0,
  BF16 = 1,
  TF32 = 2,
  F32 = 3,
  F64 = 4,
  E4M3 = 5,
  E5M2 = 6,
  S4 = 7,
  U4 = 8,
  S8 = 9,
  U8 = 10,
  S32 = 11,
};

// Where an unset value came from: see tracing.py. 0 is for any value that has been set.
enum Origin {
  NOT_YET_USED = 32768,  // below this, one more than the site that first computed with it
  FROM_REGISTER = 65536,
};

enum Limits {
  WARP_SIZE = 32,
  BARRIERS = 16,
  MAX_FAULTS = 128,
  SITE_BITS = 14,
  FUEL_PER_POLL = 65536,  // loop steps between looks at the budget and at Ctrl-C
  PRINT_BYTES = 256,  // printf takes 32 arguments at most
  MAX_PRINTS = 16384,
  RECENT_READS = 4,
  REMEMBERED_JOINS = 16,
  CELLS_INLINE = 4,
  OFFER_BYTES = 16,  // these three are for each lane
  OPERAND_BYTES = 96,
  RESULT_BYTES = 32,
};

// Race history: see races.cuh.
struct Cell {
  u64 reader;
  u64 writer;
};

struct Allocation {
  u64 address;
  u64 size;
  u64 plain_reads;  // `size` if a plain access needs only its bounds and its cells checked, and else 0
  u64 plain_writes;
  u8* host;  // for shared memory, this and `cells` are those of the running block
  Cell* cells;  // until the allocation is tracked, Launch::settled
  u64 cell_mask;  // all ones once it is tracked
  u8* touched;  // if its pages are being counted, a flag for each
  Cell* reserved;  // untouched room for its cells, if they are many
  u8* stand_in;  // in a replay, as many bytes again: a read that races takes its value from these
  u64 reach;  // these three are for a walk: the end of the furthest access,
  u64 stride;  // the most that one access has added to that,
  u64 last_stride;  // and Launch::walked when one last added about as much
  u32 offset;  // of a shared variable, in its block's memory
  u8 shift;  // log2 of the bytes that one cell stands for
  u8 space;
  u8 writable;
  u8 expects_writes;
  u8 poison_width;  // bytes that must match nh.empty's pattern to count as unwritten; 0 if none can
};

// What a site does to memory.
struct Access {
  u32 bytes;
  u32 element_bytes;
  u32 used;  // a bit for each element of a load whose value the kernel uses
  u32 flags;
};

// D = A·B + C, for `problems` sets of matrices.
struct Product {
  u32* places;  // for each element of A, B and C by rows, its bit in Warp::operands; then of D, in Warp::results
  u32 problems;
  u32 m;
  u32 n;
  u32 k;
  u32 types[4];  // the Element of A, B, C and D
  u32 saturates;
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

// A node of a vector clock: see clocks.cuh.
struct Clock {
  Clock* halves[2];
  u64 time;
  u64 references;
};

struct Join {
  Clock* first;
  Clock* second;
  Clock* result;
};

// A hash table from host addresses to words.
struct Table {
  u64* pairs;
  u64 capacity;
  u64 count;
};

// A cp.async that is in flight, or the mark that cp.async.mbarrier.arrive leaves after such copies.
struct Copy {
  Copy* next;
  Cell* target;
  Cell* source;
  u8* mbarrier;
  u64 written;  // the stamps that its cells hold meanwhile
  u64 read;
  u32 target_cells;
  u32 source_cells;
  u32 group;  // for a mark, the mbarrier's phase
};

struct RecentRead {
  Cell* cell;
  u64 writer;
  u64 polled;
};

// What few kernels need of a thread.
struct Extras {
  Clock* knows[KINDS_OF_KNOWLEDGE];
  Copy* first_copy;
  Copy* last_copy;
  RecentRead reads[RECENT_READS];  // its last strong loads
  u32 read_count;
  u32 committed;  // groups of copies
  u32 uses_mbarrier;
  u32 has_observed;
};

struct Thread {
  u8* frames;  // a frame per active call: where to resume, parameters, registers that outlive a stop
  u8* frames_end;
  u8* local;  // followed by as many flags, which say whether each byte was written
  u64 local_size;  // the part of `local` that the active calls own
  u32 group;  // the lanes that it waits for, and then those that it was released with; after a barrier, how many
  u32 meeting;  // with `group`, this is equal in threads that wait for each other
  u32 tid[3];
  u32 index;
  u32 lane;
  u32 state;
  u32 site;
  u32 ballot;  // the lanes of its group that offered a non-zero value; after a barrier, how many threads did
};

// Times in Warp and Block are stamps: see races.cuh.
struct Warp {
  u64 offered[64];
  u64 snapshot[64];  // `offered` as it was on release, since lanes resume one by one
  u32 operands[768];
  u32 results[256];
  u64 synced;  // when all lanes last ordered their accesses
  u64 converged;  // when they last met at all
  u64 changed;  // when any of them last met or signalled another thread
  u64 product;  // which of Launch::products its lanes wait at
};

struct Barrier {
  Clock* knows[KINDS_OF_KNOWLEDGE];
  Thread* first;  // to arrive
  u32 site;
  u32 expected;  // threads; 0 for the whole block
  u32 arrived;  // warps
  u32 waiting;
};

struct Block {
  Barrier barriers[BARRIERS];
  Block* next;
  Warp* warps;
  Thread* threads;
  Extras* extras;
  u8* shared;
  Cell* cells;
  Cell* observed;  // the cell that a thread last observed
  u64 number;
  u64 start;
  u64 barrier;
  u64 now;
  u64 polls;
  u64 first_step;
  u32 is_given_up;
  u32 kinds_known;  // a bit for each kind of Knowledge that any thread has
  u32 used_extras;
  u32 barriers_in_use;
  u32 spins;  // rounds in which threads waited, since an mbarrier last changed
  u32 finished_at_poll;
  u32 was_parked;
  u32 ctaid[3];
};

struct Launch {
  // Of the block and warp that are running.
  u64 floor;
  u8* shared;
  Cell* shared_cells;
  Block* block;
  Warp* warp;
  u64 fuel;
  u32 ctaid[3];
  // Set by Python.
  u32 nctaid[3];
  u32 ntid[3];
  u32 thread_count;
  u32 dynamic_bytes;
  u32 global_shift;
  u32 shared_shift;
  u32 block_shift;  // where a stamp holds the block's number
  u32 max_resident;
  u32 exact;  // approximate instructions are computed in full
  u32 undefined;  // what stands for a value that CUDA leaves undefined: all ones, which is a NaN, or a number
  u32 tracing;  // only UNSET_VARIABLE is wanted
  u32 grid_barrier;  // the allocation that grid.sync() counts in, or 0
  u32 near_allocations;  // how many numbers are in use
  u8* kernel;
  u8* parameters;
  u8* executed;  // a flag for each run of instructions
  Access* accesses;
  Product* products;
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
  // Set by Python for a sample of a grid.
  u64* sample;  // `blocks` positions in the grid
  u64 required_blocks;  // these start whatever the budget
  u64 step_budget;  // past it, no more blocks start
  u64 block_limit;  // a block that takes more steps is given up
  u64 step_limit;  // past this, every block is
  u64 page_limit;
  u64 walk_limit;  // if not 0, this is a walk, of so many accesses to global memory: see walks.cuh
  u64 grid_blocks;
  // Kept by the runtime.
  u64* owned;  // a list of all that it has allocated
  Clock* spare_clocks;
  Copy* spare_copies;
  u8* spare_pieces;
  Meter* pending_meters;
  Print* prints;
  u64 print_count;
  u64 polls;
  u64 steps;
  u64 pages;
  u64 walked;
  u64 raced_bytes;  // taken from stand-ins
  u64 footprint;  // a digest of the addresses written, in allocations that have stand-ins
  u64 started;
  u64 clock;
  u32 fault_count;
  u32 stopped;
  u32 cut_short;
  Table signals;
  Table origins;
  Table pieces;
  Join joins[REMEMBERED_JOINS];
  Cell settled[CELLS_INLINE];
  u64 scratch[4];  // where a bad access lands, so that the launch can go on and find more
  Fault faults[MAX_FAULTS];
  Allocation allocations[ALLOCATIONS];
};
