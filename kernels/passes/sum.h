// What the reductions whose state is one plain sum share.
#pragma once

#include "pass.h"

namespace vc {

struct Sum {
  struct State {
    Real sum;
  };
  static constexpr int kValues = 1;

  VC_INLINE State identity() const { return {splat(0.0f)}; }
  VC_INLINE State merge(const State& a, const State& b) const { return {a.sum + b.sum}; }
  VC_INLINE void finish(const State& state, Real (&value)[1]) const { value[0] = state.sum; }
};

}  // namespace vc
