// Traversals along rows. A team takes a whole short row, or one split of a long one.
#pragma once

#include "cuda/merge.cuh"

namespace vc {

// One team's share of a line, in N tensors that are read in packs of P.
template <class Inputs, int N, int P>
struct RowWalk {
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
    float x[Inputs::kCount][1];
    batch.template load<Inputs>(tensors, no_padding).decode(0, 1, x);
    return x[0][0];
  }

  // Calls visit(batch) for each of this thread's batches. Packs start at the line's first 16-byte boundary.
  // The few elements before it and after the last pack go to the first split, one at a time. They come
  // first, which frees their registers for the main loop.
  template <class Visit>
  VC_DEVICE void each_batch(const Tensors& tensors, Visit visit) const {
    constexpr int U = kRowBatch<Inputs, P>, kLead = Inputs::narrowest(), kBytes = Inputs::bytes(kLead);
    int64_t start[N];
    locate(layout, line, start);
    const int64_t lead = reinterpret_cast<uintptr_t>(tensors.data[kLead]) / kBytes + start[kLead];
    const int head = least(-lead & (P - 1), layout.length);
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

    Batch<N, P, U> batch;
    batch.column = head + (first + team.member) * P, batch.column_stride = team.size * P;
    VC_EACH(t, N)
      batch.offset[t] = start[t] + batch.column * step(t), batch.stride[t] = team.size * P * step(t);
#pragma unroll 1
    for (int left = packs - team.member; left > 0; left -= U * team.size) {
      batch.packs = (left + team.size - 1) >> team.log2_size;
      visit(batch);
      batch.column += U * batch.column_stride;
      VC_EACH(t, N) batch.offset[t] += U * batch.stride[t];
    }
  }
};

// With `Merges`, it does `merge` too.
template <class Pass, int P, bool Merges>
__global__ void __launch_bounds__(kBlock, kReduceBlocks<typename Pass::Inputs>)
    reduce_rows(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
                const RowPlan plan, const Sink sink, const Merge merge, const int counter) {
  using Inputs = typename Pass::Inputs;
  const Team team(plan.log2_team, blockIdx.x);
  const RowWalk<Inputs, Inputs::kCount, P> walk(layout, plan, team);
  typename Pass::State state[1] = {pass.identity()};
  const auto row = pass.row(walk.exists() ? row_of(layout, walk.line) : 0);
  if (walk.exists() && !is_skipped(row)) {
    walk.each_batch(tensors, [&](auto batch) {
      constexpr int kPack = decltype(batch)::kPack, kPacks = decltype(batch)::kPacks;
      constexpr int kSlice = least(kPacks, kReduceSlice<Inputs> / kPack);
      auto loaded = batch.template load<Inputs>(tensors, [&](int input) { return pass.padding(input); });
      VC_EACH(slice, kPacks / kSlice) {
        if (!batch.has(slice * kSlice)) break;
        float x[Inputs::kCount][kSlice * kPack];
        loaded.decode(slice * kSlice * kPack, 1, x);
        pass.absorb(state[0], row, x, min(batch.packs - slice * kSlice, kSlice) * kPack);
      }
    });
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

template <class Pass, int P>
__global__ void __launch_bounds__(kBlock, kMapBlocks<typename Pass::Inputs>)
    map_rows(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
             const RowPlan plan) {
  using Inputs = typename Pass::Inputs;
  using Outputs = typename Pass::Outputs;
  const Team team(plan.log2_team, blockIdx.x);
  const RowWalk<Inputs, Inputs::kCount + Outputs::kCount, P> walk(layout, plan, team);
  if (!walk.exists()) return;
  const auto row = pass.row(row_of(layout, walk.line));
  walk.each_batch(tensors, [&](auto batch) {
    constexpr int kPack = decltype(batch)::kPack, kPacks = decltype(batch)::kPacks;
    constexpr int kSlice = least(kPacks, kMapSlice / kPack);
    if (is_skipped(row)) {
      const float zeros[Outputs::kCount][kPacks * kPack] = {};
      return batch.template store<Outputs>(tensors, 0, zeros);
    }
    // This gains a map 2% of the bandwidth. It costs a reduction 10%.
    if (kPack > 1 && batch.packs >= 2 * kPacks) batch.template prefetch_next<Inputs>(tensors);
    auto loaded = batch.template load<Inputs>(tensors, no_padding);
    VC_EACH(slice, kPacks / kSlice) {
      if (!batch.has(slice * kSlice)) break;
      float x[Inputs::kCount][kSlice * kPack], y[Outputs::kCount][kSlice * kPack];
      loaded.decode(slice * kSlice * kPack, 1, x);
      pass.apply(row, x, y);
      if constexpr (kIsClassRow<typename Pass::Row>) {
        batch.add_in_column(row.column, row.bonus, slice * kSlice, y[0]);
      }
      batch.template store<Outputs>(tensors, slice * kSlice, y);
    }
  });
}

}  // namespace vc
