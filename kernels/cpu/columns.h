// Traversals along a leading dimension. Each lane takes one column. A task is a tile of columns, wide enough
// for the prefetcher, over one split of the length.
#pragma once

#include "cpu/memory.h"
#include "cpu/tasks.h"

namespace vc {

constexpr int kColumnBatch = 4;
constexpr int kTileVectors = 32, kTile = kTileVectors * kLanes;
constexpr int64_t kColumnSplit = kColumnBatch * kMaxSteps;

inline int64_t column_splits(const vc_layout& layout) {
  return most(1, ceil_div(layout.length, kColumnSplit));
}

// One task, in N tensors.
template <int N>
struct ColumnWalk {
  const vc_layout& layout;
  int64_t line, split, column, start[N];
  int vectors;

  ColumnWalk(const vc_layout& layout, int64_t task) : layout(layout) {
    const int64_t tiles = ceil_div(layout.columns, kTile);
    column = task % tiles * kTile;
    split = task / tiles % column_splits(layout);
    line = task / tiles / column_splits(layout);
    vectors = ceil_div(least(kTile, layout.columns - column), kLanes);
    locate(layout, line, start);
  }

  template <class Run>
  static void each(const vc_layout& layout, const vc_call& call, Run run) {
    const int64_t tasks = layout.lines * column_splits(layout) * ceil_div(layout.columns, kTile);
    const int64_t elements = layout.lines * layout.length * layout.columns;
    in_parallel(call, tasks, elements, [&](int64_t task) { run(ColumnWalk(layout, task)); });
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
    for (int vector = 0; vector < vectors; ++vector) {
      Batch<N, U> batch{{}, {}, {}, lanes(vector)};
      VC_EACH(t, N) {
        batch.step[t] = layout.strides[t].column, batch.stride[t] = layout.strides[t].step;
        batch.offset[t] = start[t] + at * batch.stride[t] + (column + vector * kLanes) * batch.step[t];
      }
      visit(vector, batch);
    }
  }
};

template <class Pass>
void reduce_columns(const Pass& pass, const vc_layout& layout, const vc_call& call, const Sink& sink) {
  ColumnWalk<Pass::Inputs::kCount>::each(layout, call, [&](const auto& walk) {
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
  ColumnWalk<Pass::Inputs::kCount + Pass::Outputs::kCount>::each(layout, call, [&](const auto& walk) {
    typename Pass::Row row[kTileVectors];
    for (int v = 0; v < walk.vectors; ++v) row[v] = pass.row(walk.rows(v));
    walk.each_batch([&](int v, const auto& batch) VC_LAMBDA { apply_batch(pass, row[v], call, batch); });
  });
}

}  // namespace vc
