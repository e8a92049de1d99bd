// The passes on the CPU: choose the traversal and run it.
#pragma once

#include "cpu/columns.h"
#include "cpu/rows.h"

namespace vc {

// `states` is [parts, rows, fields], and each lane takes one row.
template <class Pass>
void merge_parts(const Pass& pass, const vc_call& call, const float* states, int64_t parts,
                 const Sink& sink) {
  using State = typename Pass::State;
  in_parallel(call, ceil_div(sink.rows, kLanes), parts * sink.rows, [&](int64_t task) {
    const RowIndex rows{task * kLanes, int(least(kLanes, sink.rows - task * kLanes))};
    State total = fold(pass, 0, parts, 1, [&](int64_t part, int64_t) {
      return fetch_state<State>(states + part * sink.rows * kFields<State>, rows);
    });
    emit(pass, sink, rows, total);
  });
}

template <class Pass>
int64_t merge(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  merge_parts(pass, call, static_cast<const float*>(call.tensors[0]), layout.length, sink_of(layout, call));
  return 0;
}

template <class Pass>
int64_t reduce(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  const auto in_parts = [&](int64_t splits, auto traverse) {
    const Parts parts(layout, call, splits, kFields<typename Pass::State>);
    if (parts.missing_scratch) return parts.missing_scratch;
    prefer_huge_pages(call.state, layout.rows * call.state_fields * sizeof(float));
    prefer_huge_pages(call.value, layout.rows * Pass::kValues * (call.value_type == VC_F32 ? 4 : 2));
    traverse(pass, layout, call, parts.sink);
    if (parts.count > 1) merge_parts(pass, call, call.scratch, parts.count, sink_of(layout, call));
    return int64_t{0};
  };
  if constexpr (Pass::kColumns) {
    if (layout.columns > 1) return in_parts(column_splits(layout), reduce_columns<Pass>);
  }
  return in_parts(row_splits(layout), reduce_rows<Pass>);
}

template <class Pass>
int64_t map(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  const int64_t elements = layout.lines * layout.length * layout.columns;
  VC_EACH(t, Pass::Outputs::kCount) {
    prefer_huge_pages(call.tensors[Pass::Inputs::kCount + t], elements * Pass::Outputs::bytes(t));
  }
  if constexpr (Pass::kColumns) {
    if (layout.columns > 1) return map_columns(pass, layout, call), 0;
  }
  return map_rows(pass, layout, call), 0;
}

}  // namespace vc
