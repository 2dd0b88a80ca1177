// dense and batch_matmul. Their gradients are products too, with the operands' strides swapped.

#include "tiles.cuh"

// In elements. A broadcast operand has a batch stride of 0.
struct Strides {
  Index batch, row, column;
};

// c[p] = a[p] * b[p]
template <typename T>
__global__ void matmul(T* c, const T* a, const T* b, Strides in_a, Strides in_b, Index rows, Index columns, Index depth) {
  Index p = tiled_problem(rows, columns);
  tiled_product<Wide<T>>(
      rows, columns, depth,
      [&](Index i, Index k) { return widen(a[p * in_a.batch + i * in_a.row + k * in_a.column]); },
      [&](Index k, Index j) { return widen(b[p * in_b.batch + k * in_b.row + j * in_b.column]); },
      [&](Index i, Index j, Wide<T> sum) { c[(p * rows + i) * columns + j] = T(sum); });
}

// c = the sum over p of a[p] * b[p]: the gradient of an operand that the whole batch shares.
template <typename T>
__global__ void matmul_summed(T* c, const T* a, const T* b, Strides in_a, Strides in_b, Index rows, Index columns,
                              Index depth, Index batch) {
  tiled_product<Wide<T>>(
      rows, columns, batch * depth,
      [&](Index i, Index k) { return widen(a[k / depth * in_a.batch + i * in_a.row + k % depth * in_a.column]); },
      [&](Index k, Index j) { return widen(b[k / depth * in_b.batch + k % depth * in_b.row + j * in_b.column]); },
      [&](Index i, Index j, Wide<T> sum) { c[i * columns + j] = T(sum); });
}
