// beta * KL(p || m) + (1 - beta) * KL(q || m) with m = beta * p + (1 - beta) * q, from the logits of p and q,
// and the gradients of both. beta is strictly between 0 and 1.
//
// The mixture needs both softmaxes, so this is a second read of the logits, after that of kl_logits.h.
#pragma once

#include "passes/kl_state.h"

namespace vc {

struct Mixture {
  Temperature temperature;
  const float* kl_logits_saved;
  bool has_mask;
  float share_p, share_q;  // beta and 1 - beta, rounded so that they add up to 1, and equal rows give just 0
  float lowest_logit;      // relative to the maximum: it has weight 0, and keeps the logarithms finite
};

struct JsdRow : MaskedRow {
  Real max[2], minus_log2_sum[2];
};

VC_INLINE JsdRow jsd_row(const Mixture& mixture, RowIndex index) {
  const auto kl = fetch_fields<KlSaved>(mixture.kl_logits_saved, index);
  return {{was_skipped<KlSaved>(mixture.has_mask, mixture.kl_logits_saved, index), kl.row_status},
          {kl.max_p, kl.max_q},
          {log(kl.sum_p) * -kLog2e, log(kl.sum_q) * -kLog2e}};
}

// The probability of each side, and log2 of its ratio to the mixture. The mixture is formed relative to the
// larger side, where it cannot underflow and its logarithm is small enough to be accurate.
template <int N>
VC_INLINE void compare(const Mixture& mixture, const JsdRow& row, const Real (&logits)[2][N],
                       Real (&probability)[2][N], Real (&ratio)[2][N]) {
  const Real zero = splat(0.0f), one = splat(1.0f);
  VC_EACH(i, N) {
    Real logs[2];
    VC_EACH(k, 2) {
      const Real shifted = larger(splat(mixture.lowest_logit), logits[k][i] - row.max[k]);
      logs[k] = fma(shifted, splat(mixture.temperature.rate), row.minus_log2_sum[k]);
    }
    const Real gap = logs[0] - logs[1], lower = exp2(-abs(gap)), top = exp2(larger(logs[0], logs[1]));
    const Real relative[2] = {select(gap > 0.0f, one, lower), select(gap > 0.0f, lower, one)};
    const Real mixed = normal_log2(fma(relative[0], splat(mixture.share_p), relative[1] * mixture.share_q));
    VC_EACH(k, 2) probability[k][i] = top * relative[k], ratio[k][i] = smaller(zero, k ? -gap : gap) - mixed;
  }
}

struct JsdState {
  Real divergence[2];  // KL(p || m) and KL(q || m), in bits
  Real active_ranks;
};

struct JsdSaved {
  Real divergence[2], row_status;
};

struct JsdParams {
  Mixture mixture;
  Averaging averaging;
  float vocab_ranks;
};

template <class P, class Q>
struct Jsd : JsdParams {
  using Inputs = Types<P, Q>;
  using Row = JsdRow;
  using State = JsdState;
  using Saved = JsdSaved;
  static constexpr int kValues = 1;

  VC_INLINE Row row(RowIndex index) const { return jsd_row(mixture, index); }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return State(); }

  template <int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[2][N], Real) const {
    Real probability[2][N], ratio[2][N];
    compare(mixture, row, logits, probability, ratio);
    VC_EACH(k, 2) state.divergence[k] += dot<N>(probability[k], [&](int i) VC_LAMBDA { return ratio[k][i]; });
  }

  VC_INLINE State merge(const State& a, const State& b) const {
    return {{a.divergence[0] + b.divergence[0], a.divergence[1] + b.divergence[1]},
            a.active_ranks + b.active_ranks};
  }

  VC_INLINE Real row_status(const State& state) const { return status_of(state.active_ranks, vocab_ranks); }

  VC_INLINE void finish(const State& state, Real (&loss)[1]) const {
    const Real bits = state.divergence[0] * mixture.share_p + state.divergence[1] * mixture.share_q;
    loss[0] = non_negative(bits * kLn2);
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    return {{state.divergence[0], state.divergence[1]}, row_status};
  }
};

struct JsdGradientParams {
  Mixture mixture;
  LossGradient upstream;
  const float* saved;
};

// The gradient of p's logits / temperature is beta * p * (log(p / m) - KL(p || m)), and the like for q's.
template <class P, class Q>
struct JsdGradient : JsdGradientParams {
  using Inputs = Types<P, Q>;
  using Outputs = Types<P, Q>;
  struct Row : JsdRow {
    Real divergence[2], factor[2];
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto jsd = fetch_fields<JsdSaved>(saved, index);
    const Real grad =
        row_factor(upstream, index, mixture.temperature.inverse_temperature) * jsd.row_status * kLn2;
    return {jsd_row(mixture, index),
            {jsd.divergence[0], jsd.divergence[1]},
            {grad * mixture.share_p, grad * mixture.share_q}};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[2][N], Real (&grad)[2][N]) const {
    Real probability[2][N], ratio[2][N];
    compare(mixture, row, logits, probability, ratio);
    VC_EACH(k, 2)
      VC_EACH(i, N) grad[k][i] = probability[k][i] * (ratio[k][i] - row.divergence[k]) * row.factor[k];
  }
};

}  // namespace vc
