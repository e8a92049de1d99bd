// Pointwise KL divergence, target * log(target / input): its sum, its terms and its gradients.
// Options of every pass: log_input, log_target, then its own.
#pragma once

#include "states/sum.h"

namespace vc {

// log(target / input) of two probabilities. Where they are close, the difference of their logarithms is
// mostly rounding error, so the series of 2 atanh((target - input) / (target + input)) takes over.
VC_DEVICE Real log_ratio(Real target, Real input) {
  const Real log2_target = fast_log2(target), far = log2_target - fast_log2(input);
  const Real s = fast_divide(target - input, target + input), square = s * s;
  const Real near = s * fma(square, fma(square, splat(0.4f), splat(2.0f / 3)), splat(2.0f));
  return select((abs(far) < 0.2f) & (abs(log2_target) < 120.0f), near, far * kLn2);
}

template <class X, class T>
struct KlPointwise {
  using Inputs = Types<X, T>;
  struct Row {};
  static constexpr bool kColumns = false;

  bool log_input, log_target;

  explicit KlPointwise(const vc_call& call) : log_input(call.options[0]), log_target(call.options[1]) {}

  VC_DEVICE Row row(RowIndex) const { return {}; }

  template <int N>
  VC_DEVICE void probabilities(const Real (&t)[N], Real (&weight)[N]) const {
    VC_EACH(i, N) weight[i] = t[i];
    if (log_target)
      VC_EACH(i, N) weight[i] = exp2(t[i] * kLog2e);
  }

  // log(target / input)
  template <int N>
  VC_DEVICE void log_ratios(const Real (&x)[N], const Real (&t)[N], Real (&ratio)[N]) const {
    if (log_input && log_target) {
      VC_EACH(i, N) ratio[i] = t[i] - x[i];
    } else if (log_input) {
      VC_EACH(i, N) ratio[i] = log_minus(t[i], x[i]);
    } else if (log_target) {
      VC_EACH(i, N) ratio[i] = -log_minus(x[i], t[i]);
    } else {
      VC_EACH(i, N) ratio[i] = log_ratio(t[i], x[i]);
    }
  }

  // Multiplies by the target's probability, giving 0 where that is 0 whatever the amount. A probability that
  // merely underflowed does not hide an amount that is infinite or NaN.
  template <int N>
  VC_DEVICE void weigh(const Real (&t)[N], Real (&amount)[N]) const {
    if (log_target) {
      VC_EACH(i, N) {
        const Real product = select(abs(amount[i]) < kInf, exp2(t[i] * kLog2e) * amount[i], amount[i]);
        amount[i] = select(t[i] <= kMasked, splat(0.0f), product);
      }
    } else {
      VC_EACH(i, N) amount[i] = select(t[i] == 0.0f, splat(0.0f), t[i] * amount[i]);
    }
  }

  template <int N>
  VC_DEVICE void terms(const Real (&x)[2][N], Real (&term)[N]) const {
    log_ratios(x[0], x[1], term);
    weigh(x[1], term);
  }
};

// The sum of the terms. Option: a divisor for the finished value.
template <class X, class T>
struct KlSum : KlPointwise<X, T>, Sum {
  using Row = typename KlPointwise<X, T>::Row;

  float divisor;

  explicit KlSum(const vc_call& call) : KlPointwise<X, T>(call), divisor(call.options[2]) {}

  VC_DEVICE float padding(int) const { return this->log_target ? -kInf : 0.0f; }

  template <int N>
  VC_DEVICE void absorb(State& state, const Row&, const Real (&x)[2][N], Real) const {
    Real term[N];
    this->terms(x, term);
    state.sum += sum_of<N>([&](int i) VC_LAMBDA { return term[i]; });
  }

  VC_DEVICE void finish(const State& state, Real (&value)[1]) const { value[0] = state.sum / divisor; }
};

template <class X, class T>
struct KlTerms : KlPointwise<X, T> {
  using Row = typename KlPointwise<X, T>::Row;
  using Outputs = Types<f32>;
  using KlPointwise<X, T>::KlPointwise;

  template <int N>
  VC_DEVICE void apply(const Row&, const Real (&x)[2][N], Real (&term)[1][N]) const {
    this->terms(x, term[0]);
  }
};

// The gradients of input and target. The upstream gradient is a third input if `Upstream` names its type, and
// otherwise one float of row data. Option: a divisor for the upstream gradient.
template <class X, class T, class... Upstream>
struct KlGradient : KlPointwise<X, T> {
  using Inputs = Types<X, T, Upstream...>;
  using Outputs = Types<X, T>;
  struct Row {
    Real factor;
  };
  static constexpr bool kPointwise = sizeof...(Upstream) > 0;

  const float* upstream;
  float factor;
  bool of_input, of_target;

  explicit KlGradient(const vc_call& call)
      : KlPointwise<X, T>(call),
        upstream(static_cast<const float*>(call.row_data[0])),
        factor(1 / call.options[2]),
        of_input(call.tensors[Inputs::kCount]),
        of_target(call.tensors[Inputs::kCount + 1]) {}

  VC_DEVICE Row row(RowIndex index) const {
    return {kPointwise ? splat(factor) : fetch(upstream, index, 0) * factor};
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[Inputs::kCount][N], Real (&gradient)[2][N]) const {
    const auto &input = x[0], &target = x[1];
    Real weight[N], slope[2][N] = {};
    this->probabilities(target, weight);
    VC_EACH(i, N) slope[0][i] = -weight[i];
    if (of_input && !this->log_input) {
      VC_EACH(i, N) {
        // Over an input of 0, even a target that underflowed is infinitely larger.
        slope[0][i] = select((input[i] == 0.0f) & (weight[i] == 0.0f), splat(-kInf), -weight[i] / input[i]);
      }
    }
    if (of_target) {
      this->log_ratios(input, target, slope[1]);
      if (!this->log_input && !this->log_target) {
        // No small weight damps this ratio, and the logarithms of tiny probabilities are 1e-5 apart.
        VC_EACH(i, N) {
          slope[1][i] = select(abs(slope[1][i]) < 80.0f, log(target[i] / input[i]), slope[1][i]);
        }
      }
      VC_EACH(i, N) slope[1][i] += 1.0f;
      if (this->log_target) this->weigh(target, slope[1]);
    }
    VC_EACH(i, N) {
      const Real scale = kPointwise ? x[Inputs::kCount - 1][i] * row.factor : row.factor;
      const auto absent = this->log_target ? target[i] <= kMasked : target[i] == 0.0f;
      VC_EACH(k, 2) gradient[k][i] = select(absent, splat(0.0f), slope[k][i] * scale);
    }
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::KlSum<vc::VC_TYPE0, vc::VC_TYPE1>)
VC_MAP(terms, vc::KlTerms<vc::VC_TYPE0, vc::VC_TYPE1>)
VC_MAP(gradient, vc::KlGradient<vc::VC_TYPE0, vc::VC_TYPE1>)
VC_MAP(terms_gradient, vc::KlGradient<vc::VC_TYPE0, vc::VC_TYPE1, vc::f32>)
