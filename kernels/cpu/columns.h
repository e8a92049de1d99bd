// Traversals along a leading dimension. Each lane takes one column. A task is a tile of columns, wide enough
// for the prefetcher, over one split of the length.
#pragma once

#include "cpu/batch.h"
#include "cpu/tasks.h"

namespace vc {

constexpr int kColumnBatch = 4;
constexpr int kTileVectors = 32, kTile = kTileVectors * kLanes;
constexpr int64_t kColumnSplit = kColumnBatch * kMaxSteps;

inline int64_t column_splits(const vc_layout& layout) {
  return most(1, ceil_div(layout.length, kColumnSplit));
}

// A dense batch that takes its uniform inputs from `first`, the elements of a batch in the same rows.
template <int InputCount, int N, int U>
struct SharingBatch : Batch<N, U, true> {
  const Real (&first)[InputCount][U];

  template <class Inputs, class Padding>
  VC_INLINE void load(const vc_call& call, Padding padding, Real (&x)[InputCount][U]) const {
    Batch<N, U, true>::template load<Inputs>(call, padding, x);
    VC_EACH(t, InputCount)
      VC_EACH(u, U) x[t][u] = Inputs::is_uniform(t) ? first[t][u] : x[t][u];
  }
};

// One task, in N tensors.
template <class Inputs, int N>
struct ColumnWalk {
  const vc_layout& layout;
  const vc_call& call;
  int64_t line, split, column, start[N];
  int64_t ahead[N];  // how far to prefetch: to the next task, or in a long, lone tile to the next batch
  int vectors, dense_vectors;

  ColumnWalk(const vc_layout& layout, const vc_call& call, int64_t task) : layout(layout), call(call) {
    const int64_t tiles = ceil_div(layout.columns, kTile);
    column = task % tiles * kTile;
    split = task / tiles % column_splits(layout);
    line = task / tiles / column_splits(layout);
    const int columns = least(kTile, layout.columns - column);
    vectors = ceil_div(columns, kLanes), dense_vectors = columns / kLanes;
    VC_EACH(t, N) dense_vectors *= layout.strides[t].column == !Inputs::is_uniform(t);
    locate(layout, line, start);
    VC_EACH(t, N) {
      const auto& strides = layout.strides[t];
      const int64_t below = layout.length > kColumnSplit ? kColumnBatch * strides.step : strides.line[0];
      ahead[t] = tiles > 1 ? kTile : below;
    }
  }

  template <class Run>
  static void each(const vc_layout& layout, const vc_call& call, Run run) {
    const int64_t tasks = layout.lines * column_splits(layout) * ceil_div(layout.columns, kTile);
    const int64_t elements = layout.lines * layout.length * layout.columns;
    in_parallel(call, tasks, elements, [&](int64_t task) { run(ColumnWalk(layout, call, task)); });
  }

  int lanes(int vector) const { return least(kLanes, layout.columns - column - vector * kLanes); }
  int64_t flat(int vector) const { return line * layout.columns + column + vector * kLanes; }
  RowIndex rows(int vector) const { return {row_of(layout, flat(vector)), lanes(vector)}; }

  // Calls visit(vector, batch) over the whole tile.
  template <class Visit>
  VC_INLINE void each_batch(Visit visit) const {
    int64_t at = split * kColumnSplit;
    const int64_t end = least(at + kColumnSplit, layout.length);
    for (; at + kColumnBatch <= end; at += kColumnBatch) across<kColumnBatch>(at, visit);
    for (; at < end; ++at) across<1>(at, visit);
  }

 private:
  template <int U, class Visit>
  VC_INLINE void across(int64_t at, Visit& visit) const {
    if (dense_vectors > 0) {
      // With the uniform inputs loaded out here, the compiler also moves the work on them out of the loop.
      Real first[Inputs::kCount][U];
      batch<U, true>(at, 0).template load<Inputs>(call, [](int) { return 0.0f; }, first);
      for (int vector = 0; vector < dense_vectors; ++vector) {
        const SharingBatch<Inputs::kCount, N, U> whole{batch<U, true>(at, vector), first};
        whole.template prefetch<Inputs>(call, [&](int t) { return ahead[t]; });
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
void reduce_columns(const Pass& pass, const vc_layout& layout, const vc_call& call, const Sink& sink) {
  ColumnWalk<typename Pass::Inputs, Pass::Inputs::kCount>::each(layout, call, [&](const auto& walk) {
    typename Pass::Row row[kTileVectors];
    typename Pass::State state[kTileVectors];
    for (int v = 0; v < walk.vectors; ++v) row[v] = pass.row(walk.rows(v)), state[v] = pass.identity();
    walk.each_batch([&](int v, const auto& batch)
                        VC_LAMBDA { absorb_batch(pass, state[v], row[v], call, batch); });
    const int64_t base = walk.split * layout.lines * layout.columns;
    for (int v = 0; v < walk.vectors; ++v) emit(pass, sink, {base + walk.flat(v), walk.lanes(v)}, state[v]);
  });
}

template <class Pass>
void map_columns(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  using Walk = ColumnWalk<typename Pass::Inputs, Pass::Inputs::kCount + Pass::Outputs::kCount>;
  Walk::each(layout, call, [&](const auto& walk) {
    typename Pass::Row row[kTileVectors];
    for (int v = 0; v < walk.vectors; ++v) row[v] = pass.row(walk.rows(v));
    walk.each_batch([&](int v, const auto& batch) VC_LAMBDA { apply_batch(pass, row[v], call, batch); });
  });
}

}  // namespace vc
