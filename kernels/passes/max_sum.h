// The normaliser of a softmax: the core of every softmax-like state.
#pragma once

#include "pass.h"

namespace vc {

// max(x) and the sum of the weights 2^((x - max) * rate), where rate is log2(e) / temperature.
//
// The two stay apart to the end: at max = 1e8, adding log(sum) to it would round the sum away.
//
// `max` is always finite, so that x - max is never inf - inf. The sum carries the special cases: it is 0 for
// a row that is empty or all -inf, inf for a row with +inf, and NaN for a row with NaN.
struct MaxSum {
  Real max, sum;

  static VC_INLINE MaxSum empty() { return {splat(-kLargest), splat(0.0f)}; }

  // The maximum once x has been seen too.
  template <int N>
  VC_INLINE Real max_with(const Real (&x)[N]) const {
    Real next = max;
    VC_EACH(i, N) next = larger(next, x[i]);
    return smaller(next, splat(kLargest));
  }

  // The factor by which every weight shrinks when the maximum rises to `next`.
  VC_INLINE Real decay(Real next, float rate) const { return exp2((max - next) * rate); }

  template <int N>
  VC_INLINE void absorb(const Real (&x)[N], float rate) {
    Real weight[N];
    absorb(x, rate, weight);
  }

  template <int N>
  VC_INLINE void absorb(const Real (&x)[N], float rate, Real (&weight)[N]) {
    const Real next = max_with(x);
    VC_EACH(i, N) weight[i] = exp2((x[i] - next) * rate);
    add(next, weight, rate);
  }

  // Takes in weights that are relative to the new maximum `next`.
  template <int N>
  VC_INLINE void add(Real next, const Real (&weight)[N], float rate) {
    *this = {next, fma(sum, decay(next, rate), sum_of<N>([&](int i) VC_LAMBDA { return weight[i]; }))};
  }

  static VC_INLINE MaxSum merge(const MaxSum& a, const MaxSum& b, float rate) {
    const Real next = larger(a.max, b.max);
    return {next, a.sum * a.decay(next, rate) + b.sum * b.decay(next, rate)};
  }

  // The sum, or NaN where the row has no softmax.
  VC_INLINE Real normaliser() const { return select((sum > 0.0f) & (sum < kInf), sum, splat(kNaN)); }

  // amount / sum, or 0 where there is no weight to share it among.
  VC_INLINE Real per_weight(Real amount) const { return select(sum == 0.0f, splat(0.0f), amount / sum); }
};

}  // namespace vc
