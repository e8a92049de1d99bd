// KL(p || q) from the logits of p and q, in that order, and the gradients of both.
#pragma once

#include "states/kl_state.h"

namespace vc {

template <class P, class Q>
struct KlLogits : ClassLoss {
  using Inputs = Types<P, Q>;
  using State = KlState;
  using Row = CountedRow;
  using ClassLoss::ClassLoss;
  static constexpr int kValues = 2;

  VC_DEVICE Row row(RowIndex index) const { return masked_row(index); }
  VC_DEVICE State identity() const { return {MaxSum::empty(), MaxSum::empty(), Real{}, Real{}, Real{}}; }

  // The full update takes more instructions than a card issues at its memory's rate. Most batches need only
  // two thirds of them: they hold no logit far above the maxima so far, which can then stay as they are.
  template <int N>
  VC_DEVICE void absorb(State& state, const Row&, const Real (&x)[2][N], Real) const {
    constexpr float kHeadroom = 32;  // a maximum that lags further leaves an offset too large to cancel
    const auto below_p = [&](int i) VC_LAMBDA { return x[0][i] - state.p.max; };
    const auto below_q = [&](int i) VC_LAMBDA { return x[1][i] - state.q.max; };
    Real p[N];
    VC_EACH(i, N) p[i] = exp2(below_p(i) * rate);
    const Real sum_p = sum_of<N>([&](int i) VC_LAMBDA { return p[i]; });
    const Real sum_q = sum_of<N>([&](int i) VC_LAMBDA { return exp2(below_q(i) * rate); });
    const Real moment =
        dot<N>(p, [&](int i) VC_LAMBDA { return larger(splat(-kLargest), below_p(i) - below_q(i)); });
    if (!all((sum_p + sum_q < kHeadroom) & (abs(moment) < kInf))) return absorb_any(state, x);
    state.p.sum += sum_p, state.q.sum += sum_q, state.moment = fma(moment, splat(kMomentScale), state.moment);
  }

  template <int N>
  VC_DEVICE void absorb_any(State& state, const Real (&x)[2][N]) const {
    const Real next_p = state.p.max_with(x[0]), next_q = state.q.max_with(x[1]);
    const Real earlier = state.moment_below(next_p, next_q, rate);
    Real p[N], q[N];
    VC_EACH(i, N) p[i] = exp2((x[0][i] - next_p) * rate), q[i] = exp2((x[1][i] - next_q) * rate);
    state.p.add(next_p, p, rate);
    state.q.add(next_q, q, rate);
    const auto gap = [&](int i) VC_LAMBDA {
      return select(p[i] == 0.0f, splat(0.0f), ((x[0][i] - next_p) - (x[1][i] - next_q)) * kMomentScale);
    };
    state.moment = earlier + dot<N>(p, gap);
    auto unmatched = state.unmatched > 0.0f;
    VC_EACH(i, N) unmatched |= (x[1][i] == -kInf) & (x[0][i] > kMasked);
    state.unmatched = select(unmatched, splat(1.0f), splat(0.0f));
  }

  VC_DEVICE void close(State& state, const Row& row, Real) const { state.counts = row.counts; }

  VC_DEVICE State merge(const State& a, const State& b) const {
    const MaxSum p = MaxSum::merge(a.p, b.p, rate), q = MaxSum::merge(a.q, b.q, rate);
    const Real moment = a.moment_below(p.max, q.max, rate) + b.moment_below(p.max, q.max, rate);
    return {p, q, moment, a.unmatched + b.unmatched, a.counts + b.counts};
  }

  VC_DEVICE void finish(const State& state, Real (&value)[2]) const {
    const Real divergence = state.mean() * inverse_temperature + log(state.q.normaliser() / state.p.sum);
    value[1] = counted(state.counts);
    value[0] = if_counted(value[1], non_negative(divergence));
  }
};

// upstream * p * (log(p / q) - KL) for p's logits, and upstream * (q - p) for q's.
template <class P, class Q>
struct KlLogitsGradient : ClassLoss {
  using Inputs = Types<P, Q>;
  using Outputs = Types<P, Q>;
  struct Row : ClassRow {
    Real max_p, max_q, factor_p, factor_q, mean;
  };

  bool of_p;

  explicit KlLogitsGradient(const vc_call& call) : ClassLoss(call), of_p(call.tensors[2]) {}

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<KlState>(states[0], index);
    // If either side has no softmax, neither has a gradient.
    const Real sum_p = state.p.normaliser(), sum_q = state.q.normaliser();
    const Real g = scale(index, counted(state.counts)) + (sum_p + sum_q) * 0.0f;
    return {{masked_row(index).skipped}, state.p.max, state.q.max, g / sum_p, g / sum_q,
            of_p ? state.mean() : g};
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[2][N], Real (&gradient)[2][N]) const {
    Real p[N];
    VC_EACH(i, N) {
      p[i] = exp2((x[0][i] - row.max_p) * rate);
      gradient[0][i] = p[i] * row.factor_p;
      gradient[1][i] = exp2((x[1][i] - row.max_q) * rate) * row.factor_q - gradient[0][i];
    }
    if (!of_p) return;
    VC_EACH(i, N) {
      const Real gap = (x[0][i] - row.max_p) - (x[1][i] - row.max_q) - row.mean;
      gradient[0][i] *= select(p[i] == 0.0f, splat(0.0f), gap * inverse_temperature);
    }
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::KlLogits<vc::VC_TYPE0, vc::VC_TYPE1>)
VC_MAP(gradient, vc::KlLogitsGradient<vc::VC_TYPE0, vc::VC_TYPE1>)
