// Writes the results of rows whose states are complete.
#pragma once

#include "cuda/pack.cuh"
#include "totals.h"

namespace vc {

// Writes adjacent floats as T. With kAligned, `to` is a multiple of their size.
template <Access A, class T, int N>
VC_INLINE void store_adjacent(T* to, const float (&x)[N]) {
  if (A == kAligned || reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    store_pack<N, A>(to, x);
  } else {
    VC_EACH(i, N) store_pack<1, A>(to + i, x + i);
  }
}

// Writes a State or a Saved for each of P adjacent rows, into a tensor that is [rows, fields].
template <Access A = kAligned, class Fields, int P>
VC_INLINE void store_fields(float* tensor, int64_t first_row, Fields (&rows)[P]) {
  constexpr int F = kFields<Fields>;
  float fields[P * F];
  VC_EACH(i, P * F) fields[i] = field(rows[i / F], i % F);
  store_adjacent<A>(tensor + first_row * F, fields);
}

// Writes what the call wants of P adjacent rows. With kAligned, `first` and the number of rows are multiples
// of P. store(tensor, fields) does the work of store_fields.
template <Access A, class Job, class State, int P, class Store>
VC_INLINE void store_results(const Job& job, int64_t first, State (&state)[P], Store store) {
  using Pass = decltype(job.pass);
  const Results& results = job.results;
  if (results.state.given()) store(results.state.data, state);
  if constexpr (kHasMask<Pass>) {
    static_assert(P == 1);
    const float status = job.pass.row_status(state[0]);
    if (results.row_status.given()) results.row_status.data[first] = status;
    if (results.saved.given()) {
      typename Pass::Saved saved[1] = {job.pass.save(state[0], status)};
      store(results.saved.data, saved);
    }
  }
  if (!results.values.given()) return;
  float values[Pass::kValues][P];
  VC_EACH(i, P) {
    float value[Pass::kValues];
    finish_row(job.pass, state[i], value);
    VC_EACH(v, Pass::kValues) values[v][i] = value[v];
  }
  VC_EACH(v, Pass::kValues) {
    const int64_t at = v * job.layout.rows + first;
    void* const to = results.values.data;
    if (kHasMask<Pass> || results.value_type == kFloat32) {  // a loss is never narrower
      store_adjacent<A>(static_cast<f32*>(to) + at, values[v]);
    } else if (results.value_type == kBfloat16) {
      store_adjacent<A>(static_cast<bf16*>(to) + at, values[v]);
    } else {
      store_adjacent<A>(static_cast<f16*>(to) + at, values[v]);
    }
  }
}

template <Access A = kAligned, class Job, class State, int P>
VC_INLINE void store_results(const Job& job, int64_t first, State (&state)[P]) {
  store_results<A>(job, first, state,
                   [&](float* tensor, auto& rows) { store_fields<A>(tensor, first, rows); });
}

}  // namespace vc
