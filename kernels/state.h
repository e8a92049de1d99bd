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

// A traversal knows a state only as its fields.
template <class State>
constexpr int kFields = sizeof(State) / sizeof(Real);

template <class State>
VC_DEVICE Real& field(State& state, int index) { return reinterpret_cast<Real*>(&state)[index]; }

// Reads from states that lie as [rows, fields].
template <class State>
VC_DEVICE State fetch_state(const float* states, RowIndex index) {
  State state;
  VC_EACH(f, kFields<State>) field(state, f) = fetch(states + f, index, kFields<State>);
  return state;
}

}  // namespace vc
