// A matrix product through shared-memory tiles. Its operands are functions, so that a
// convolution can use it without ever building its patch matrix.
#pragma once

#include "common.cuh"

constexpr int MAX_TILE = 16;

// A square block computes one tile. blockIdx.x counts through tiles and then through
// problems, since only a grid's x axis is long enough for any size.
__device__ inline Index tile_count(Index length) { return (length + blockDim.x - 1) / blockDim.x; }
__device__ inline Index tiled_problem(Index rows, Index columns) {
  return blockIdx.x / (tile_count(rows) * tile_count(columns));
}

// store(row, column, sum over k of left(row, k) * right(k, column)). The sum runs in order of k,
// whatever the tile's size. A warp reads `left` along k, and `right` along its columns, or with
// RIGHT_ALONG_K along k too: choose the way that each lies in memory.
template <typename V, bool RIGHT_ALONG_K = false, typename Left, typename Right, typename Store>
__device__ void tiled_product(Index rows, Index columns, Index depth, Left left, Right right, Store store) {
  __shared__ V left_tile[MAX_TILE][MAX_TILE + 1];
  __shared__ V right_tile[MAX_TILE][MAX_TILE + 1];
  int tile = blockDim.x, x = threadIdx.x, y = threadIdx.y;
  Index column = blockIdx.x % tile_count(columns) * tile + x;
  Index row = blockIdx.x / tile_count(columns) % tile_count(rows) * tile + y;
  bool inside = row < rows && column < columns;
  V sum = 0;
  for (Index start = 0; start < depth; start += tile) {
    int width = depth - start < tile ? depth - start : tile;
    if (row < rows && x < width) left_tile[y][x] = left(row, start + x);
    int k = RIGHT_ALONG_K ? x : y, j = RIGHT_ALONG_K ? y : x;
    if (column - x + j < columns && k < width) right_tile[k][j] = right(start + k, column - x + j);
    __syncthreads();
    if (inside)
      for (int i = 0; i < width; ++i) sum += left_tile[y][i] * right_tile[i][x];
    __syncthreads();
  }
  if (inside) store(row, column, sum);
}
