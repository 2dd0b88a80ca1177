// The box operators of a single-shot detector. Those that drop rows give a block to each sample.

#include "common.cuh"

// Calls emit(place, i) for each i in [0, n) that `keep` accepts, with places counting up in order of i,
// and then emit(place, -1) for the places left. Every thread gets the number kept.
template <typename Keep, typename Emit> __device__ int compact(int n, Keep keep, Emit emit) {
  __shared__ int in_warp[WARP];
  int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, kept = 0;
  for (int start = 0; start < n; start += blockDim.x) {
    int i = start + threadIdx.x;
    bool mine = i < n && keep(i);
    unsigned votes = __ballot_sync(ALL_LANES, mine);
    if (lane == 0) in_warp[warp] = __popc(votes);
    __syncthreads();
    int place = kept + __popc(votes & ((1u << lane) - 1));
#pragma unroll 1
    for (int other = 0; other < blockDim.x / WARP; ++other) {
      place += other < warp ? in_warp[other] : 0;
      kept += in_warp[other];
    }
    if (mine) emit(place, i);
    __syncthreads();
  }
  for (int place = kept + threadIdx.x; place < n; place += blockDim.x) emit(place, -1);
  return kept;
}

// Keeps a NaN.
template <typename V> __device__ V clipped(V value, bool clip) { return clip && value < 0 ? 0 : clip && value > 1 ? 1 : value; }

// A thread per coordinate. `extents` holds each of a cell's boxes as (-w, -h, w, h).
template <typename T>
__global__ void multibox_prior(T* out, const T* extents, int boxes, int width, T step_y, T step_x, T offset_y, T offset_x, bool clip,
                               Index count) {
  Index i = global_thread(), cell = i / (4 * boxes);
  if (i >= count) return;
  T centre = i % 2 ? (cell / width + offset_y) * step_y : (cell % width + offset_x) * step_x;
  out[i] = clipped(centre + extents[i % (4 * boxes)], clip);
}

struct Variances {
  double centre[2], size[2];
};

template <typename T>
__global__ void multibox_transform_loc(T* out, int* valid_count, const T* cls_prob, const T* loc_pred, const T* anchor, int classes,
                                       int anchors, Wide<T> threshold, Variances variances, bool clip) {
  using V = Wide<T>;
  Index first = Index(blockIdx.x) * anchors;
  int label = 0;  // `keep` leaves these for the `emit` that follows it
  V score = 0;
  auto keep = [&](int i) {
    label = -1, score = 0;
    for (int c = 1; c < classes; ++c) {
      V p = widen(cls_prob[first * classes + Index(c) * anchors + i]);
      if (c == 1 || p > score || p != p) label = c - 1, score = p;
    }
    return label >= 0 && score >= threshold;
  };
  int kept = compact(anchors, keep, [&](int place, int i) {
    V row[6] = {-1, -1, -1, -1, -1, -1};
    if (i >= 0) {
      row[0] = label, row[1] = score;
#pragma unroll
      for (int axis = 0; axis < 2; ++axis) {
        V low = widen(anchor[4 * i + axis]), high = widen(anchor[4 * i + 2 + axis]);
        const T* predicted = loc_pred + 4 * (first + i) + axis;
        V centre = (low + high) / 2 + widen(predicted[0]) * V(variances.centre[axis]) * (high - low);
        V half = (high - low) * exp(widen(predicted[2]) * V(variances.size[axis])) / 2;
        row[2 + axis] = clipped(centre - half, clip), row[4 + axis] = clipped(centre + half, clip);
      }
    }
#pragma unroll
    for (int column = 0; column < 6; ++column) out[6 * (first + place) + column] = T(row[column]);
  });
  if (threadIdx.x == 0) valid_count[blockIdx.x] = kept;
}

// data is [batch, rows, width]. A negative `id` means that there are no classes.
struct Columns {
  int rows, width, id, score, corners;

  template <typename T> __device__ Wide<T> read(const T* data, int row, int column) const {
    return widen(data[(Index(blockIdx.x) * rows + row) * width + column]);
  }
};

