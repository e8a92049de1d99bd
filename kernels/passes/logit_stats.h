// The statistics of a row of logits / temperature, and their joint gradient: the label's log-probability, the
// entropy, the logsumexp and the argmax.
#pragma once

#include "passes/argmax.h"
#include "passes/label.h"

namespace vc {

// log2 of a weight, raised to where the weight is still 0, so that their product is 0 for -inf too.
VC_INLINE Real finite(Real log2_weight) { return larger(splat(-200.0f), log2_weight); }

struct LogitStatsState {
  MaxSum others;  // all classes but the label
  Real moment;    // the sum of their weight * log2(weight)
  Argmax argmax;
  Label label;
  Real active_ranks;

  // `moment`, once the maximum has risen to `next`.
  VC_INLINE Real moment_below(Real next, float rate) const {
    return others.decay(next, rate) * fma(others.sum, finite((others.max - next) * rate), moment);
  }
};

struct LogitStatsSaved {
  Normaliser softmax;  // the excess is NaN after a fault
  Real moment;         // with the label's term
  Real row_status;
};

struct LogitStatsParams {
  Labels labels;
  RowMask rows;
  Temperature temperature;
  float vocab_ranks;
  bool wants_argmax;
};

VC_INLINE LabelledRow row_with_any_label(const Labels& labels, RowIndex index) {
  return labels.labels.given() ? labelled_row(labels, index) : LabelledRow{{false, splat(1.0f)}, -1};
}

template <class X>
struct LogitStats : LogitStatsParams {
  using Inputs = Types<X>;
  using Row = LabelledRow;
  using State = LogitStatsState;
  using Saved = LogitStatsSaved;
  static constexpr int kValues = 4;

  VC_INLINE Row row(RowIndex index) const {
    const LabelledRow labelled = row_with_any_label(labels, index);
    const MaskedRow masked = masked_row(rows, index);
    return {{labelled.skipped || masked.skipped, labelled.active * masked.active},
            masked.skipped ? -1 : labelled.label_column};
  }

  VC_INLINE float rate() const { return temperature.rate.get(); }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return {MaxSum::empty(), Real{}, Argmax::empty(), Label{}, Real{}}; }

  template <int Inputs, int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[Inputs][N],
                        const Place& place) const {
    Real weight[N];
    absorb(state, row, logits, place, weight);
  }

  template <int Inputs, int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[Inputs][N], const Place& place,
                        Real (&weight)[N]) const {
    if (wants_argmax) state.argmax.absorb(logits[0], place, labels.vocab_start);
    Real others[N], log2_weight[N];
    leave_out_label(row, place, logits[0], others);
    const float rate = temperature.rate.get();
    const Real next = state.others.max_with(others);
    VC_EACH(i, N) log2_weight[i] = (others[i] - next) * rate, weight[i] = exp2(log2_weight[i]);
    const Real moment = dot<N>(weight, [&](int i) VC_LAMBDA { return finite(log2_weight[i]); });
    state.moment = state.moment_below(next, rate) + moment;
    state.others.add(next, weight, rate);
  }

  VC_INLINE void add_label_logit(State& state, Real logit) const { state.label = {logit, splat(1.0f)}; }

  VC_INLINE State merge(const State& a, const State& b) const {
    const float rate = temperature.rate.get();
    const MaxSum others = MaxSum::merge(a.others, b.others, rate);
    const Real moment = a.moment_below(others.max, rate) + b.moment_below(others.max, rate);
    return {others, moment, Argmax::merge(a.argmax, b.argmax), a.label + b.label,
            a.active_ranks + b.active_ranks};
  }

  VC_INLINE Real row_status(const State& state) const {
    const Real status = status_of(state.active_ranks, vocab_ranks);
    return labels.labels.given() ? state.label.checked(status) : status;
  }

  // A row that does not count gives 0 for every value, so the argmax is counted from 1.
  VC_INLINE void finish(const State& state, Real (&value)[4]) const {
    auto& [logprob, entropy, logsumexp, argmax_plus_one] = value;
    const Saved whole = with_label(state);
    const Normaliser softmax = whole.softmax.checked();
    const float inverse_temperature = temperature.inverse_temperature.get();
    const Real log_sum = whole.softmax.log_sum(), checked_log_sum = log_sum + softmax.excess * 0.0f;
    logprob = (state.label.logit - softmax.max) * inverse_temperature - checked_log_sum;
    entropy = checked_log_sum - kLn2 * (whole.moment / softmax.sum());
    logsumexp = fma(softmax.max, splat(inverse_temperature), log_sum);
    argmax_plus_one = state.argmax.id + 1.0f;
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    const Saved whole = with_label(state);
    const Real excess = if_row_counts(row_status, whole.softmax.checked().excess);
    return {{whole.softmax.max, excess}, whole.moment, row_status};
  }

 private:
  VC_INLINE Saved with_label(const State& state) const {
    const float rate = temperature.rate.get();
    Real log2_weight;
    const auto softmax = Normaliser::of(state.others, state.label, rate, log2_weight);
    return {softmax, fma(exp2(log2_weight), finite(log2_weight), state.moment_below(softmax.max, rate)),
            Real{}};
  }
};

// The gradient of a statistic that the call does not return is left out.
struct LogitStatsGradientParams {
  Labels labels;
  Temperature temperature;
  PerRow grad_logprob, grad_entropy, grad_logsumexp;
  const float* saved;
  bool has_mask;
};

// With p the softmax, the gradient of logits / temperature is
//
//     grad_logprob * (onehot(label) - p) - grad_entropy * p * (log p + entropy) + grad_logsumexp * p
//
// Apart from the label's term, that is weight * (slope * log2(weight) + offset).
template <class X>
struct LogitStatsGradient : LogitStatsGradientParams {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row : LabelledRow {
    Real max, slope, offset;
    Real label_share, label_rest;  // grad_logprob / sum, and what grad_logprob exceeds that by
  };

  VC_INLINE Row row(RowIndex index) const {
    return row_from(fetch_fields<LogitStatsSaved>(saved, index),
                    was_skipped<LogitStatsSaved>(has_mask, saved, index), index);
  }

  VC_INLINE Row row_from(const LogitStatsSaved& stats, bool skipped, RowIndex index) const {
    const auto scaled = [&](const PerRow& grad) VC_LAMBDA {
      // Something is loaded either way: behind a branch, each load would wait for the one before it.
      const Real loaded = fetch(grad.data ? grad.data : saved, index, grad.stride);
      return grad.data ? loaded * temperature.inverse_temperature.get() : Real{};
    };
    const Real inverse_sum = 1.0f / stats.softmax.sum(), label_share = scaled(grad_logprob) * inverse_sum;
    const Real slope = scaled(grad_entropy) * -kLn2 * inverse_sum;
    const Real offset = (scaled(grad_logsumexp) - slope * stats.moment) * inverse_sum - label_share;
    Row row{row_with_any_label(labels, index), stats.softmax.max, slope, offset, label_share,
            label_share * stats.softmax.excess};
    row.skipped |= skipped;
    return row;
  }

  template <int Inputs, int Outputs, int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[Inputs][N], Real (&grad)[Outputs][N]) const {
    VC_EACH(i, N) {
      const Real log2_weight = (logits[0][i] - row.max) * temperature.rate.get();
      grad[0][i] = exp2(log2_weight) * fma(finite(log2_weight), row.slope, row.offset);
    }
  }

  // In a confident row the first sum is exactly 0.
  VC_INLINE Real at_label(const Row& row, Real grad) const {
    return (grad + row.label_share) + row.label_rest;
  }
};

}  // namespace vc
