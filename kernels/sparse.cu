// Products with a matrix in BSR form, of which CSR is the case of 1 x 1 blocks; and embedding's gradient.

#include "teams.cuh"

// A dense matrix in any layout. Its rows are samples.
struct Strides {
  Index row, column;

  __device__ Index operator()(Index m, Index n) const { return m * row + n * column; }
};

struct Blocks {
  int rows, height, width;  // block rows, and a block's size
};

// The block row that owns a stored block.
__device__ inline int owner(const int* indptr, int rows, int entry) {
  return partition_point(rows, [&](int row) { return indptr[row + 1] <= entry; });
}

// out = dense * S^T. A run of `lanes` lanes shares each output, and reads consecutive entries of S.
// With padded rows the run is a whole warp, and none of it ever idles.
template <typename T>
__global__ void sparse_product(T* out, Strides in_out, const T* dense, Strides in_dense, const T* values, const int* indices,
                               const int* indptr, Blocks s, int lanes, Index count) {
  Index output = global_thread() / lanes, m = output / (s.rows * s.height);
  int lane = threadIdx.x % lanes, n = output % (s.rows * s.height), row = n / s.height;
  Wide<T> sum = 0;
  if (output < count)
    for (int entry = indptr[row] + lane; entry < indptr[row + 1]; entry += lanes)
#pragma unroll 1
      for (int j = 0; j < s.width; ++j)
        sum += widen(values[(Index(entry) * s.height + n % s.height) * s.width + j]) *
               widen(dense[in_dense(m, Index(indices[entry]) * s.width + j)]);
  sum = warp_reduce(sum, Sum(), lanes);
  if (output < count && lane == 0) out[in_out(m, n)] = T(sum);
}

// A team for each stored value: the cell of grad^T * dense at its position.
template <typename T>
__global__ void sparse_value_gradient(T* d_values, const T* grad, Strides in_grad, const T* dense, Strides in_dense,
                                      const int* indices, const int* indptr, Blocks s, Teams values) {
  Team team(values);
  Index value = min(team.number, values.count - 1);
  int entry = value / (s.height * s.width);
  Index n = Index(owner(indptr, s.rows, entry)) * s.height + value / s.width % s.height;
  Index k = Index(indices[entry]) * s.width + value % s.width;
  Wide<T> sum = team.sum<Wide<T>>([&](Index m) { return widen(grad[in_grad(m, n)]) * widen(dense[in_dense(m, k)]); });
  if (team.leads) d_values[value] = T(sum);
}

// `order` sorts the entries by column. This gives where each column starts, and each sorted entry's row.
template <typename T, bool WITH_ROWS>
__global__ void transpose_structure(T* new_indptr, T* new_indices, const T* order, const T* indices, const T* indptr, int rows,
                                    int columns, int entries) {
  Index i = global_thread();
  if (i <= columns) new_indptr[i] = partition_point(entries, [&](int e) { return indices[order[e]] < i; });
  if (WITH_ROWS && i < entries) new_indices[i] = owner(indptr, rows, order[i]);
}

// Each row of the table gathers from its uses, in order. Scattering would need atomics, and lose the order of the sum.
template <typename T>
__global__ void embedding_backward(T* d_weight, const T* grad, const int* order, const int* starts, int width, Index count) {
  Index i = global_thread(), row = i / width;
  if (i >= count) return;
  Wide<T> sum = 0;
  for (int use = starts[row]; use < starts[row + 1]; ++use) sum += widen(grad[Index(order[use]) * width + i % width]);
  d_weight[i] = T(sum);
}