template <typename T> __global__ void find_valid(const T* data, int* valid_count, int* indices, Columns c, Wide<T> threshold) {
  int kept = compact(
      c.rows, [&](int i) { return c.read(data, i, c.score) > threshold && (c.id < 0 || c.read(data, i, c.id) >= 0); },
      [&](int place, int i) { indices[Index(blockIdx.x) * c.rows + place] = i; });
  if (threadIdx.x == 0) valid_count[blockIdx.x] = kept;
}

// What suppression sorts by. The sort is stable, so rows past the valid ones stay last.
template <typename T> __global__ void valid_scores(T* scores, const T* data, const int* valid_count, Columns c, Index count) {
  Index i = global_thread();
  if (i < count) scores[i] = i % c.rows < valid_count[i / c.rows] ? data[i * c.width + c.score] : T(-INFINITY);
}

template <typename V> struct Box {
  V left, top, right, bottom;

  template <typename T> __device__ Box(const T* data, int row, Columns c) {
    V x1 = c.read(data, row, c.corners), y1 = c.read(data, row, c.corners + 1);
    V x2 = c.read(data, row, c.corners + 2), y2 = c.read(data, row, c.corners + 3);
    left = Min()(x1, x2), right = Max()(x1, x2), top = Min()(y1, y2), bottom = Max()(y1, y2);
  }

  __device__ V area() const { return (right - left) * (bottom - top); }

  __device__ V iou(const Box& other) const {
    V common = fmax(fmin(right, other.right) - fmax(left, other.left), V(0)) * fmax(fmin(bottom, other.bottom) - fmax(top, other.top), V(0));
    V both = area() + other.area() - common;
    return both > 0 ? common / both : 0;
  }
};

// Leaves in `survivors` the input row at each sorted place, or -1 for a blank. The block walks down the
// rows together, and its threads share out the later rows that each may suppress. With no `order` it only blanks.
template <typename T>
__global__ void suppress(const T* data, int* survivors, const int* order, const int* valid_count, Columns c, int top_k, int limit,
                         Wide<T> threshold, bool any_class) {
  Index first = Index(blockIdx.x) * c.rows;
  int* rows = survivors + first;
  int n = min(valid_count[blockIdx.x], top_k), place = 0;
  for (int i = threadIdx.x; i < c.rows; i += blockDim.x) rows[i] = i >= n ? -1 : order ? order[first + i] : i;
  if (!order) return;
  __syncthreads();
  for (int counted = 0; place < n && counted != limit; ++place) {
    int row = rows[place];
    if (row < 0 || c.read(data, row, c.score) <= 0) continue;
    ++counted;
    Wide<T> id = c.id < 0 ? 0 : c.read(data, row, c.id);
    if (id < 0) continue;
    Box<Wide<T>> box(data, row, c);
    for (int later = place + 1 + threadIdx.x; later < n; later += blockDim.x) {
      int other = rows[later];
      if (other < 0 || c.read(data, other, c.score) <= 0 || !(any_class || c.read(data, other, c.id) == id)) continue;
      if (box.iou(Box<Wide<T>>(data, other, c)) >= threshold) rows[later] = -1;
    }
    __syncthreads();
  }
  for (int i = place + threadIdx.x; i < n; i += blockDim.x) rows[i] = -1;
}

// Moves the survivors to the front, under their `names` if there are any. With `by_column_0`, a row whose
// first value is negative goes too.
template <typename T>
__global__ void pack_survivors(const T* data, int* packed, int* count, const int* survivors, const int* names, Columns c, bool by_column_0) {
  Index first = Index(blockIdx.x) * c.rows;
  const int* rows = survivors + first;
  int kept = compact(
      c.rows, [&](int i) { return rows[i] >= 0 && (!by_column_0 || c.read(data, rows[i], 0) >= 0); },
      [&](int place, int i) { packed[first + place] = i < 0 ? -1 : names ? names[first + rows[i]] : rows[i]; });
  if (threadIdx.x == 0) count[blockIdx.x] = kept;
}
