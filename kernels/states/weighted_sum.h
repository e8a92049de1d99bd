// The sum of x * weight, and its terms. A term whose weight is 0 is 0, even if x is NaN.
#pragma once

#include "states/sum.h"

namespace vc {

template <class X>
struct Weighted {
  using Inputs = Types<X, uniform>;
  struct Row {};
  static constexpr bool kColumns = true;

  explicit Weighted(const vc_call&) {}

  VC_DEVICE Row row(RowIndex) const { return {}; }
  static VC_DEVICE Real term(Real x, Real weight) { return select(weight == 0.0f, splat(0.0f), x * weight); }
};

template <class X>
struct WeightedSum : Weighted<X>, Sum {
  using Weighted<X>::Weighted;

  VC_DEVICE float padding(int) const { return 0.0f; }

  template <int N>
  VC_DEVICE void absorb(State& state, const typename Weighted<X>::Row&, const Real (&x)[2][N], Real) const {
    state.sum += sum_of<N>([&](int i) VC_LAMBDA { return this->term(x[0][i], x[1][i]); });
  }
};

template <class X>
struct WeightedTerms : Weighted<X> {
  using Outputs = Types<X>;
  using Weighted<X>::Weighted;

  template <int N>
  VC_DEVICE void apply(const typename Weighted<X>::Row&, const Real (&x)[2][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = this->term(x[0][i], x[1][i]);
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::WeightedSum<vc::VC_TYPE0>)
VC_MAP(terms, vc::WeightedTerms<vc::VC_TYPE0>)
