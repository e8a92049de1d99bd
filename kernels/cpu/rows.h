// Traversals along rows. A task is a short row or one split of a long one, dealt out to the lanes in turn.
#pragma once

#include "cpu/memory.h"
#include "cpu/tasks.h"

namespace vc {

constexpr int kRowBatch = 4;
constexpr int64_t kRowSplit = 32768;

inline int64_t row_splits(const vc_layout& layout) { return most(1, ceil_div(layout.length, kRowSplit)); }

// One task, in N tensors.
template <class Inputs, int N>
struct RowWalk {
  const vc_layout& layout;
  int64_t line, split, begin, end, start[N];
  bool dense = true;

  RowWalk(const vc_layout& layout, int64_t task)
      : layout(layout),
        line(task / row_splits(layout)),
        split(task % row_splits(layout)),
        begin(split * kRowSplit),
        end(least(begin + kRowSplit, layout.length)) {
    locate(layout, line, start);
    VC_EACH(t, N) dense &= layout.strides[t].step == !Inputs::is_uniform(t);
  }

  // How many elements make the most steps that one accumulator may take.
  int64_t span() const { return kMaxSteps * kLanes * (dense ? kRowBatch : 1); }

  // The first input's element in `column`, in lane 0.
  Real element(const vc_call& call, int64_t column) const {
    Real x[Inputs::kCount][1];
    Batch<N, 1> batch{{}, {}, {}, 1};
    VC_EACH(t, N) batch.offset[t] = start[t] + column * layout.strides[t].step;
    batch.template load<Inputs>(call, [](int) { return 0.0f; }, x);
    return x[0][0];
  }

  // Calls visit(batch) over the positions [from, to): whole batches while they are dense, then single
  // vectors.
  template <class Visit>
  VC_INLINE void each_batch(int64_t from, int64_t to, Visit visit) const {
    for (; dense && from + kRowBatch * kLanes <= to; from += kRowBatch * kLanes) {
      Batch<N, kRowBatch> batch{{}, {}, {}, kLanes, from};
      VC_EACH(t, N) {
        batch.step[t] = !Inputs::is_uniform(t), batch.stride[t] = kLanes * batch.step[t];
        batch.offset[t] = start[t] + from * batch.step[t];
      }
      visit(batch);
    }
    for (; from < to; from += kLanes) {
      Batch<N, 1> batch{{}, {}, {}, int(least(kLanes, to - from)), from};
      VC_EACH(t, N) batch.step[t] = layout.strides[t].step, batch.offset[t] = start[t] + from * batch.step[t];
      visit(batch);
    }
  }
};

// Merges the first `lanes` lanes into lane 0.
template <class Pass, class State>
State merge_lanes(const Pass& pass, State state, int64_t lanes) {
  VC_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
    if (distance >= lanes) break;
    State other;
    VC_EACH(f, kFields<State>) {
      Real swapped = {};
      VC_EACH(lane, kLanes) swapped[lane] = field(state, f)[lane ^ distance];
      field(other, f) = swapped;
    }
    state = pass.merge(state, other);
  }
  return state;
}

template <class Pass>
void reduce_rows(const Pass& pass, const vc_layout& layout, const vc_call& call, const Sink& sink) {
  in_parallel(call, layout.lines * row_splits(layout), layout.lines * layout.length, [&](int64_t task) {
    const RowWalk<typename Pass::Inputs, Pass::Inputs::kCount> walk(layout, task);
    const auto row = pass.row({row_of(layout, walk.line)});
    const int64_t end = is_skipped(row) ? walk.begin : walk.end;
    const auto lanes = fold(pass, walk.begin, end, walk.span(), [&](int64_t from, int64_t to) {
      auto state = pass.identity();
      walk.each_batch(from, to,
                      [&](const auto& batch) VC_LAMBDA { absorb_batch(pass, state, row, call, batch); });
      return state;
    });
    auto state = merge_lanes(pass, lanes, layout.length);
    if constexpr (kIsClassRow<typename Pass::Row>) {
      if (walk.split == 0) pass.close(state, row, row.column < 0 ? Real{} : walk.element(call, row.column));
    }
    emit(pass, sink, {walk.split * layout.lines + walk.line}, state);
  });
}

template <class Pass>
void map_rows(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  in_parallel(call, layout.lines * row_splits(layout), layout.lines * layout.length, [&](int64_t task) {
    const RowWalk<typename Pass::Inputs, Pass::Inputs::kCount + Pass::Outputs::kCount> walk(layout, task);
    const auto row = pass.row({row_of(layout, walk.line)});
    walk.each_batch(walk.begin, walk.end,
                    [&](const auto& batch) VC_LAMBDA { apply_batch(pass, row, call, batch); });
  });
}

}  // namespace vc
