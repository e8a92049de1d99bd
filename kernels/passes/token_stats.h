// The label's log-probability, the entropy and the logsumexp of a row of logits, and their joint gradient.
#pragma once

#include "passes/loss.h"

namespace vc {

// log2 of a weight, raised to where the weight is still 0, so that their product is 0 for -inf too.
VC_INLINE Real finite(Real log2_weight) { return larger(splat(-200.0f), log2_weight); }

struct TokenStatsState {
  MaxSum softmax;
  Real moment;  // the sum of weight * log2(weight)
  Label label;
  Real active_ranks;

  // `moment`, once the maximum has risen to `next`.
  VC_INLINE Real moment_below(Real next, float rate) const {
    return softmax.decay(next, rate) * fma(softmax.sum, finite((softmax.max - next) * rate), moment);
  }
};

struct TokenStatsSaved {
  Real max, sum, moment;  // the sum is NaN after a fault
};

struct TokenStatsParams {
  Labels labels;
  Temperature temperature;
  float vocab_ranks;
};

template <class X>
struct TokenStats : TokenStatsParams {
  using Inputs = Types<X>;
  using Row = LabelledRow;
  using State = TokenStatsState;
  using Saved = TokenStatsSaved;
  static constexpr int kValues = 3;

  VC_INLINE Row row(RowIndex index) const { return labelled_row(labels, index); }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return {MaxSum::empty(), Real{}, Label{}, Real{}}; }

  template <int N>
  VC_INLINE void absorb(State& state, const Row&, const Real (&logits)[1][N], Real) const {
    const float rate = temperature.rate;
    const Real next = state.softmax.max_with(logits[0]);
    Real weight[N], log2_weight[N];
    VC_EACH(i, N) log2_weight[i] = (logits[0][i] - next) * rate, weight[i] = exp2(log2_weight[i]);
    const Real moment = dot<N>(weight, [&](int i) VC_LAMBDA { return finite(log2_weight[i]); });
    state.moment = state.moment_below(next, rate) + moment;
    state.softmax.add(next, weight, rate);
  }

  VC_INLINE void add_label_logit(State& state, Real logit) const { state.label = {logit, splat(1.0f)}; }

  VC_INLINE State merge(const State& a, const State& b) const {
    const float rate = temperature.rate;
    const MaxSum softmax = MaxSum::merge(a.softmax, b.softmax, rate);
    const Real moment = a.moment_below(softmax.max, rate) + b.moment_below(softmax.max, rate);
    return {softmax, moment, a.label + b.label, a.active_ranks + b.active_ranks};
  }

  VC_INLINE Real row_status(const State& state) const {
    return state.label.checked(status_of(state.active_ranks, vocab_ranks));
  }

  VC_INLINE void finish(const State& state, Real (&value)[3]) const {
    auto& [logprob, entropy, logsumexp] = value;
    const Real sum = state.softmax.normaliser(), log_sum = log(sum), max = state.softmax.max;
    logprob = (state.label.logit - max) * temperature.inverse_temperature - log_sum;
    entropy = log_sum - kLn2 * (state.moment / sum);
    logsumexp = fma(max, splat(temperature.inverse_temperature), log(state.softmax.sum));
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    return {state.softmax.max, if_row_counts(row_status, state.softmax.normaliser()), state.moment};
  }
};

struct TokenStatsGradientParams {
  Labels labels;
  Temperature temperature;
  PerRow grad_logprob, grad_entropy, grad_logsumexp;
  const float* saved;
};

// With p the softmax, the gradient of logits / temperature is
//
//     grad_logprob * (onehot(label) - p) - grad_entropy * p * (log p + entropy) + grad_logsumexp * p
//
// Apart from the label's term, that is weight * (slope * log2(weight) + offset).
template <class X>
struct TokenStatsGradient : TokenStatsGradientParams {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row : LabelledRow {
    Real max, slope, offset;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto stats = fetch_fields<TokenStatsSaved>(saved, index);
    const auto scaled = [&](const PerRow& grad)
                            VC_LAMBDA { return fetch(grad, index) * temperature.inverse_temperature; };
    const Real inverse_sum = 1.0f / stats.sum, label_grad = scaled(grad_logprob);
    const Real slope = scaled(grad_entropy) * -kLn2 * inverse_sum;
    const Real offset = (scaled(grad_logsumexp) - label_grad - slope * stats.moment) * inverse_sum;
    Row row{labelled_row(labels, index), stats.max, slope, offset};
    row.label_grad = label_grad;
    return row;
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[1][N], Real (&grad_logits)[1][N]) const {
    VC_EACH(i, N) {
      const Real log2_weight = (logits[0][i] - row.max) * temperature.rate;
      grad_logits[0][i] = exp2(log2_weight) * fma(finite(log2_weight), row.slope, row.offset);
    }
  }
};

}  // namespace vc
