// Traversals along a leading dimension. Each lane takes one column. A task is a tile of columns, wide enough
// for the prefetcher, over one split of the length.
#pragma once

#include "cpu/batch.h"
#include "cpu/results.h"
#include "cpu/tasks.h"

namespace vc {

constexpr int kColumnBatch = 4;
constexpr int kTileVectors = 32, kTile = kTileVectors * kLanes;

// A dense batch that takes its uniform inputs from `first`, the elements of a batch in the same rows.
template <int InputCount, int N, int U>
struct SharingBatch : Batch<N, U, true> {
  const Real (&first)[InputCount][U];

  template <class Inputs, class Padding>
  VC_INLINE void load(const Tensors& tensors, Padding padding, Real (&x)[InputCount][U]) const {
    Batch<N, U, true>::template load<Inputs>(tensors, padding, x);
    VC_EACH(t, InputCount)
      VC_EACH(u, U) x[t][u] = Inputs::is_uniform(t) ? first[t][u] : x[t][u];
  }
};

// One task, in N tensors.
template <class Inputs, int N>
struct ColumnWalk {
  const Layout& layout;
  const Tensors& tensors;
  int64_t split_length, line, split, column, start[N];
  int64_t ahead[N];  // how far to prefetch: to the next task, or in a long, lone tile to the next batch
  int vectors, dense_vectors;

  ColumnWalk(const Work& work, int64_t task)
      : layout(work.layout), tensors(work.tensors), split_length(work.plan.split_length) {
    const int64_t tiles = ceil_div(layout.columns, kTile);
    column = task % tiles * kTile;
    split = task / tiles % work.plan.splits;
    line = task / tiles / work.plan.splits;
    const int columns = least(kTile, layout.columns - column);
    vectors = ceil_div(columns, kLanes), dense_vectors = columns / kLanes;
    VC_EACH(t, N) dense_vectors *= layout.strides[t].column == !Inputs::is_uniform(t);
    locate(layout, line, start);
    VC_EACH(t, N) {
      const auto& strides = layout.strides[t];
      const int64_t below = layout.length > split_length ? kColumnBatch * strides.step : strides.line[0];
      ahead[t] = tiles > 1 ? kTile : below;
    }
  }

  template <class Run>
  static void each(const Work& work, Run run) {
    const Layout& layout = work.layout;
    const int64_t tasks = layout.lines * work.plan.splits * ceil_div(layout.columns, kTile);
    const int64_t elements = layout.lines * layout.length * layout.columns;
    in_parallel(work.threads, tasks, elements, [&](int64_t task) { run(ColumnWalk(work, task)); });
  }

  int lanes(int vector) const { return least(kLanes, layout.columns - column - vector * kLanes); }
  int64_t flat(int vector) const { return line * layout.columns + column + vector * kLanes; }
  RowIndex rows(int vector) const { return {row_of(layout, flat(vector)), lanes(vector)}; }

  // Calls visit(vector, batch) over the whole tile.
  template <class Visit>
  VC_INLINE void each_batch(Visit visit) const {
    int64_t at = split * split_length;
    const int64_t end = least(at + split_length, layout.length);
    for (; at + kColumnBatch <= end; at += kColumnBatch) across<kColumnBatch>(at, visit);
    for (; at < end; ++at) across<1>(at, visit);
  }

 private:
  template <int U, class Visit>
  VC_INLINE void across(int64_t at, Visit& visit) const {
    if (dense_vectors > 0) {
      // With the uniform inputs loaded out here, the compiler also moves the work on them out of the loop.
      Real first[Inputs::kCount][U];
      batch<U, true>(at, 0).template load<Inputs>(tensors, [](int) { return 0.0f; }, first);
      for (int vector = 0; vector < dense_vectors; ++vector) {
        const SharingBatch<Inputs::kCount, N, U> whole{batch<U, true>(at, vector), first};
        whole.template prefetch<Inputs>(tensors, [&](int t) { return ahead[t]; });
        visit(vector, whole);
      }
    }
    for (int vector = dense_vectors; vector < vectors; ++vector) visit(vector, batch<U, false>(at, vector));
  }

  template <int U, bool Dense>
  VC_INLINE Batch<N, U, Dense> batch(int64_t at, int vector) const {
    Batch<N, U, Dense> batch{{}, {}, {}, Dense ? kLanes : lanes(vector)};
    VC_EACH(t, N) {
      batch.step[t] = Dense ? !Inputs::is_uniform(t) : layout.strides[t].column;
      batch.stride[t] = layout.strides[t].step;
      batch.offset[t] = start[t] + at * batch.stride[t] + (column + vector * kLanes) * batch.step[t];
    }
    return batch;
  }
};

template <class Pass>
void reduce_columns(const Pass& pass, const Work& work, const Results& results) {
  const Layout& layout = work.layout;
  ColumnWalk<typename Pass::Inputs, Pass::Inputs::kCount>::each(work, [&](const auto& walk) {
    typename Pass::Row row[kTileVectors];
    typename Pass::State state[kTileVectors];
    for (int v = 0; v < walk.vectors; ++v) row[v] = pass.row(walk.rows(v)), state[v] = pass.identity();
    walk.each_batch([&](int v, const auto& batch)
                        VC_LAMBDA { absorb_batch(pass, state[v], row[v], work.tensors, batch); });
    const int64_t base = walk.split * layout.lines * layout.columns;
    for (int v = 0; v < walk.vectors; ++v)
      store_results(pass, results, layout.rows, {base + walk.flat(v), walk.lanes(v)}, state[v]);
  });
}

template <class Pass>
void map_columns(const Pass& pass, const Work& work) {
  using Walk = ColumnWalk<typename Pass::Inputs, Pass::Inputs::kCount + Pass::Outputs::kCount>;
  Walk::each(work, [&](const auto& walk) {
    typename Pass::Row row[kTileVectors];
    for (int v = 0; v < walk.vectors; ++v) row[v] = pass.row(walk.rows(v));
    walk.each_batch([&](int v, const auto& batch)
                        VC_LAMBDA { apply_batch(pass, row[v], work.tensors, batch); });
  });
}

}  // namespace vc
