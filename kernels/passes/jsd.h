// beta * KL(p || m) + (1 - beta) * KL(q || m) with m = beta * p + (1 - beta) * q, from the logits of p and q,
// and the gradients of both. beta is strictly between 0 and 1, unless it is scheduled: then Python cannot
// know that it is 0 or 1, where the mixture is one of the sides and the loss is the other's KL from it.
//
// The mixture needs both softmaxes, so this is a second read of the logits, after that of kl_logits.h.
#pragma once

#include "passes/kl_state.h"

namespace vc {

struct Mixture {
  Temperature temperature;
  const float* kl_logits_saved;
  bool has_mask;
  Option share_p, share_q;  // beta and 1 - beta, rounded so that they add up to 1, and equal rows give just 0
  Option lowest_logit;      // relative to the maximum: it has weight 0, and keeps the logarithms finite

  VC_INLINE bool is_one_side() const { return kScheduled && (share_p.get() == 0 || share_q.get() == 0); }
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

// `compare`, where the mixture is one of the sides. A ratio then has no bound.
template <int N>
VC_INLINE void compare_sides(const Mixture& mixture, const JsdRow& row, const Real (&logits)[2][N],
                             Real (&probability)[2][N], Real (&ratio)[2][N]) {
  const Real rate = splat(mixture.temperature.rate.get());
  VC_EACH(k, 2) {
    VC_EACH(i, N) {
      const Real own = logits[k][i] - row.max[k], other = logits[1 - k][i] - row.max[1 - k];
      // As in kl_logits.h, a logit of -inf on the other side counts even where this side's weight underflows.
      const auto unmatched = (logits[1 - k][i] == -kInf) & (logits[k][i] > kMasked);
      const Real p = exp2(fma(own, rate, row.minus_log2_sum[k]));
      probability[k][i] = select(unmatched & (p == 0.0f), splat(0x1p-126f), p);
      const Real gap = fma(own - other, rate, row.minus_log2_sum[k] - row.minus_log2_sum[1 - k]);
      ratio[k][i] = select(probability[k][i] == 0.0f, splat(0.0f), gap);
    }
  }
}

// The probability of each side, and log2 of its ratio to the mixture. The mixture is formed relative to the
// larger side, where it cannot underflow and its logarithm is small enough to be accurate.
template <int N>
VC_INLINE void compare(const Mixture& mixture, const JsdRow& row, const Real (&logits)[2][N],
                       Real (&probability)[2][N], Real (&ratio)[2][N]) {
  if (mixture.is_one_side()) return compare_sides(mixture, row, logits, probability, ratio);
  const Real zero = splat(0.0f), one = splat(1.0f);
  VC_EACH(i, N) {
    Real logs[2];
    VC_EACH(k, 2) {
      const Real shifted = larger(splat(mixture.lowest_logit.get()), logits[k][i] - row.max[k]);
      logs[k] = fma(shifted, splat(mixture.temperature.rate.get()), row.minus_log2_sum[k]);
    }
    const Real gap = logs[0] - logs[1], lower = exp2(-abs(gap)), top = exp2(larger(logs[0], logs[1]));
    const Real relative[2] = {select(gap > 0.0f, one, lower), select(gap > 0.0f, lower, one)};
    const Real mixed =
        normal_log2(fma(relative[0], splat(mixture.share_p.get()), relative[1] * mixture.share_q.get()));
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
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[2][N], const Place&) const {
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
    const float share_p = mixture.share_p.get(), share_q = mixture.share_q.get();
    Real bits = state.divergence[0] * share_p + state.divergence[1] * share_q;
    if (mixture.is_one_side()) bits = share_p == 0 ? state.divergence[0] : state.divergence[1];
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
        row_factor(upstream, index, mixture.temperature.inverse_temperature.get()) * jsd.row_status * kLn2;
    const auto factor = [&](const Option& share)
                            VC_LAMBDA { return mixture.is_one_side() ? grad : grad * share.get(); };
    return {jsd_row(mixture, index),
            {jsd.divergence[0], jsd.divergence[1]},
            {factor(mixture.share_p), factor(mixture.share_q)}};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[2][N], Real (&grad)[2][N]) const {
    Real probability[2][N], ratio[2][N];
    compare(mixture, row, logits, probability, ratio);
    VC_EACH(k, 2)
      VC_EACH(i, N) grad[k][i] = probability[k][i] * (ratio[k][i] - row.divergence[k]) * row.factor[k];
    if (!mixture.is_one_side()) return;
    // For the side that is the mixture, it is its probability less the other's.
    VC_EACH(k, 2) {
      if ((k ? mixture.share_p : mixture.share_q).get() != 0) continue;
      VC_EACH(i, N) grad[k][i] = (probability[k][i] - probability[1 - k][i]) * (row.factor[k] * kLog2e);
    }
  }
};

}  // namespace vc
