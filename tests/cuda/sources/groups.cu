// A kernel built on cooperative groups, for 128 threads.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

namespace cg = cooperative_groups;

__global__ void groups(int (*out)[128], int* count, const int* x) {
  cg::thread_block block = cg::this_thread_block();
  auto warp = cg::tiled_partition<32>(block);
  auto eight = cg::tiled_partition<8>(warp);
  auto pair_of_warps = cg::tiled_partition<64>(block);
  __shared__ int staged[128];
  int t = block.thread_rank();
  out[0][t] = cg::reduce(warp, x[t], cg::plus<int>());
  out[1][t] = cg::reduce(eight, float(x[t]), cg::greater<float>());
  out[2][t] = cg::inclusive_scan(warp, x[t]);
  staged[t] = x[t];
  eight.sync();
  out[3][t] = staged[t ^ 7];
  block.sync();
  out[4][t] = staged[127 - t];
  out[5][t] = cg::reduce(cg::labeled_partition(warp, t % 3), x[t], cg::plus<int>());
  out[6][t] = cg::reduce(pair_of_warps, x[t], cg::plus<int>());
  if (x[t] % 2) {  // one atomic for each warp
    cg::coalesced_group active = cg::coalesced_threads();
    int first = active.thread_rank() == 0 ? atomicAdd(count, active.size()) : 0;
    out[7][active.shfl(first, 0) + active.thread_rank()] = x[t];
  }
}
