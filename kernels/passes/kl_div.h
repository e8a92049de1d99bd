// Pointwise KL divergence, target * log(target / input): its sum, its terms and its gradients.
#pragma once

#include "passes/sum.h"

namespace vc {

// log(target / input) of two probabilities. Where they are close, the difference of their logarithms is
// mostly rounding error, so the series of 2 atanh((target - input) / (target + input)) takes over.
VC_INLINE Real log_ratio(Real target, Real input) {
  const Real log2_target = fast_log2(target), far = log2_target - fast_log2(input);
  const Real s = fast_divide(target - input, target + input), square = s * s;
  const Real near = s * fma(square, fma(square, splat(0.4f), splat(2.0f / 3)), splat(2.0f));
  return select((abs(far) < 0.2f) & (abs(log2_target) < 120.0f), near, far * kLn2);
}

// Whether the input, and the target, hold logarithms or probabilities.
struct KlForm {
  bool log_input, log_target;
};

// What the passes share. `Params` has a KlForm `form`.
template <class Params, class X, class T>
struct KlPointwise : Params {
  using Params::form;
  using Inputs = Types<X, T>;
  struct Row {};

  VC_INLINE Row row(RowIndex) const { return {}; }

  template <int N>
  VC_INLINE void probabilities(const Real (&t)[N], Real (&weight)[N]) const {
    VC_EACH(i, N) weight[i] = t[i];
    if (form.log_target)
      VC_EACH(i, N) weight[i] = exp2(t[i] * kLog2e);
  }

  // log(target / input)
  template <int N>
  VC_INLINE void log_ratios(const Real (&x)[N], const Real (&t)[N], Real (&ratio)[N]) const {
    if (form.log_input && form.log_target) {
      VC_EACH(i, N) ratio[i] = t[i] - x[i];
    } else if (form.log_input) {
      VC_EACH(i, N) ratio[i] = log_minus(t[i], x[i]);
    } else if (form.log_target) {
      VC_EACH(i, N) ratio[i] = -log_minus(x[i], t[i]);
    } else {
      VC_EACH(i, N) ratio[i] = log_ratio(t[i], x[i]);
    }
  }

  // Multiplies by the target's probability, giving 0 where that is 0 whatever the amount. A probability that
  // merely underflowed does not hide an amount that is infinite or NaN.
  template <int N>
  VC_INLINE void weigh(const Real (&t)[N], Real (&amount)[N]) const {
    if (form.log_target) {
      VC_EACH(i, N) {
        const Real product = select(abs(amount[i]) < kInf, exp2(t[i] * kLog2e) * amount[i], amount[i]);
        amount[i] = select(t[i] <= kMasked, splat(0.0f), product);
      }
    } else {
      VC_EACH(i, N) amount[i] = select(t[i] == 0.0f, splat(0.0f), t[i] * amount[i]);
    }
  }

  template <int N>
  VC_INLINE void terms(const Real (&x)[2][N], Real (&term)[N]) const {
    log_ratios(x[0], x[1], term);
    weigh(x[1], term);
  }
};

struct KlSumParams {
  KlForm form;
  float term_divisor;
};

// The sum of the terms, over `term_divisor`.
template <class X, class T>
struct KlSum : KlPointwise<KlSumParams, X, T>, Sum {
  using Row = typename KlPointwise<KlSumParams, X, T>::Row;

  VC_INLINE float padding(int) const { return this->form.log_target ? -kInf : 0.0f; }

  template <int N>
  VC_INLINE void absorb(State& state, const Row&, const Real (&x)[2][N], const Place&) const {
    Real term[N];
    this->terms(x, term);
    state.sum += sum_of<N>([&](int i) VC_LAMBDA { return term[i]; });
  }

  VC_INLINE void finish(const State& state, Real (&value)[1]) const {
    value[0] = state.sum / this->term_divisor;
  }
};

struct KlTermsParams {
  KlForm form;
};

template <class X, class T>
struct KlTerms : KlPointwise<KlTermsParams, X, T> {
  using Row = typename KlPointwise<KlTermsParams, X, T>::Row;
  using Outputs = Types<f32>;

  template <int N>
  VC_INLINE void apply(const Row&, const Real (&x)[2][N], Real (&term)[1][N]) const {
    this->terms(x, term[0]);
  }
};

// The derivatives of each term with respect to its input and its target, times upstream(i).
template <class Pass, int N, class Upstream>
VC_INLINE void kl_gradients(const Pass& pass, const Real (&input)[N], const Real (&target)[N],
                            Upstream upstream, Real (&grad)[2][N]) {
  const KlForm form = pass.form;
  Real weight[N], by_input[N], by_target[N] = {};
  pass.probabilities(target, weight);
  VC_EACH(i, N) by_input[i] = -weight[i];
  if (pass.needs_grad_input && !form.log_input) {
    VC_EACH(i, N) {
      // Over an input of 0, even a target that underflowed is infinitely larger.
      by_input[i] = select((input[i] == 0.0f) & (weight[i] == 0.0f), splat(-kInf), -weight[i] / input[i]);
    }
  }
  if (pass.needs_grad_target) {
    pass.log_ratios(input, target, by_target);
    if (!form.log_input && !form.log_target) {
      // No small weight damps this ratio, and the logarithms of tiny probabilities are 1e-5 apart.
      VC_EACH(i, N) by_target[i] = select(abs(by_target[i]) < 80.0f, log(target[i] / input[i]), by_target[i]);
    }
    VC_EACH(i, N) by_target[i] += 1.0f;
    if (form.log_target) pass.weigh(target, by_target);
  }
  VC_EACH(i, N) {
    const auto absent = form.log_target ? target[i] <= kMasked : target[i] == 0.0f;
    grad[0][i] = select(absent, splat(0.0f), by_input[i] * upstream(i));
    grad[1][i] = select(absent, splat(0.0f), by_target[i] * upstream(i));
  }
}

struct KlSumGradientParams {
  KlForm form;
  bool needs_grad_input, needs_grad_target;
  float term_divisor;
  PerRow grad_loss;
};

template <class X, class T>
struct KlSumGradient : KlPointwise<KlSumGradientParams, X, T> {
  using Outputs = Types<X, T>;
  struct Row {
    Real factor;
  };

  VC_INLINE Row row(RowIndex index) const { return {fetch(this->grad_loss, index) / this->term_divisor}; }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[2][N], Real (&grad)[2][N]) const {
    kl_gradients(*this, x[0], x[1], [&](int) VC_LAMBDA { return row.factor; }, grad);
  }
};

struct KlTermsGradientParams {
  KlForm form;
  bool needs_grad_input, needs_grad_target;
};

// The third input is the gradient of the terms.
template <class X, class T>
struct KlTermsGradient : KlPointwise<KlTermsGradientParams, X, T> {
  using Row = typename KlPointwise<KlTermsGradientParams, X, T>::Row;
  using Inputs = Types<X, T, f32>;
  using Outputs = Types<X, T>;

  template <int N>
  VC_INLINE void apply(const Row&, const Real (&x)[3][N], Real (&grad)[2][N]) const {
    kl_gradients(*this, x[0], x[1], [&](int i) VC_LAMBDA { return x[2][i]; }, grad);
  }
};

}  // namespace vc
