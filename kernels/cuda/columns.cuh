// Traversals along a leading dimension. A thread takes P adjacent columns and walks down them, so that a warp
// reads adjacent memory and no thread needs another's state.
//
// Tuning: kPack and kAccess (pack.cuh), kBatch packs in a batch, and kThreads in a block. For a reduction
// also kMostRuns (steps.cuh).
#pragma once

#include "cuda/results.cuh"
#include "cuda/steps.cuh"

namespace vc {

struct ColumnPlan {
  int64_t splits;
};

// One thread's share of a line, in N tensors. Of `splits` threads on the same columns, thread s takes the
// positions s, s + splits, ...: interleaved, so that a warp stays together when there are few columns.
// If P does not divide the columns, the last pack overlaps the one before, and both give the same results.
template <int N, class Tuning>
struct ColumnWalk {
  static constexpr int P = Tuning::kPack, U = Tuning::kBatch;
  static constexpr Access A = Tuning::kAccess;
  const Layout& layout;
  int64_t splits, line = 0, split = 0, column;

  VC_INLINE ColumnWalk(const Layout& layout, int64_t splits) : layout(layout), splits(splits) {
    const int64_t thread = int64_t{blockIdx.x} * Tuning::kThreads + threadIdx.x,
                  packs = uint64_t(layout.columns + P - 1) / P;
    column = thread * P;
    if (thread >= packs) {
      const int64_t task = thread / packs;
      line = splits == 1 ? task : task / splits, split = task - line * splits, column -= task * packs * P;
    }
    if (A == kUnaligned) column = least(column, layout.columns - P);
  }

  VC_INLINE bool exists() const { return line < layout.lines; }
  VC_INLINE int64_t flat() const { return line * layout.columns + column; }

  // Calls visit(batch) for each batch, and end_run(whether it is the last) after each run of kMaxSteps.
  // The packed batches of a single tensor are always full: the last is of a smaller type, since padding costs
  // as much as data.
  template <int MostRuns, class Visit, class EndRun>
  VC_INLINE void each_batch(Visit visit, EndRun end_run) const {
    Batch<N, P, U, A> batch{{}, {}, U};
    locate(layout, line, batch.offset);
    VC_EACH(t, N) {
      batch.offset[t] += column * layout.strides[t].column + split * layout.strides[t].step;
      batch.stride[t] = splits * layout.strides[t].step;
    }
    int left = splits == 1 ? layout.length : ceil_div(layout.length - split, splits);
    constexpr bool kFull = P > 1 && N == 1, kInRuns = MostRuns > 1;
#pragma unroll 1
    do {
      const int after_run = kInRuns ? left - U * kMaxSteps : 0;
#pragma unroll 1
      for (; left > max(after_run, kFull ? U - 1 : 0); left -= U) {
        if (!kFull) batch.packs = left;
        visit(batch);
        VC_EACH(t, N) batch.offset[t] += U * batch.stride[t];
      }
      if (kFull && after_run <= 0) visit_last<kFull ? U - 1 : 0>(batch, left, visit), left = 0;
      if constexpr (kInRuns) end_run(left <= 0);
    } while (kInRuns && left > 0);
  }

 private:
  template <int Packs, class Visit>
  static VC_INLINE void visit_last(const Batch<N, P, U, A>& at, int packs, Visit& visit) {
    if constexpr (Packs > 0) {
      if (packs != Packs) return visit_last<Packs - 1>(at, packs, visit);
      Batch<N, P, Packs, A> batch{{}, {}, Packs};
      VC_EACH(t, N) batch.offset[t] = at.offset[t], batch.stride[t] = at.stride[t];
      visit(batch);
    }
  }
};

template <class Tuning, class Pass>
VC_INLINE void reduce_columns(const Job<Pass, ColumnPlan>& job) {
  constexpr int P = Tuning::kPack;
  const Pass& pass = job.pass;
  const Layout& layout = job.layout;
  using Inputs = typename Pass::Inputs;
  using State = typename Pass::State;
  constexpr int N = Inputs::kCount;
  const ColumnWalk<N, Tuning> walk(layout, job.plan.splits);
  if (!walk.exists()) return;
  const int64_t part = walk.split * layout.lines * layout.columns + walk.flat();
  State state[P];
  VC_EACH(i, P) state[i] = pass.identity();
  const RowIndex first = row_of(layout, walk.flat());
  const auto absorb = [&](auto batch) {
    constexpr int kPacks = decltype(batch)::kPacks;
    auto loaded = batch.template load<Inputs>(job.tensors, [&](int input) { return pass.padding(input); });
    VC_EACH(i, P) {
      float x[N][kPacks];
      loaded.decode(i, P, x);
      pass.absorb(state[i], pass.row(first + i), x, Place{min(batch.packs, kPacks)});
    }
  };
  const Runs<Pass, P, Tuning::kThreads> runs(
      pass, Tuning::kMostRuns > 1 && layout.length > job.plan.splits * Tuning::kBatch * kMaxSteps);
  walk.template each_batch<Tuning::kMostRuns>(absorb, [&](bool is_last) { runs.end(state, is_last); });
  store_results<Tuning::kAccess>(job, part, state);
}

template <class Tuning, class Pass>
VC_INLINE void map_columns(const Job<Pass, ColumnPlan>& job) {
  constexpr int P = Tuning::kPack;
  const Pass& pass = job.pass;
  const Layout& layout = job.layout;
  using Inputs = typename Pass::Inputs;
  using Outputs = typename Pass::Outputs;
  constexpr int N = Inputs::kCount, M = Outputs::kCount;
  const ColumnWalk<N + M, Tuning> walk(layout, job.plan.splits);
  if (!walk.exists()) return;
  typename Pass::Row row[P];
  const RowIndex first = row_of(layout, walk.flat());
  VC_EACH(i, P) row[i] = pass.row(first + i);
  const auto apply = [&](auto batch) {
    constexpr int U = decltype(batch)::kPacks;
    auto loaded = batch.template load<Inputs>(job.tensors, no_padding);
    float y[M][U * P];
    VC_EACH(i, P) {
      float x[N][U], down[M][U];
      loaded.decode(i, P, x);
      pass.apply(row[i], x, down);
      VC_EACH(t, M)
        VC_EACH(u, U) y[t][u * P + i] = down[t][u];
    }
    batch.template store<Outputs>(job.tensors, 0, y);
  };
  walk.template each_batch<1>(apply, [](bool) {});
}

}  // namespace vc
