// Helpers for states, over either device's Real. Include a real.h first.
#pragma once

namespace vc {

// The sum of term(i) over [Begin, End), pairwise.
template <int End, int Begin = 0, class Term>
VC_DEVICE Real sum_of(const Term& term) {
  if constexpr (End - Begin == 1) {
    return term(Begin);
  } else {
    return sum_of<(Begin + End) / 2, Begin>(term) + sum_of<End, (Begin + End) / 2>(term);
  }
}

// The sum of a[i] * b(i): fused in runs of four, and pairwise between them.
template <int N, class Factor>
VC_DEVICE Real dot(const Real (&a)[N], const Factor& b) {
  constexpr int kRun = N % 4 ? 1 : 4;
  return sum_of<N / kRun>([&](int run) VC_LAMBDA {
    Real sum = a[run * kRun] * b(run * kRun);
    VC_EACH(i, kRun - 1) sum = fma(a[run * kRun + i + 1], b(run * kRun + i + 1), sum);
    return sum;
  });
}

// What the row traversals do for a pass whose Row derives from this:
//
// - A skipped row's elements play no part. It reduces to the identity and maps to zeros.
// - A reduction's `void close(State&, const Row&, Real picked) const` is called once for each row, with the
//   first input's element in `column`.
// - A map's first output gains `bonus` in `column`.
struct ClassRow {
  bool skipped;
  int64_t column = -1;  // negative for none
  Real bonus = Real{};
};

template <class Row>
constexpr bool kIsClassRow = std::is_base_of_v<ClassRow, Row>;

template <class Row>
VC_DEVICE bool is_skipped(const Row& row) {
  if constexpr (kIsClassRow<Row>) {
    return row.skipped;
  } else {
    return false;
  }
}

// A traversal knows a state only as its fields.
template <class State>
constexpr int kFields = sizeof(State) / sizeof(Real);

template <class State, class = void>
constexpr int kBriefFields = kFields<State>;
template <class State>
constexpr int kBriefFields<State, std::void_t<decltype(State::kBriefFields)>> = State::kBriefFields;

// Calls visit(the number of fields that the sink takes, as a constant), if it takes states.
template <class State, class Visit>
VC_DEVICE void with_fields(const Sink& sink, Visit visit) {
  if (!sink.state) return;
  if constexpr (kBriefFields<State> < kFields<State>) {
    if (sink.fields == kBriefFields<State>) return visit(std::integral_constant<int, kBriefFields<State>>{});
  }
  visit(std::integral_constant<int, kFields<State>>{});
}

template <class State>
VC_DEVICE Real& field(State& state, int index) {
  return reinterpret_cast<Real*>(&state)[index];
}

// Reads from states that lie as [rows, fields].
template <class State>
VC_DEVICE State fetch_state(const float* states, RowIndex index) {
  State state;
  VC_EACH(f, kFields<State>) field(state, f) = fetch(states + f, index, kFields<State>);
  return state;
}

}  // namespace vc
