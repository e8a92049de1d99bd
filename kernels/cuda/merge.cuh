// Merges stored states: the splits of a long row, or the shards of several ranks.
#pragma once

#include "cuda/steps.cuh"
#include "cuda/team.cuh"

namespace vc {

struct Merge {
  const float* states;  // [parts, rows, fields]
  int64_t parts;
  int log2_team;
  Sink sink;

  int64_t threads() const { return sink.rows << log2_team; }
  unsigned blocks() const { return blocks_for(threads()); }
};

// A team takes one row.
template <class Pass>
VC_DEVICE void merge_block(const Pass& pass, const Merge& merge, unsigned block) {
  const auto& [states, parts, log2_team, sink] = merge;
  using State = typename Pass::State;
  constexpr int kGroup = 8;  // loads in flight
  const Team team(log2_team, block);
  const bool exists = team.task < sink.rows;
  State total[1] = {pass.identity()};
  for (int64_t part = exists ? team.member : parts; part < parts;) {
    State run = pass.identity();
    for (int step = 0; step < kMaxSteps && part < parts; ++step) {
      State loaded[kGroup];
      VC_EACH(i, kGroup) {
        const int64_t next = part + i * team.size;
        loaded[i] = next < parts ? fetch_state<State>(states, next * sink.rows + team.task) : pass.identity();
      }
      VC_EACH(i, kGroup - 1) {
        if (part + (i + 1) * team.size < parts) loaded[0] = pass.merge(loaded[0], loaded[i + 1]);
      }
      run = pass.merge(run, loaded[0]);
      part += kGroup * team.size;
    }
    total[0] = pass.merge(total[0], run);
  }
  team.merge(pass, total[0]);
  if (exists && team.member == 0) emit(pass, sink, team.task, total);
}

template <class Pass>
__global__ void __launch_bounds__(kBlock) merge_parts(const Pass pass, const Merge merge) {
  merge_block(pass, merge, blockIdx.x);
}

// A second launch is a quarter of a small call. So where a merge fits one block, the traversal's last block
// to finish does it, in the same order as merge_parts would. Blocks count themselves off in one of these.
// Each belongs to one stream, whose kernels never overlap, and the last block leaves it at 0.
constexpr int kCounters = 64;
__device__ unsigned finished_blocks[kCounters];

// Every thread of every block calls it, after writing its states.
template <class Pass>
VC_DEVICE void merge_if_last(const Pass& pass, const Merge& merge, int counter) {
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(finished_blocks + counter, gridDim.x - 1) == gridDim.x - 1;
  if (!__syncthreads_or(last)) return;
  __threadfence();
  merge_block(pass, merge, 0);
}

}  // namespace vc
