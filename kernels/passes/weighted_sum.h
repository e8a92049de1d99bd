// The sum of x under softmax weights, and its terms. A term whose weight is 0 is 0, even if x is NaN.
// The inputs are x, the logarithm of its weight, and the max and the sum of a MaxSum.
#pragma once

#include "passes/sum.h"

namespace vc {

struct WeightedParams {
  float rate;  // log2 of the base
};

template <class X>
struct Weighted : WeightedParams {
  using Inputs = Types<X, uniform, uniform, uniform>;
  struct Row {};

  VC_INLINE Row row(RowIndex) const { return {}; }

  template <int N>
  VC_INLINE Real add_term(Real sum, const Real (&x)[4][N], int i) const {
    const Real weight = fast_divide(exp2((x[1][i] - x[2][i]) * rate), x[3][i]);
    return select((weight == 0.0f) | (x[3][i] == 0.0f), sum, fma(x[0][i], weight, sum));
  }
};

template <class X>
struct WeightedSum : Weighted<X>, Sum {
  VC_INLINE float padding(int) const { return 0.0f; }

  template <int N>
  VC_INLINE void absorb(State& state, const typename Weighted<X>::Row&, const Real (&x)[4][N],
                        const Place&) const {
    Real sum = splat(0.0f);
    VC_EACH(i, N) sum = this->add_term(sum, x, i);
    state.sum += sum;
  }
};

template <class X>
struct WeightedTerms : Weighted<X> {
  using Outputs = Types<X>;

  template <int N>
  VC_INLINE void apply(const typename Weighted<X>::Row&, const Real (&x)[4][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = this->add_term(splat(0.0f), x, i);
  }
};

}  // namespace vc
