// Cross-entropy of logits against labels, and its gradient.
//
// With smoothing s over V classes, the target is t = (1 - s) * onehot(label) + s / V. With lse the logsumexp,
//
//     loss = lse - (1 - s) * logits[label] - s * mean(logits) + z_loss * lse^2
//     dloss / dlogits = softmax(logits) * (1 + 2 * z_loss * lse) - t
#pragma once

#include "passes/label.h"

namespace vc {

struct CrossEntropyState {
  MaxSum others;
  Real logit_sum, classes;  // only with smoothing: the sum of the others' logit - max, and how many they are
  Label label;
  Real active_ranks;

  // `logit_sum`, once the maximum has risen to `next`.
  VC_INLINE Real logit_sum_below(Real next) const {
    return select(classes == 0.0f, splat(0.0f), fma(classes, others.max - next, logit_sum));
  }

  VC_INLINE Normaliser softmax() const {
    Real unused;
    return Normaliser::of(others, label, kLog2e, unused).checked();
  }
};

struct CrossEntropyParams {
  Labels labels;
  Averaging averaging;
  Option label_smoothing, z_loss;
  float vocab_ranks;
};

template <class X>
struct CrossEntropy : CrossEntropyParams {
  using Inputs = Types<X>;
  using Row = LabelledRow;
  using State = CrossEntropyState;
  // Backward needs only the softmax. With few classes, the whole state would cost as much as the logits.
  using Saved = Normaliser;  // the excess is NaN after a fault
  static constexpr int kValues = 1;

  VC_INLINE Row row(RowIndex index) const { return labelled_row(labels, index); }
  VC_INLINE float rate() const { return kLog2e; }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return {MaxSum::empty(), Real{}, Real{}, Label{}, Real{}}; }

  template <int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[1][N], const Place& place) const {
    Real weight[N];
    absorb(state, row, logits, place, weight);
  }

  template <int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[1][N], const Place& place,
                        Real (&weight)[N]) const {
    Real others[N];
    const Element label = leave_out_label(row, place, logits[0], others);
    if (label_smoothing.get() != 0) {
      const Real next = state.others.max_with(others);
      const auto below = [&](int i) VC_LAMBDA {
        return select(place.exists(i) & !label.is(i), others[i] - next, splat(0.0f));
      };
      state.logit_sum = state.logit_sum_below(next) + sum_of<N>(below);
      state.classes += place.size() - select(label.is_any(), splat(1.0f), splat(0.0f));
    }
    state.others.absorb(others, kLog2e, weight);
  }

  VC_INLINE void add_label_logit(State& state, Real logit) const { state.label = {logit, splat(1.0f)}; }

  VC_INLINE State merge(const State& a, const State& b) const {
    const MaxSum others = MaxSum::merge(a.others, b.others, kLog2e);
    const Real logit_sum = a.logit_sum_below(others.max) + b.logit_sum_below(others.max);
    return {others, logit_sum, a.classes + b.classes, a.label + b.label, a.active_ranks + b.active_ranks};
  }

  VC_INLINE Real row_status(const State& state) const {
    return state.label.checked(status_of(state.active_ranks, vocab_ranks));
  }

  VC_INLINE void finish(const State& state, Real (&loss)[1]) const {
    const Normaliser softmax = state.softmax();
    const float smoothing = label_smoothing.get(), z = z_loss.get();
    const Real log_sum = softmax.log_sum(), lse = softmax.max + log_sum;
    Real expected = state.label.logit - softmax.max;
    if (smoothing != 0) {
      const Real mean = (state.logit_sum_below(softmax.max) + expected) / (state.classes + 1.0f);
      expected = (1 - smoothing) * expected + smoothing * mean;
    }
    loss[0] = log_sum - expected;
    if (z != 0) loss[0] += z * lse * lse;
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    const Normaliser softmax = state.softmax();
    return {softmax.max, if_row_counts(row_status, softmax.excess)};
  }
};

struct CrossEntropyGradientParams {
  Labels labels;
  LossGradient upstream;
  const float* saved;
  Scalar classes;  // of all shards together; only read with smoothing
  Option label_smoothing, z_loss;
};

template <class X>
struct CrossEntropyGradient : CrossEntropyGradientParams {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row : LabelledRow {
    Real max, factor, offset;
    Real label_grad;  // -grad * (1 - smoothing), plus `factor` if is_plain()
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto softmax = fetch_fields<Normaliser>(saved, index);
    const float smoothing = label_smoothing.get(), z = z_loss.get();
    const Real grad = row_factor(upstream, index), per_weight = fast_divide(grad, softmax.sum());
    Row row{labelled_row(labels, index), softmax.max, per_weight, Real{}, Real{}};
    row.label_grad = is_plain() ? -softmax.excess * per_weight : grad * (smoothing - 1);
    if (z != 0) row.factor *= 1.0f + (2 * z) * (softmax.max + softmax.log_sum());
    if (smoothing != 0) row.offset = grad * -smoothing / classes.get();
    return row;
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[1][N], Real (&grad_logits)[1][N]) const {
    VC_EACH(i, N) grad_logits[0][i] = fma(exp2((logits[0][i] - row.max) * kLog2e), row.factor, row.offset);
  }

  // In a confident row `grad` equals `factor`, so their difference is exactly 0.
  VC_INLINE Real at_label(const Row& row, Real grad) const {
    return (grad - (is_plain() ? row.factor : Real{})) + row.label_grad;
  }

 private:
  // Only then is the label's gradient about the others' sum, and not about one of these options.
  VC_INLINE bool is_plain() const { return label_smoothing.get() == 0 && z_loss.get() == 0; }
};

}  // namespace vc
