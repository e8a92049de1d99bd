// The contract between a pass, which holds a formula, and a traversal, which walks the memory.
//
// The device's real.h comes first. It supplies `Real` (a float on CUDA, a vector of floats on the CPU), the
// arithmetic on it, `fetch`, which reads the per-row data of a `RowIndex`, and `Place`, which says where in
// their row N elements lie. Nothing is contracted or reordered by the compiler, so a formula gives the bits
// that it spells out.
//
// A pass derives from the struct of its parameters, and has no other data. Every pass has
//
//     using Inputs = Types<...>;
//     Row row(RowIndex) const;          whatever is constant along a row
//
// A map writes one element of each output for each element of the inputs. It adds
//
//     using Outputs = Types<...>;
//     void apply(const Row&, const Real (&x)[inputs][N], Real (&y)[outputs][N]) const;
//
// A reduction sums up each row in a state, which any two parts of the row can merge. It adds
//
//     struct State;                     only Reals
//     static constexpr int kValues;
//     float padding(int input) const;   an element that leaves a state as it is
//     State identity() const;
//     void absorb(State&, const Row&, const Real (&x)[inputs][N], const Place&) const;
//     State merge(const State&, const State&) const;
//     void finish(const State&, Real (&value)[kValues]) const;
//
// A loss is a reduction whose Row derives from MaskedRow. Its State has a field `active_ranks`, and it adds
//
//     Real row_status(const State&) const;             1 if the row counts, 0 if not, NaN after a fault
//     struct Saved;                                    only Reals, and no more than the State has
//     Saved save(const State&, Real row_status) const; what later passes need to know of the row
//     Averaging averaging;                             among its parameters, if it has just one value
//
// A loss that can run in the epilogue of a matrix product has one input and a label. Its State starts with
// the MaxSum `others`, and its Saved with the row's maximum. It adds
//
//     float rate() const;                              that of the MaxSum
//     void absorb(..., Real (&weight)[N]) const;       it also gives the terms that it adds to `others.sum`
#pragma once

#include "job.h"

namespace vc {

// A logit or log-probability at or below this is a mask: it stands for a probability of exactly 0.
constexpr float kMasked = -1e4f;

// No accumulator takes in more batches than this in a row. Beside one dominant term, each step can lose 6e-8
// in the same direction. KL combines three such sums, and with 32 steps that can reach the stated accuracy.
constexpr int kMaxSteps = 24;

// The sum of term(i) over [Begin, End), pairwise.
template <int End, int Begin = 0, class Term>
VC_INLINE Real sum_of(const Term& term) {
  if constexpr (End - Begin == 1) {
    return term(Begin);
  } else {
    return sum_of<(Begin + End) / 2, Begin>(term) + sum_of<End, (Begin + End) / 2>(term);
  }
}

// The sum of a[i] * b(i): fused in runs of four, and pairwise between them.
template <int N, class Factor>
VC_INLINE Real dot(const Real (&a)[N], const Factor& b) {
  constexpr int kRun = N % 4 ? 1 : 4;
  return sum_of<N / kRun>([&](int run) VC_LAMBDA {
    Real sum = a[run * kRun] * b(run * kRun);
    VC_EACH(i, kRun - 1) sum = fma(a[run * kRun + i + 1], b(run * kRun + i + 1), sum);
    return sum;
  });
}

// A traversal knows a State, or a Saved, only as its fields.
template <class Fields>
constexpr int kFields = sizeof(Fields) / sizeof(Real);

template <class Fields>
VC_INLINE Real& field(Fields& fields, int index) {
  return reinterpret_cast<Real*>(&fields)[index];
}

// Reads from a tensor that is [rows, fields].
template <class Fields>
VC_INLINE Fields fetch_fields(const float* data, RowIndex index) {
  Fields fields;
  VC_EACH(f, kFields<Fields>) field(fields, f) = fetch(data + f, index, kFields<Fields>);
  return fields;
}

VC_INLINE Real fetch(const PerRow& tensor, RowIndex index) {
  return fetch(tensor.data, index, tensor.stride);
}

// A row that a call can leave out. A skipped row is not read: it reduces to the identity and maps to zeros.
struct MaskedRow {
  bool skipped;
  Real active;  // what this rank adds to the state's `active_ranks`: 1, 0, or NaN after a fault
};

// A row with a label. If this shard holds it, a reduction gets one call of
// `void add_label_logit(State&, Real logit) const`, and a map's first output y is replaced there by
// `Real at_label(const Row&, Real y) const`.
struct LabelledRow : MaskedRow {
  int64_t label_column;  // negative if the label is not in this shard
};

template <class Pass>
constexpr bool kHasMask = __is_base_of(MaskedRow, typename Pass::Row);
template <class Pass>
constexpr bool kHasLabel = __is_base_of(LabelledRow, typename Pass::Row);

template <class Row>
VC_INLINE bool is_skipped(const Row& row) {
  if constexpr (__is_base_of(MaskedRow, Row)) {
    return row.skipped;
  } else {
    return false;
  }
}

// Adds what a state takes in once for each row, and not for each element. logit_at(column) reads the row.
template <class Pass, class LogitAt>
VC_INLINE void add_once(const Pass& pass, typename Pass::State& state, const typename Pass::Row& row,
                        LogitAt logit_at) {
  if constexpr (kHasMask<Pass>) state.active_ranks = row.active;
  if constexpr (kHasLabel<Pass>) {
    if (row.label_column >= 0) pass.add_label_logit(state, logit_at(row.label_column));
  }
}

// Completes a map's first output, if the label is among its elements.
template <class Pass, int N>
VC_INLINE void map_label(const Pass& pass, const typename Pass::Row& row, const Place& place, Real (&y)[N]) {
  if constexpr (kHasLabel<Pass>) {
    if (!place.may_hold(row.label_column)) return;
    const Element label = place.find(row.label_column);
    VC_EACH(i, N) y[i] = select(label.is(i), pass.at_label(row, y[i]), y[i]);
  }
}

// `value` where the row counts, and otherwise its status: 0 or NaN.
VC_INLINE Real if_row_counts(Real row_status, Real value) {
  return select(row_status > 0.0f, value, row_status);
}

// The values of a row's merged state.
template <class Pass>
VC_INLINE void finish_row(const Pass& pass, const typename Pass::State& state, Real (&value)[Pass::kValues]) {
  pass.finish(state, value);
  if constexpr (kHasMask<Pass>) {
    VC_EACH(v, Pass::kValues) value[v] = if_row_counts(pass.row_status(state), value[v]);
  }
}

}  // namespace vc
