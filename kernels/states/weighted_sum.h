// The sum of x under softmax weights, and its terms. A term whose weight is 0 is 0, even if x is NaN.
// Inputs: x, the logarithm of its weight, and the max and the sum of a MaxSum. Option: log2 of the base.
#pragma once

#include "states/sum.h"

namespace vc {

template <class X>
struct Weighted {
  using Inputs = Types<X, uniform, uniform, uniform>;
  struct Row {};
  static constexpr bool kColumns = true;

  float rate;

  explicit Weighted(const vc_call& call) : rate(call.options[0]) {}

  VC_DEVICE Row row(RowIndex) const { return {}; }

  template <int N>
  VC_DEVICE Real add_term(Real sum, const Real (&x)[4][N], int i) const {
    const Real weight = fast_divide(exp2((x[1][i] - x[2][i]) * rate), x[3][i]);
    return select((weight == 0.0f) | (x[3][i] == 0.0f), sum, fma(x[0][i], weight, sum));
  }
};

template <class X>
struct WeightedSum : Weighted<X>, Sum {
  using Weighted<X>::Weighted;

  VC_DEVICE float padding(int) const { return 0.0f; }

  template <int N>
  VC_DEVICE void absorb(State& state, const typename Weighted<X>::Row&, const Real (&x)[4][N], Real) const {
    Real sum = splat(0.0f);
    VC_EACH(i, N) sum = this->add_term(sum, x, i);
    state.sum += sum;
  }
};

template <class X>
struct WeightedTerms : Weighted<X> {
  using Outputs = Types<X>;
  using Weighted<X>::Weighted;

  template <int N>
  VC_DEVICE void apply(const typename Weighted<X>::Row&, const Real (&x)[4][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = this->add_term(splat(0.0f), x, i);
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::WeightedSum<vc::VC_TYPE0>)
VC_MAP(terms, vc::WeightedTerms<vc::VC_TYPE0>)
