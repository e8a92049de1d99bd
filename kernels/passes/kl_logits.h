// KL(p || q) from the logits of p and q, in that order, and the gradients of both.
#pragma once

#include "passes/kl_state.h"

namespace vc {

struct KlLogitsParams {
  RowMask rows;
  Temperature temperature;
  Averaging averaging;
  float vocab_ranks;
};

template <class P, class Q>
struct KlLogits : KlLogitsParams {
  using Inputs = Types<P, Q>;
  using Row = MaskedRow;
  using State = KlState;
  using Saved = KlSaved;
  static constexpr int kValues = 1;

  VC_INLINE Row row(RowIndex index) const { return masked_row(rows, index); }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return {MaxSum::empty(), MaxSum::empty(), Real{}, Real{}, Real{}}; }

  // The full update takes more instructions than a card issues at its memory's rate. Most batches need only
  // two thirds of them: they hold no logit far above the maxima so far, which can then stay as they are.
  template <int N>
  VC_INLINE void absorb(State& state, const Row&, const Real (&logits)[2][N], const Place&) const {
    const float rate = temperature.rate.get();
    constexpr float kHeadroom = 32;  // a maximum that lags further leaves an offset too large to cancel
    const auto below_p = [&](int i) VC_LAMBDA { return logits[0][i] - state.p.max; };
    const auto below_q = [&](int i) VC_LAMBDA { return logits[1][i] - state.q.max; };
    Real p[N];
    VC_EACH(i, N) p[i] = exp2(below_p(i) * rate);
    const Real sum_p = sum_of<N>([&](int i) VC_LAMBDA { return p[i]; });
    const Real sum_q = sum_of<N>([&](int i) VC_LAMBDA { return exp2(below_q(i) * rate); });
    const Real moment =
        dot<N>(p, [&](int i) VC_LAMBDA { return larger(splat(-kLargest), below_p(i) - below_q(i)); });
    if (!all((sum_p + sum_q < kHeadroom) & (abs(moment) < kInf))) return absorb_any(state, logits);
    state.p.sum += sum_p, state.q.sum += sum_q, state.moment = fma(moment, splat(kMomentScale), state.moment);
  }

  template <int N>
  VC_INLINE void absorb_any(State& state, const Real (&logits)[2][N]) const {
    const float rate = temperature.rate.get();
    const Real next_p = state.p.max_with(logits[0]), next_q = state.q.max_with(logits[1]);
    const Real earlier = state.moment_below(next_p, next_q, rate);
    Real p[N], q[N];
    VC_EACH(i, N) p[i] = exp2((logits[0][i] - next_p) * rate), q[i] = exp2((logits[1][i] - next_q) * rate);
    state.p.add(next_p, p, rate);
    state.q.add(next_q, q, rate);
    const auto gap = [&](int i) VC_LAMBDA {
      return select(p[i] == 0.0f, splat(0.0f),
                    ((logits[0][i] - next_p) - (logits[1][i] - next_q)) * kMomentScale);
    };
    state.moment = earlier + dot<N>(p, gap);
    auto unmatched = state.unmatched > 0.0f;
    VC_EACH(i, N) unmatched |= (logits[1][i] == -kInf) & (logits[0][i] > kMasked);
    state.unmatched = select(unmatched, splat(1.0f), splat(0.0f));
  }

  VC_INLINE State merge(const State& a, const State& b) const {
    const float rate = temperature.rate.get();
    const MaxSum p = MaxSum::merge(a.p, b.p, rate), q = MaxSum::merge(a.q, b.q, rate);
    const Real moment = a.moment_below(p.max, q.max, rate) + b.moment_below(p.max, q.max, rate);
    return {p, q, moment, a.unmatched + b.unmatched, a.active_ranks + b.active_ranks};
  }

  VC_INLINE Real row_status(const State& state) const { return status_of(state.active_ranks, vocab_ranks); }

  VC_INLINE void finish(const State& state, Real (&loss)[1]) const {
    const Real log_ratio_of_sums = log(state.q.normaliser() / state.p.sum);
    loss[0] = non_negative(state.mean_gap() * temperature.inverse_temperature.get() + log_ratio_of_sums);
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    const auto kept = [&](Real x) VC_LAMBDA { return if_row_counts(row_status, x); };
    return {state.p.max,
            kept(state.p.normaliser()),
            state.q.max,
            kept(state.q.normaliser()),
            kept(state.mean_gap()),
            row_status};
  }
};

struct KlLogitsGradientParams {
  Temperature temperature;
  LossGradient upstream;
  const float* saved;
  bool has_mask, needs_grad_p;
};

// The gradient of logits / temperature is p * (log(p / q) - KL) for p's, and q - p for q's.
template <class P, class Q>
struct KlLogitsGradient : KlLogitsGradientParams {
  using Inputs = Types<P, Q>;
  using Outputs = Types<P, Q>;
  struct Row : MaskedRow {
    Real max_p, max_q, factor_p, factor_q, mean_gap;
  };

  VC_INLINE Row row(RowIndex index) const {
    const Real grad = row_factor(upstream, index, temperature.inverse_temperature.get());
    return row_from(fetch_fields<KlSaved>(saved, index), was_skipped<KlSaved>(has_mask, saved, index), grad);
  }

  // `grad` multiplies the derivative with respect to logits / temperature.
  static VC_INLINE Row row_from(const KlSaved& kl, bool skipped, Real grad) {
    grad += (kl.sum_p + kl.sum_q) * 0.0f;  // if either side has no softmax, neither has a gradient
    return {{skipped, kl.row_status}, kl.max_p, kl.max_q, grad / kl.sum_p, grad / kl.sum_q, kl.mean_gap};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[2][N], Real (&grad)[2][N]) const {
    Real p[N];
    VC_EACH(i, N) {
      p[i] = exp2((logits[0][i] - row.max_p) * temperature.rate.get());
      grad[0][i] = p[i] * row.factor_p;
      grad[1][i] = exp2((logits[1][i] - row.max_q) * temperature.rate.get()) * row.factor_q - grad[0][i];
    }
    if (!needs_grad_p) return;
    VC_EACH(i, N) {
      const Real gap = (logits[0][i] - row.max_p) - (logits[1][i] - row.max_q) - row.mean_gap;
      grad[0][i] *= select(p[i] == 0.0f, splat(0.0f), gap * temperature.inverse_temperature.get());
    }
  }
};

}  // namespace vc
