// Adds up a loss over all rows, in the kernel that finishes them. Every traversal does it in this way.
//
// Each block that finishes rows is a leaf of a tree. Of each `fan_in` nodes, the last to finish adds up their
// sums and goes on as their parent. The one that reaches the root writes the loss.
#pragma once

#include "cuda/last_block.cuh"
#include "cuda/team.cuh"
#include "totals.h"

namespace vc {

struct SumTree {
  unsigned leaves, fan_in;
  unsigned first_counter;  // of those in the workspace
};

// The sums over the rows that one thread has finished. It does nothing unless the call wants totals.
template <class Job>
class RowSums {
  using Pass = decltype(Job::pass);

 public:
  VC_INLINE explicit RowSums(const Job& job) : job(job) {}

  VC_INLINE void add(const typename Pass::State& state) {
    if constexpr (kHasTotals<Pass>) {
      if (!wants_totals(job.results)) return;
      float value[1];
      finish_row(job.pass, state, value);
      loss += value[0], status += job.pass.row_status(state);
    }
  }

  // Every thread of the block calls it, last. Only the first warp has rows, unless `every_warp` does.
  VC_INLINE void finish(const SumTree& tree, unsigned leaf, bool every_warp) const {
    if constexpr (kHasTotals<Pass>) {
      if (!wants_totals(job.results) || (!every_warp && threadIdx.x >= 32)) return;
      float2 sums = {warp_sum(loss), warp_sum(status)};
      if (every_warp) {
        __shared__ float2 of_warp[kMostWarps];
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sums;
        __syncthreads();
        if (threadIdx.x >= 32) return;
#pragma unroll 1
        for (int warp = 1; warp < blockDim.x / 32; ++warp)
          sums.x += of_warp[warp].x, sums.y += of_warp[warp].y;
      }
      climb(tree, leaf, {sums.x, sums.y});
    }
  }

 private:
  // One warp takes a node's sums as far up the tree as it is the last to arrive. A count of rows stays exact
  // in a double.
  VC_INLINE void climb(const SumTree& tree, unsigned node, double2 sums) const {
    double2* level = static_cast<double2*>(job.workspace.partial_totals);
    unsigned* counters = job.workspace.counters + tree.first_counter;
#pragma unroll 1
    for (unsigned nodes = tree.leaves; nodes > 1;) {
      const unsigned parent = node / tree.fan_in, first = parent * tree.fan_in;
      const unsigned siblings = min(tree.fan_in, nodes - first);
      bool last = false;
      if (threadIdx.x == 0) level[node] = sums, last = is_last_to_arrive(counters + parent, siblings);
      __syncwarp();
      if (!__any_sync(~0u, last)) return;
      sums = {0, 0};
#pragma unroll 4
      for (unsigned i = threadIdx.x; i < siblings; i += 32) {
        const double2 sibling = level[first + i];
        sums.x += sibling.x, sums.y += sibling.y;
      }
      sums = {warp_sum(sums.x), warp_sum(sums.y)};
      level += nodes, node = parent, nodes = (nodes + tree.fan_in - 1) / tree.fan_in, counters += nodes;
    }
    if (threadIdx.x == 0) store_totals(job.pass.averaging, job.results, sums.x, sums.y);
  }

  const Job& job;
  float loss = 0, status = 0;
};

}  // namespace vc
