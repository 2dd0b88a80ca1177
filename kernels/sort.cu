// A stable merge sort of each row's positions, and gathering by them.
//
// Ties go by position, so no two elements are equal, and each finds its place in a merge by itself:
// its place in its own run, plus how many of the other run come before it.

#include "common.cuh"

constexpr int RUN = 256;

// A NaN counts as the largest value.
template <typename V> __device__ bool precedes(V a, int a_at, V b, int b_at, bool ascending) {
  if (a == b || (a != a && b != b)) return a_at < b_at;
  return (a < b || b != b) == ascending;
}

// Where element i goes when runs of `width` merge in pairs. before(j) says whether element j precedes it.
template <typename Before> __device__ int merged_place(int i, int width, int n, Before before) {
  int other = (i & -width) ^ width;
  int ahead = partition_point(max(min(width, n - other), 0), [&](int j) { return before(other + j); });
  return (i & ~width) + ahead;
}

// A block sorts one run of a row, in shared memory.
template <typename T> __global__ void sort_runs(const T* data, int* order, int n, bool ascending) {
  __shared__ Wide<T> keys[RUN];
  __shared__ int positions[RUN];
  int runs = (n + RUN - 1) / RUN, first = blockIdx.x % runs * RUN, length = min(n - first, RUN);
  Index start = Index(blockIdx.x / runs) * n + first;
  int position = first + threadIdx.x, place = threadIdx.x;
  bool active = place < length;
  Wide<T> key = active ? widen(data[start + place]) : 0;
  for (int width = 1; width < length; width *= 2) {
    if (active) keys[place] = key, positions[place] = position;
    __syncthreads();
    if (active)
      place = merged_place(place, width, length, [&](int j) { return precedes(keys[j], positions[j], key, position, ascending); });
    __syncthreads();
  }
  if (active) order[start + place] = position;
}

template <typename T> __global__ void merge_runs(const T* data, int* merged, const int* order, int n, int width, bool ascending, Index count) {
  Index i = global_thread(), start = i - i % n;
  if (i >= count) return;
  int position = order[i];
  Wide<T> key = widen(data[start + position]);
  auto before = [&](int j) { return precedes(widen(data[start + order[start + j]]), order[start + j], key, position, ascending); };
  merged[start + merged_place(i - start, width, n, before)] = position;
}

// out[b, i, :] = data[b, order[b, i], :], or -1 where that position is negative.
// out is [batch, k, width], data is [batch, n, width] and order is [batch, k].
template <typename T> __global__ void gather(T* out, const T* data, const int* order, int k, int n, int width, Index count) {
  Index i = global_thread(), row = i / width;
  if (i >= count) return;
  int source = order[row];
  out[i] = source < 0 ? T(-1) : data[(row / k * n + source) * width + i % width];
}

// The transpose of `gather` for rows of width 1, given each row's whole order: d_data and order are [batch, n].
template <typename T> __global__ void scatter(T* d_data, const T* grad, const int* order, int k, int n, Index count) {
  Index i = global_thread(), row = i / n;
  if (i < count) d_data[row * n + order[i]] = i % n < k ? grad[row * k + i % n] : T(0);
}
