// A state seen as its fields, which is all that a traversal knows of it. Include a real.h first.
#pragma once

namespace vc {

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
