// Rotary embedding, and causal attention that never stores its matrix of scores.

#include "common.cuh"

// x is [..., positions, depth], and `turns` holds a cosine and a sine for each position and pair.
// A thread turns one pair. The gradient is the turn in the other `direction`.
template <typename T>
__global__ void rotate(T* y, const T* x, const Wide<T>* turns, int positions, int pairs, bool interleaved, int direction, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Index first = interleaved ? 2 * i : 2 * i - i % pairs, second = first + (interleaved ? 1 : pairs);
  Index table = Index(positions) * pairs;
  Wide<T> cosine = turns[i % table], sine = direction * turns[table + i % table], a = widen(x[first]), b = widen(x[second]);
  y[first] = T(a * cosine - b * sine);
  y[second] = T(a * sine + b * cosine);
}

// Every matrix is [heads, positions, depth]. A warp owns one position of one head. The warps of a block
// walk together through tiles of WARP other positions, each lane taking one of them.
constexpr int WARPS = 4, MAX_DEPTH = 128, PER_LANE = MAX_DEPTH / WARP;

extern __shared__ double workspace[];

template <typename T> struct Walker {
  using V = Wide<T>;
  int positions, depth, pitch, lane, first, position;
  Index head;
  bool active;
  V *tile, *weights, *own;

  // Shared memory holds a tile, whose odd pitch spreads a column over all banks, and for each warp
  // a weight per lane and two rows of its own.
  __device__ Walker(int positions, int depth) : positions(positions), depth(depth), pitch(depth | 1), lane(threadIdx.x % WARP) {
    int blocks_per_head = (positions + WARPS - 1) / WARPS, warp = threadIdx.x / WARP;
    head = blockIdx.x / blocks_per_head;
    first = blockIdx.x % blocks_per_head * WARPS;
    position = first + warp;
    active = position < positions;
    tile = reinterpret_cast<V*>(workspace);
    weights = tile + WARP * pitch + warp * (WARP + 2 * depth);
    own = weights + WARP;
  }

  __device__ Index row(int at) const { return head * positions + at; }
  // Past the last key that any of the block's queries sees.
  __device__ int horizon() const { return min(first + WARPS, positions); }

  // Readable after the next `load`.
  __device__ void hold(int slot, const T* matrix) const {
#pragma unroll 1
    for (int d = lane; active && d < depth; d += WARP) own[slot * depth + d] = widen(matrix[row(position) * depth + d]);
  }

  __device__ void load(const T* matrix, int start, int end) const {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < min(end - start, WARP) * depth; i += blockDim.x)
      tile[i / depth * pitch + i % depth] = widen(matrix[row(start) * depth + i]);
    __syncthreads();
  }

  // This lane's row of the tile, times a held row.
  __device__ V dot(int slot) const {
    V sum = 0;
    for (int d = 0; d < depth; ++d) sum += own[slot * depth + d] * tile[lane * pitch + d];
    return sum;
  }

  // Adds the tile's rows [low, high), each times its lane's weight. Masked rows are skipped rather than
  // weighted by 0, so that not even a NaN can leak from a later position.
  __device__ void add_rows(V (&sums)[PER_LANE], V weight, int low, int high) const {
    weights[lane] = weight;
    __syncwarp();
#pragma unroll 1
    for (int j = max(low, 0); active && j < min(high, WARP); ++j)
#pragma unroll
      for (int k = 0; k < PER_LANE; ++k)
        if (k * WARP + lane < depth) sums[k] += weights[j] * tile[j * pitch + k * WARP + lane];
  }

  __device__ void store(T* matrix, const V (&sums)[PER_LANE], V factor) const {
#pragma unroll
    for (int k = 0; k < PER_LANE; ++k)
      if (active && k * WARP + lane < depth) matrix[row(position) * depth + k * WARP + lane] = T(sums[k] * factor);
  }
};

// A softmax over scores that arrive a tile at a time. Scores are scaled only after the peak is
// subtracted, so that the peak's own term is exactly 1.
template <typename V> struct OnlineSoftmax {
  V peak = -INFINITY, total = 0, decay = 0;

  // Gives this lane's term. Whatever was summed before must be multiplied by `decay`.
  __device__ V add(V score, V scale) {
    V higher = Max()(peak, warp_reduce(score, Max())), term = exp((score - higher) * scale);
    decay = exp((peak - higher) * scale);
    total = total * decay + warp_reduce(term, Sum());
    peak = higher;
    return term;
  }
};

