// conv2d as an implicit matrix product, one per group.
// data is [batch, groups * in, H, W], weight is [groups * out, in, KH, KW], and bias may be null.

#include "tiles.cuh"
#include "window.cuh"

struct Channels {
  int groups, in, out;  // `in` and `out` are per group

  __device__ Index data_plane(Index sample, int group, int channel) const { return (sample * groups + group) * in + channel; }
  __device__ Index out_plane(Index sample, int group, int channel) const { return (sample * groups + group) * out + channel; }
};

// An element of the patch matrix, whose rows are (sample, output position) and columns (channel, tap).
template <typename T>
__device__ Wide<T> patch(const T* data, const Window& w, const Channels& c, int group, Index row, int column) {
  int cell = w.source(row % w.outputs(), column % w.taps());
  return cell < 0 ? 0 : widen(data[c.data_plane(row / w.outputs(), group, column / w.taps()) * w.cells() + cell]);
}

// Positions are the product's columns, so that a warp reads and writes along an image's rows.
template <typename T>
__global__ void conv2d_forward(T* out, const T* data, const T* weight, const T* bias, Window w, Channels c, Index batch) {
  Index positions = batch * w.outputs(), depth = c.in * w.taps();
  int group = tiled_problem(c.out, positions);
  tiled_product<Wide<T>>(
      c.out, positions, depth, [&](int channel, int k) { return widen(weight[(group * c.out + channel) * depth + k]); },
      [&](int k, Index position) { return patch(data, w, c, group, position, k); },
      [&](int channel, Index position, Wide<T> sum) {
        out[c.out_plane(position / w.outputs(), group, channel) * w.outputs() + position % w.outputs()] =
            T(sum + optional(bias, group * c.out + channel, 0));
      });
}

template <typename T>
__global__ void conv2d_backward_data(T* d_data, const T* grad, const T* weight, Window w, Channels c, Index batch) {
  Index cells = batch * w.cells();
  int group = tiled_problem(c.in, cells);
  tiled_product<Wide<T>>(
      c.in, cells, c.out * w.taps(),
      [&](int channel, int k) {
        return widen(weight[(Index(group * c.out + k / w.taps()) * c.in + channel) * w.taps() + k % w.taps()]);
      },
      [&](int k, Index cell) -> Wide<T> {
        int output = w.reader(cell % w.cells(), k % w.taps());
        return output < 0 ? 0 : widen(grad[c.out_plane(cell / w.cells(), group, k / w.taps()) * w.outputs() + output]);
      },
      [&](int channel, Index cell, Wide<T> sum) {
        d_data[c.data_plane(cell / w.cells(), group, channel) * w.cells() + cell % w.cells()] = T(sum);
      });
}

template <typename T>
__global__ void conv2d_backward_weight(T* d_weight, const T* grad, const T* data, Window w, Channels c, Index batch) {
  Index columns = c.in * w.taps();
  int group = tiled_problem(c.out, columns);
  tiled_product<Wide<T>, true>(
      c.out, columns, batch * w.outputs(),
      [&](int channel, Index k) {
        return widen(grad[c.out_plane(k / w.outputs(), group, channel) * w.outputs() + k % w.outputs()]);
      },
      [&](Index k, int column) { return patch(data, w, c, group, k, column); },
      [&](int channel, int column, Wide<T> sum) { d_weight[(group * c.out + channel) * columns + column] = T(sum); });
}
