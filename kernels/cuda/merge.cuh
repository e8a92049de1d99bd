// Merges stored states, and finishes their rows: the parts of a long row, or the shards of several ranks.
//
// Tuning: kMergeLoads, the states that a thread loads at once.
#pragma once

#include "cuda/results.cuh"
#include "cuda/row_sums.cuh"

namespace vc {

// One block takes a group of adjacent rows, and a team takes one row at a time.
struct MergePlan {
  int64_t parts, rows_per_group;
  int log2_merge_team;
  SumTree tree;
};

// Every thread of a block calls it. `states` is [parts, rows, fields].
template <class Tuning, class Job>
VC_INLINE void merge_group(const Job& job, const MergePlan& plan, const float* states, unsigned group) {
  using State = typename decltype(job.pass)::State;
  constexpr int kLoads = Tuning::kMergeLoads;
  const auto& pass = job.pass;
  const int64_t parts = plan.parts, rows = job.layout.rows;
  const int64_t begin = group * plan.rows_per_group, end = least(begin + plan.rows_per_group, rows);
  const Team team(plan.log2_merge_team, 0);
  RowSums<Job> sums(job);
#pragma unroll 1
  for (int64_t first = begin; first < end; first += blockDim.x >> team.log2_size) {
    const int64_t row = first + team.task;
    State total[1] = {pass.identity()};
    for (int64_t part = row < end ? team.member : parts; part < parts;) {
      State run = pass.identity();
      for (int step = 0; step < kMaxSteps && part < parts; ++step) {
        State loaded[kLoads];
        VC_EACH(i, kLoads) {
          const int64_t next = part + i * team.size;
          loaded[i] = next < parts ? fetch_fields<State>(states, next * rows + row) : pass.identity();
        }
        VC_EACH(i, kLoads - 1) {
          if (part + (i + 1) * team.size < parts) loaded[0] = pass.merge(loaded[0], loaded[i + 1]);
        }
        run = pass.merge(run, loaded[0]);
        part += kLoads * team.size;
      }
      total[0] = pass.merge(total[0], run);
    }
    if (first > begin) __syncthreads();
    team.merge(pass, total[0]);
    if (row < end && team.member == 0) store_results(job, row, total), sums.add(total[0]);
  }
  sums.finish(plan.tree, group, (end - begin - 1) << team.log2_size >= 32);
}

// A kernel of its own, whose first tensor holds the states.
template <class Tuning, class Pass>
VC_INLINE void merge_states(const Job<Pass, MergePlan>& job) {
  merge_group<Tuning>(job, job.plan, static_cast<const float*>(job.tensors.address[0].data), blockIdx.x);
}

}  // namespace vc
