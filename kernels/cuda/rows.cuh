// Traversals along rows. A team takes a whole short row, or one split of a long one.
#pragma once

#include "cuda/merge.cuh"

namespace vc {

// One team's share of a line, in packs of P. `All` has the types of the inputs and then of any outputs.
template <class Inputs, class All, int P, Access A>
struct RowWalk {
  static constexpr int N = All::kCount;
  const vc_layout& layout;
  const RowPlan& plan;
  const Team& team;
  int64_t line, split;

  VC_DEVICE RowWalk(const vc_layout& layout, const RowPlan& plan, const Team& team)
      : layout(layout), plan(plan), team(team) {
    line = plan.splits == 1 ? team.task : team.task / plan.splits;
    split = team.task - line * plan.splits;
  }

  VC_DEVICE bool exists() const { return line < layout.lines; }

  // The first input's element in `column`.
  VC_DEVICE float element(const Tensors& tensors, int64_t column) const {
    Batch<N, 1, 1> batch{{}, {}, 1};
    locate(layout, line, batch.offset);
    VC_EACH(t, N) batch.offset[t] += column * layout.strides[t].step;
    return batch.template first_element<Inputs>(tensors);
  }

  // The line's address, in elements, in the tensor that the packs are aligned to. That is the narrowest
  // input, or beside loose inputs an output: those are all in step.
  VC_DEVICE int64_t lead(const Tensors& tensors, const int64_t (&start)[N]) const {
    const auto address = [&](int t) { return All::in_elements(t, tensors.data[t]) + start[t]; };
    if (A == kLoose && N > Inputs::kCount) return tensors.data[N - 1] ? address(N - 1) : address(N - 2);
    return address(Inputs::narrowest());
  }

  // Calls visit(batch) for each of this thread's batches. Packs start at the lead's first 16-byte boundary.
  // The few elements before it and after the last pack go to the first split, one at a time. They come
  // first, which frees their registers for the main loop.
  // Unless `RunBatches` is 0, end_run(whether it is the last) follows each run of that many.
  template <int U, int RunBatches, class Visit, class EndRun>
  VC_DEVICE void each_batch(const Tensors& tensors, Visit visit, EndRun end_run) const {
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

// With `Merges`, it does `merge` too.
template <class Pass, int P, Access A, bool Merges, class Shape = RowReduction<typename Pass::Inputs, P, A>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    reduce_rows(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
                const RowPlan plan, const Sink sink, const Merge merge, const int counter) {
  using Inputs = typename Pass::Inputs;
  const Team team(plan.log2_team, blockIdx.x);
  const RowWalk<Inputs, Inputs, P, A> walk(layout, plan, team);
  typename Pass::State state[1] = {pass.identity()};
  const auto row = pass.row(walk.exists() ? row_of(layout, walk.line) : 0);
  if (walk.exists() && !is_skipped(row)) {
    constexpr int kRun = Shape::kRuns == 1 ? 0 : Shape::kRunBatches;
    const Runs<Pass, 1, Shape::kThreads> runs(
        pass, kRun && plan.packs_per_split > kRun * Shape::kBatch << plan.log2_team);
    walk.template each_batch<Shape::kBatch, kRun>(
        tensors, [&](auto batch) { absorb_batch(pass, state[0], row, tensors, batch); },
        [&](bool is_last) { runs.end(state, is_last); });
  }
  team.merge(pass, state[0]);
  if (walk.exists() && team.member == 0) {
    if constexpr (kIsClassRow<typename Pass::Row>) {
      if (walk.split == 0)
        pass.close(state[0], row, row.column < 0 ? 0.0f : walk.element(tensors, row.column));
    }
    emit(pass, sink, walk.split * layout.lines + walk.line, state);
  }
  if constexpr (Merges) merge_if_last(pass, merge, counter);
}

template <class Pass, int P, Access A>
__global__ void __launch_bounds__(kBlock, (RowMap<typename Pass::Inputs, P>::kBlocks))
    map_rows(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
             const RowPlan plan) {
  using Inputs = typename Pass::Inputs;
  const Team team(plan.log2_team, blockIdx.x);
  const RowWalk<Inputs, Joined<Inputs, typename Pass::Outputs>, P, A> walk(layout, plan, team);
  if (!walk.exists()) return;
  const auto row = pass.row(row_of(layout, walk.line));
  walk.template each_batch<RowMap<Inputs, P>::kBatch, 0>(
      tensors, [&](auto batch) { map_batch(pass, row, tensors, batch); }, [](bool) {});
}

}  // namespace vc
