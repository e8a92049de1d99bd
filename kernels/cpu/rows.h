// Traversals along rows. A task is a few short rows or one split of a long one. A row's elements are dealt
// out to the lanes in turn.
#pragma once

#include "cpu/batch.h"
#include "cpu/results.h"
#include "cpu/tasks.h"

namespace vc {

constexpr int kRowBatch = 4;
constexpr int kRowPrefetch = 512;  // elements

// Calls run(first line, lines, split) for each task.
template <class Run>
void each_row_task(const Work& work, Run run) {
  const Layout& layout = work.layout;
  const int64_t splits = work.plan.splits,
                lines = layout.length * kLanes <= work.plan.split_length ? kLanes : 1;
  in_parallel(work.threads, ceil_div(layout.lines, lines) * splits, layout.lines * layout.length,
              [&](int64_t task) {
                const int64_t group = splits == 1 ? task : task / splits, first = group * lines;
                run(first, int(least(lines, layout.lines - first)), task - group * splits);
              });
}

// One split of one line, in N tensors.
template <class Inputs, int N>
struct RowWalk {
  const Layout& layout;
  const Tensors& tensors;
  int64_t begin, end, start[N];
  bool dense = true;

  VC_INLINE RowWalk(const Work& work, int64_t line, int64_t split)
      : layout(work.layout),
        tensors(work.tensors),
        begin(split * work.plan.split_length),
        end(least(begin + work.plan.split_length, layout.length)) {
    locate(layout, line, start);
    VC_EACH(t, N) dense &= layout.strides[t].step == !Inputs::is_uniform(t);
  }

  // How many elements make the most steps that one accumulator may take.
  int64_t span() const { return kMaxSteps * kLanes * (dense ? kRowBatch : 1); }

  // The first input's element in `column`, in every lane.
  VC_INLINE Real element(int64_t column) const {
    const auto* first = static_cast<const FirstType<Inputs>*>(tensors.address[0].data);
    return load_one(first + start[0] + column * layout.strides[0].step);
  }

  // Calls visit(batch) over the positions [from, to). What does not fill a vector comes first, where there
  // is room behind it to move a whole one.
  template <class Visit>
  VC_INLINE void each_batch(int64_t from, int64_t to, Visit visit) const {
    if (!dense || to - from < kLanes) {
      for (; from < to; from += kLanes) visit(batch<1, false>(from, least(kLanes, to - from)));
      return;
    }
    for (int count; (to - from) % (kRowBatch * kLanes); from += count) {
      count = (to - from - 1) % kLanes + 1;
      visit(batch<1, true>(from, count));
    }
    for (; from < to; from += kRowBatch * kLanes) {
      const auto whole = batch<kRowBatch, true>(from, kLanes);
      whole.template prefetch<Inputs>(tensors, [](int) { return kRowPrefetch; });
      visit(whole);
    }
  }

 private:
  template <int U, bool Dense>
  VC_INLINE Batch<N, U, Dense> batch(int64_t from, int count) const {
    Batch<N, U, Dense> batch{{}, {}, {}, count, from};
    VC_EACH(t, N) {
      batch.step[t] = Dense ? !Inputs::is_uniform(t) : layout.strides[t].step;
      batch.offset[t] = start[t] + from * batch.step[t], batch.stride[t] = kLanes * batch.step[t];
    }
    return batch;
  }
};

// Leaves in lane i of states[0] the merge of all lanes of states[i], for the first `count`. Each merge works
// on two rows at once, so a full set of rows takes fewer merges than it has rows.
template <class Pass, class State>
void merge_lanes(const Pass& pass, State (&states)[kLanes], int count) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2, count = (count + 1) / 2) {
    for (int i = 0; i < count; i += 2) {
      State &low = states[i], &high = states[least(i + 1, count - 1)], even, odd;
      VC_EACH(f, kFields<State>) {
        field(even, f) = every_other<0>(field(low, f), field(high, f));
        field(odd, f) = every_other<1>(field(low, f), field(high, f));
      }
      assign(states[i / 2], pass.merge(even, odd));
    }
  }
}

// The state of one split of one line, spread over the lanes.
template <class Pass>
VC_INLINE typename Pass::State absorb_row(const Pass& pass, const Work& work, int64_t line, int64_t split) {
  const RowWalk<typename Pass::Inputs, Pass::Inputs::kCount> walk(work, line, split);
  const auto row = pass.row({row_of(work.layout, line)});
  const int64_t end = is_skipped(row) ? walk.begin : walk.end;
  auto state = fold(pass, walk.begin, end, walk.span(), [&](int64_t from, int64_t to) VC_LAMBDA {
    auto part = pass.identity();
    walk.each_batch(from, to,
                    [&](const auto& batch) VC_LAMBDA { absorb_batch(pass, part, row, work.tensors, batch); });
    return part;
  });
  if constexpr (kHasMask<Pass>) {
    auto added = state;
    add_once(pass, added, row, [&](int64_t column) VC_LAMBDA { return walk.element(column); });
    const Mask once = first_lanes(split == 0);  // one lane of the first split
    VC_EACH(f, kFields<decltype(state)>) field(state, f) = select(once, field(added, f), field(state, f));
  }
  return state;
}

template <class Pass>
void reduce_rows(const Pass& pass, const Work& work, const Results& results) {
  each_row_task(work, [&](int64_t first, int lines, int64_t split) {
    typename Pass::State states[kLanes];
    for (int i = 0; i < lines; ++i) assign(states[i], absorb_row(pass, work, first + i, split));
    merge_lanes(pass, states, lines);
    store_results(pass, results, work.layout.rows, {split * work.layout.lines + first, lines}, states[0]);
  });
}

template <class Pass>
void map_rows(const Pass& pass, const Work& work) {
  using Walk = RowWalk<typename Pass::Inputs, Pass::Inputs::kCount + Pass::Outputs::kCount>;
  each_row_task(work, [&](int64_t first, int lines, int64_t split) {
    for (int64_t line = first; line < first + lines; ++line) {
      const Walk walk(work, line, split);
      const auto row = pass.row({row_of(work.layout, line)});
      walk.each_batch(walk.begin, walk.end,
                      [&](const auto& batch) VC_LAMBDA { apply_batch(pass, row, work.tensors, batch); });
    }
  });
}

}  // namespace vc
