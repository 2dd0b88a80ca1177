// A kernel built on CUB, for 256 threads.
#include <cub/cub.cuh>

__global__ void primitives(int* sums, int* scanned, int* sorted, int* warp_scans, const int* x, int valid) {
  using Load = cub::BlockLoad<int, 256, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Store = cub::BlockStore<int, 256, 4, cub::BLOCK_STORE_TRANSPOSE>;
  using Reduce = cub::BlockReduce<int, 256>;
  using Raking = cub::BlockReduce<int, 256, cub::BLOCK_REDUCE_RAKING>;
  using Scan = cub::BlockScan<int, 256>;
  using Sort = cub::BlockRadixSort<int, 256, 4>;
  using Merge = cub::BlockMergeSort<int, 256, 4>;
  using WarpScan = cub::WarpScan<int, 12>;
  using WarpReduce = cub::WarpReduce<int, 16>;
  __shared__ union {
    Load::TempStorage load;
    Store::TempStorage store;
    Reduce::TempStorage reduce;
    Raking::TempStorage raking;
    Scan::TempStorage scan;
    Sort::TempStorage sort;
    Merge::TempStorage merge;
  } scratch;
  __shared__ WarpScan::TempStorage warp_scan[8];
  __shared__ WarpReduce::TempStorage warp_reduce[16];
  int t = threadIdx.x, items[4], prefix[4], copy[4];
  Load(scratch.load).Load(x, items);
  __syncthreads();
  int total = Reduce(scratch.reduce).Sum(x[t], valid);
  __syncthreads();
  int raked = Raking(scratch.raking).Sum(x[t], valid);
  if (t == 0) sums[0] = total, sums[1] = raked;
  int sixteen = WarpReduce(warp_reduce[t / 16]).Sum(x[t]);
  if (t % 16 == 0) sums[2 + t / 16] = sixteen;
  if (t % 32 < 12) WarpScan(warp_scan[t / 32]).InclusiveSum(x[t], warp_scans[t / 32 * 12 + t % 32]);
  __syncthreads();
  Scan(scratch.scan).ExclusiveSum(items, prefix);
  __syncthreads();
  Store(scratch.store).Store(scanned, prefix);
  __syncthreads();
  for (int i = 0; i < 4; ++i) copy[i] = items[i];
  Sort(scratch.sort).Sort(items);
  __syncthreads();
  Merge(scratch.merge).Sort(copy, [](int a, int b) { return a < b; });
  for (int i = 0; i < 4; ++i) sorted[4 * t + i] = items[i], sorted[1024 + 4 * t + i] = copy[i];
}
