// The sum of g * (x - centre), for inputs x, g and centre: how a weighted mean moves with one weight.
#pragma once

#include "passes/sum.h"

namespace vc {

struct CentredDotParams {};

template <class X>
struct CentredDot : CentredDotParams, Sum {
  using Inputs = Types<X, X, f32>;
  struct Row {};

  VC_INLINE Row row(RowIndex) const { return {}; }
  VC_INLINE float padding(int) const { return 0.0f; }

  template <int N>
  VC_INLINE void absorb(State& state, const Row&, const Real (&x)[3][N], const Place&) const {
    state.sum += dot<N>(x[1], [&](int i) VC_LAMBDA { return x[0][i] - x[2][i]; });
  }
};

}  // namespace vc