// What a query's pass leaves for the keys'. `mean` is that of grad . value under the query's probabilities.
template <typename V> struct QuerySummary {
  V peak, total, mean;

  __device__ V probability(V score, V scale) const { return exp((score - peak) * scale) / total; }
};

template <typename T>
__global__ void attention_forward(T* out, const T* query, const T* key, const T* value, int positions, int depth, Wide<T> scale) {
  using V = Wide<T>;
  Walker<T> w(positions, depth);
  OnlineSoftmax<V> softmax{};
  V sums[PER_LANE] = {};
  w.hold(0, query);
  for (int start = 0; start < w.horizon(); start += WARP) {
    w.load(key, start, w.horizon());
    V term = softmax.add(w.active && start + w.lane <= w.position ? w.dot(0) : V(-INFINITY), scale);
    for (V& sum : sums) sum *= softmax.decay;
    w.load(value, start, w.horizon());
    w.add_rows(sums, term, 0, w.position - start + 1);
  }
  w.store(out, sums, 1 / softmax.total);
}

// The mean comes from the very products that it is later subtracted from, and not from the rounded
// output. So where one key takes all the attention, the scores' gradient is exactly 0.
template <typename T>
__global__ void attention_backward_query(T* d_query, QuerySummary<Wide<T>>* summaries, const T* grad, const T* query, const T* key,
                                         const T* value, int positions, int depth, Wide<T> scale) {
  using V = Wide<T>;
  Walker<T> w(positions, depth);
  OnlineSoftmax<V> softmax{};
  V weighted = 0, sums[PER_LANE] = {};
  w.hold(0, query);
  w.hold(1, grad);
  for (int start = 0; start < w.horizon(); start += WARP) {
    bool seen = w.active && start + w.lane <= w.position;
    w.load(key, start, w.horizon());
    V term = softmax.add(seen ? w.dot(0) : V(-INFINITY), scale);
    w.load(value, start, w.horizon());
    weighted = weighted * softmax.decay + warp_reduce(seen ? term * w.dot(1) : 0, Sum());
  }
  QuerySummary<V> summary = {softmax.peak, softmax.total, weighted / softmax.total};
  if (w.active && w.lane == 0) summaries[w.row(w.position)] = summary;
  for (int start = 0; start < w.horizon(); start += WARP) {
    bool seen = w.active && start + w.lane <= w.position;
    w.load(value, start, w.horizon());
    V excess = seen ? w.dot(1) - summary.mean : 0;
    w.load(key, start, w.horizon());
    w.add_rows(sums, seen ? summary.probability(w.dot(0), scale) * excess : 0, 0, w.position - start + 1);
  }
  w.store(d_query, sums, scale);
}

// Each key gathers from the queries that see it. Scattering would need atomics, and lose the order of the sum.
template <typename T>
__global__ void attention_backward_key(T* d_key, T* d_value, const QuerySummary<Wide<T>>* summaries, const T* grad, const T* query,
                                       const T* key, const T* value, int positions, int depth, Wide<T> scale) {
  using V = Wide<T>;
  Walker<T> w(positions, depth);
  V for_key[PER_LANE] = {}, for_value[PER_LANE] = {};
  w.hold(0, key);
  w.hold(1, value);
  for (int start = w.first; start < positions; start += WARP) {
    bool sees = start + w.lane >= w.position && start + w.lane < positions;
    QuerySummary<V> summary = sees ? summaries[w.row(start + w.lane)] : QuerySummary<V>{};
    w.load(query, start, positions);
    V probability = sees ? summary.probability(w.dot(0), scale) : 0;
    w.load(grad, start, positions);
    V excess = sees ? w.dot(1) - summary.mean : 0;
    w.add_rows(for_value, probability, w.position - start, positions - start);
    w.load(query, start, positions);
    w.add_rows(for_key, probability * excess, w.position - start, positions - start);
  }
  w.store(d_key, for_key, scale);
  w.store(d_value, for_value, 1);
}
