// Writes the results of rows whose states are complete.
#pragma once

#include "cpu/memory.h"
#include "pass.h"

namespace vc {

// Writes a State or a Saved for the rows in the first `rows.count` lanes, into [rows, fields].
template <class Fields>
VC_INLINE void store_fields(float* tensor, RowIndex rows, Fields& fields) {
  constexpr int F = kFields<Fields>;
  VC_EACH(f, F) scatter(tensor + rows.first * F + f, F, rows.count, field(fields, f));
}

// Writes what the call wants of those rows, out of `all_rows`.
template <class Pass>
VC_INLINE void store_results(const Pass& pass, const Results& results, int64_t all_rows, RowIndex rows,
                             typename Pass::State& state) {
  if (results.state.given()) store_fields(results.state.data, rows, state);
  if constexpr (kHasMask<Pass>) {
    const Real status = pass.row_status(state);
    if (results.row_status.given()) store(results.row_status.data + rows.first, 1, rows.count, status);
    if (results.saved.given()) {
      auto saved = pass.save(state, status);
      store_fields(results.saved.data, rows, saved);
    }
  }
  if (!results.values.given()) return;
  Real value[Pass::kValues];
  finish_row(pass, state, value);
  VC_EACH(v, Pass::kValues) {
    const int64_t at = v * all_rows + rows.first;
    void* const to = results.values.data;
    if (results.value_type == kFloat32) store(static_cast<f32*>(to) + at, 1, rows.count, value[v]);
    if (results.value_type == kBfloat16) store(static_cast<bf16*>(to) + at, 1, rows.count, value[v]);
    if (results.value_type == kFloat16) store(static_cast<f16*>(to) + at, 1, rows.count, value[v]);
  }
}

}  // namespace vc
