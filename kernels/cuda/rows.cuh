// Traversals along rows. A team takes a whole short row, or one split of a long one.
//
// Tuning: kPack and kAccess (pack.cuh), kBatch packs in a batch, and kSlice (steps.cuh). For a reduction also
// kThreads in a block, kMostRuns of kRunBatches each, and kMergeLoads (merge.cuh), which is 0 unless the
// kernel goes on to merge the parts of its rows.
#pragma once

#include "cuda/merge.cuh"
#include "cuda/steps.cuh"

namespace vc {

struct RowPlan {
  int log2_team, packs_per_split;
  int64_t splits;
  SumTree tree;
  // For a kernel that merges: how many blocks read one group of rows, and what the last of them does.
  unsigned blocks_per_group;
  MergePlan merge;
};

// One team's share of a line, in packs of P. `All` has the types of the inputs and then of any outputs.
template <class Inputs, class All, int P, Access A>
struct RowWalk {
  static constexpr int N = All::kCount;
  const Layout& layout;
  const RowPlan& plan;
  const Team& team;
  int64_t line, split;

  VC_INLINE RowWalk(const Layout& layout, const RowPlan& plan, const Team& team)
      : layout(layout), plan(plan), team(team) {
    line = plan.splits == 1 ? team.task : team.task / plan.splits;
    split = team.task - line * plan.splits;
  }

  VC_INLINE bool exists() const { return line < layout.lines; }

  // The first input's element in `column`.
  VC_INLINE float element(const Tensors& tensors, int64_t column) const {
    Batch<N, 1, 1> batch{{}, {}, 1};
    locate(layout, line, batch.offset);
    VC_EACH(t, N) batch.offset[t] += column * layout.strides[t].step;
    return batch.template first_element<Inputs>(tensors);
  }

  // The line's address, in elements, in the tensor that the packs are aligned to. That is the narrowest
  // input, or beside unaligned inputs an output: those all have the same alignment.
  VC_INLINE int64_t lead(const Tensors& tensors, const int64_t (&start)[N]) const {
    const auto address = [&](int t) { return All::in_elements(t, tensors.address[t].data) + start[t]; };
    if (A == kUnaligned && N > Inputs::kCount)
      return tensors.address[N - 1].given() ? address(N - 1) : address(N - 2);
    return address(Inputs::narrowest());
  }

  // Calls visit(batch) for each of this thread's batches. Packs start at the lead's first 16-byte boundary.
  // The few elements before it and after the last pack go to the first split, one at a time. They come
  // first, which frees their registers for the main loop.
  // Unless `RunBatches` is 0, end_run(whether it is the last) follows each run of that many.
  template <int U, int RunBatches, class Visit, class EndRun>
  VC_INLINE void each_batch(const Tensors& tensors, Visit visit, EndRun end_run) const {
    int64_t start[N];
    locate(layout, line, start);
    const int head = least(-lead(tensors, start) & (P - 1), layout.length);
    const int64_t all_packs = uint64_t(layout.length - head) / P, first = split * plan.packs_per_split;
    const int packs = least(all_packs - first, plan.packs_per_split);

    const auto step = [&](int t) { return P == 1 ? layout.strides[t].step : !Inputs::is_uniform(t); };
    if constexpr (P > 1) {
      const int edges = split == 0 ? layout.length - all_packs * P : 0;
#pragma unroll 1
      for (int i = team.member; i < edges; i += team.size) {
        Batch<N, 1, 1> edge{{}, {}, 1, i < head ? i : i + all_packs * P};
        VC_EACH(t, N) edge.offset[t] = start[t] + edge.column * step(t);
        visit(edge);
      }
    }

    Batch<N, P, U, A> batch;
    batch.column = head + (first + team.member) * P, batch.column_stride = team.size * P;
    VC_EACH(t, N)
      batch.offset[t] = start[t] + batch.column * step(t), batch.stride[t] = team.size * P * step(t);
    int left = packs - team.member;
#pragma unroll 1
    do {
#pragma unroll 1
      for (const int end = RunBatches ? max(0, left - RunBatches * U * team.size) : 0; left > end;
           left -= U * team.size) {
        batch.packs = (left + team.size - 1) >> team.log2_size;
        visit(batch);
        batch.column += U * batch.column_stride;
        VC_EACH(t, N) batch.offset[t] += U * batch.stride[t];
      }
      if constexpr (RunBatches > 0) end_run(left <= 0);
    } while (RunBatches && left > 0);
  }
};

template <class Tuning, class Pass>
VC_INLINE void reduce_rows(const Job<Pass, RowPlan>& job) {
  using Inputs = typename Pass::Inputs;
  const Pass& pass = job.pass;
  const RowPlan& plan = job.plan;
  const Team team(plan.log2_team, blockIdx.x);
  const RowWalk<Inputs, Inputs, Tuning::kPack, Tuning::kAccess> walk(job.layout, plan, team);
  typename Pass::State state[1] = {pass.identity()};
  const auto row = pass.row(walk.exists() ? row_of(job.layout, walk.line) : 0);
  if (walk.exists() && !is_skipped(row)) {
    constexpr int kRun = Tuning::kMostRuns > 1 ? Tuning::kRunBatches : 0;
    const Runs<Pass, 1, Tuning::kThreads> runs(
        pass, kRun && plan.packs_per_split > kRun * Tuning::kBatch << plan.log2_team);
    walk.template each_batch<Tuning::kBatch, kRun>(
        job.tensors,
        [&](auto batch) { absorb_batch<Tuning::kSlice>(pass, state[0], row, job.tensors, batch); },
        [&](bool is_last) { runs.end(state, is_last); });
  }
  team.merge(pass, state[0]);
  const bool has_state = walk.exists() && team.member == 0;
  if (has_state && walk.split == 0) {
    add_once(pass, state[0], row, [&](int64_t column) { return walk.element(job.tensors, column); });
  }
  const int64_t part = walk.split * job.layout.lines + walk.line;
  if constexpr (Tuning::kMergeLoads > 0) {
    if (has_state) store_fields(job.workspace.part_states, part, state);
    const unsigned group = blockIdx.x / plan.blocks_per_group;
    const unsigned blocks = min(plan.blocks_per_group, gridDim.x - group * plan.blocks_per_group);
    if (!is_last_block(job.workspace.counters + group, blocks)) return;
    merge_group<Tuning>(job, plan.merge, job.workspace.part_states, group);
  } else {
    RowSums<Job<Pass, RowPlan>> sums(job);
    if (has_state) store_results(job, part, state), sums.add(state[0]);
    sums.finish(plan.tree, blockIdx.x, team.size < Tuning::kThreads);
  }
}

template <class Tuning, class Pass>
VC_INLINE void map_rows(const Job<Pass, RowPlan>& job) {
  using Inputs = typename Pass::Inputs;
  using All = Joined<Inputs, typename Pass::Outputs>;
  const Team team(job.plan.log2_team, blockIdx.x);
  const RowWalk<Inputs, All, Tuning::kPack, Tuning::kAccess> walk(job.layout, job.plan, team);
  if (!walk.exists()) return;
  const auto row = job.pass.row(row_of(job.layout, walk.line));
  walk.template each_batch<Tuning::kBatch, 0>(
      job.tensors, [&](auto batch) { map_batch<Tuning::kSlice>(job.pass, row, job.tensors, batch); },
      [](bool) {});
}

}  // namespace vc
