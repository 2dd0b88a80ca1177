// The Gram matrix of each sample's channels. x is [batch, channels, cells].

#include "tiles.cuh"

template <typename T> __global__ void gramian_forward(T* out, const T* x, Index channels, Index cells) {
  Index first = tiled_problem(channels, channels) * channels;
  tiled_product<Wide<T>, true>(
      channels, channels, cells, [&](Index i, Index k) { return widen(x[(first + i) * cells + k]); },
      [&](Index k, Index j) { return widen(x[(first + j) * cells + k]); },
      [&](Index i, Index j, Wide<T> sum) { out[(first + i) * channels + j] = T(sum / cells); });
}

template <typename T> __global__ void gramian_backward(T* d_x, const T* grad, const T* x, Index channels, Index cells) {
  Index first = tiled_problem(channels, cells) * channels;
  tiled_product<Wide<T>>(
      channels, cells, channels,
      [&](Index i, Index j) { return widen(grad[(first + i) * channels + j]) + widen(grad[(first + j) * channels + i]); },
      [&](Index j, Index k) { return widen(x[(first + j) * cells + k]); },
      [&](Index i, Index k, Wide<T> sum) { d_x[(first + i) * cells + k] = T(sum / cells); });
}
