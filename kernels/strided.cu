// Copies, arithmetic and reductions over views with any strides. A broadcast axis has a stride of 0.

#include "teams.cuh"

constexpr int MAX_RANK = 8;

struct Offsets {
  Index a, b;
};

// Two views of one shape, the fastest axis first.
struct Walk {
  Index rank, sizes[MAX_RANK], a_strides[MAX_RANK], b_strides[MAX_RANK];

  // Where each view keeps its i-th element. The slowest axis needs no division.
  __device__ Offsets operator()(Index i) const {
    Offsets at = {0, 0};
#pragma unroll
    for (int axis = 0; axis < MAX_RANK; ++axis) {
      bool slowest = axis + 1 == rank || axis + 1 == MAX_RANK;
      Index rest = slowest ? 0 : i / sizes[axis], position = i - rest * sizes[axis];
      at = {at.a + position * a_strides[axis], at.b + position * b_strides[axis]};
      if (slowest) break;
      i = rest;
    }
    return at;
  }
};

// Operations on an element of each view.
struct First {
  template <typename T> __device__ static Wide<T> of(const T* a, const T*) { return widen(*a); }
};
struct Plus {
  template <typename T> __device__ static Wide<T> of(const T* a, const T* b) { return widen(*a) + widen(*b); }
};
struct Times {
  template <typename T> __device__ static Wide<T> of(const T* a, const T* b) { return widen(*a) * widen(*b); }
};
struct Over {
  template <typename T> __device__ static Wide<T> of(const T* a, const T* b) { return widen(*a) / widen(*b); }
};
struct Equal {
  template <typename T> __device__ static Wide<T> of(const T* a, const T* b) { return widen(*a) == widen(*b); }
};
struct SquaredDifference {
  template <typename T> __device__ static Wide<T> of(const T* a, const T* b) {
    Wide<T> difference = widen(*a) - widen(*b);
    return difference * difference;
  }
};

template <typename T> __global__ void copy(T* to, const T* from, Walk walk, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Offsets at = walk(i);
  to[at.a] = from[at.b];
}

// A copy of matrices whose rows are consecutive in `to`, and whose columns are in `from`. A block, WARP wide,
// turns one tile round in shared memory. `matrices` walks the other axes.
template <typename T>
__global__ void copy_transposed(T* to, const T* from, Walk matrices, Index rows, Index columns, Index row_stride, Index column_stride) {
  __shared__ Wide<T> tile[WARP][WARP + 1];
  Index wide = (columns + WARP - 1) / WARP, tall = (rows + WARP - 1) / WARP;
  Index left = blockIdx.x % wide * WARP, top = blockIdx.x / wide % tall * WARP;
  Offsets start = matrices(blockIdx.x / (wide * tall));
  for (int j = threadIdx.y; j < WARP; j += blockDim.y)
    if (top + threadIdx.x < rows && left + j < columns)
      tile[threadIdx.x][j] = widen(from[start.b + (left + j) * column_stride + top + threadIdx.x]);
  __syncthreads();
  for (int i = threadIdx.y; i < WARP; i += blockDim.y)
    if (top + i < rows && left + threadIdx.x < columns)
      to[start.a + (top + i) * row_stride + left + threadIdx.x] = T(tile[i][threadIdx.x]);
}

template <typename T, typename Operation>
__global__ void combine(T* out, const T* a, const T* b, Walk walk, Wide<T> factor, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Offsets at = walk(i);
  out[i] = T(factor * Operation::of(a + at.a, b + at.b));
}

// A sum of `terms` is cut into pieces of a team's length. With more than one, each leaves its
// result in partials[piece][output] for `finish`.
template <typename T, typename Combine, typename Operation>
__global__ void reduce(T* out, Wide<T>* partials, const T* a, const T* b, Walk kept, Walk reduced, Index outputs,
                       Index terms, Wide<T> factor, Teams teams) {
  Team team(teams);
  Index first = team.number / outputs * teams.length;
  team.length = min(team.length, terms - first);
  Offsets start = kept(team.number % outputs);
  Wide<T> value = team.reduce<Wide<T>>(Combine(), [&](Index i) {
    Offsets at = reduced(first + i);
    return Operation::of(a + start.a + at.a, b + start.b + at.b);
  });
  if (team.leads && partials) partials[team.number] = value;
  if (team.leads && !partials) out[team.number] = T(factor * value);
}

template <typename T, typename Combine>
__global__ void finish(T* out, const Wide<T>* partials, Wide<T> factor, Teams teams) {
  Team team(teams);
  Wide<T> value = team.reduce<Wide<T>>(Combine(), [&](Index piece) { return partials[piece * teams.count + team.number]; });
  if (team.leads) out[team.number] = T(factor * value);
}

// For each axis, the fastest first: its size in the output and in x, and where x starts in the output.
struct Frame {
  Index rank, out[MAX_RANK], in[MAX_RANK], start[MAX_RANK];
};

// Pads, or with negative starts crops.
template <typename T> __global__ void reframe(T* out, const T* x, Frame frame, Wide<T> fill, Index count) {
  Index i = global_thread(), rest = i, at = 0, stride = 1;
  if (i >= count) return;
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < MAX_RANK; ++axis) {
    if (axis >= frame.rank) break;
    Index position = rest % frame.out[axis] - frame.start[axis];
    inside = inside && position >= 0 && position < frame.in[axis];
    at += position * stride;
    stride *= frame.in[axis];
    rest /= frame.out[axis];
  }
  out[i] = inside ? x[at] : T(fill);
}
