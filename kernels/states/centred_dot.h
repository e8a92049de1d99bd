// The sum of g * (x - centre), for inputs x, g and centre: how a weighted mean moves with one weight.
#pragma once

#include "states/sum.h"

namespace vc {

template <class X>
struct CentredDot : Sum {
  using Inputs = Types<X, X, f32>;
  struct Row {};
  static constexpr bool kColumns = false;

  explicit CentredDot(const vc_call&) {}

  VC_DEVICE Row row(RowIndex) const { return {}; }
  VC_DEVICE float padding(int) const { return 0.0f; }

  template <int N>
  VC_DEVICE void absorb(State& state, const Row&, const Real (&x)[3][N], Real) const {
    state.sum += dot<N>(x[1], [&](int i) VC_LAMBDA { return x[0][i] - x[2][i]; });
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::CentredDot<vc::VC_TYPE0>)
