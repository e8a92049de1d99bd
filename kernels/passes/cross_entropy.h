// Cross-entropy of logits against labels, and its gradient.
//
// With smoothing s over V classes, the target is t = (1 - s) * onehot(label) + s / V. So
//
//     loss = -sum(t * log_softmax(logits)) = logsumexp(logits) - (1 - s) * logits[label] - s * mean(logits)
//     dloss / dlogits = softmax(logits) - t
#pragma once

#include "passes/loss.h"

namespace vc {

struct CrossEntropyState {
  MaxSum softmax;
  Real logit_sum, classes;  // only with smoothing: the sum of logit - max, and how many terms it has
  Label label;
  Real active_ranks;

  // `logit_sum`, once the maximum has risen to `next`.
  VC_INLINE Real logit_sum_below(Real next) const {
    return select(classes == 0.0f, splat(0.0f), fma(classes, softmax.max - next, logit_sum));
  }
};

// Backward needs only the softmax. With few classes, the whole state would cost as much as the logits.
struct CrossEntropySaved {
  Real max, sum;  // the sum is NaN after a fault
};

struct CrossEntropyParams {
  Labels labels;
  Averaging averaging;
  float label_smoothing;
  float vocab_ranks;
};

template <class X>
struct CrossEntropy : CrossEntropyParams {
  using Inputs = Types<X>;
  using Row = LabelledRow;
  using State = CrossEntropyState;
  using Saved = CrossEntropySaved;
  static constexpr int kValues = 1;

  VC_INLINE Row row(RowIndex index) const { return labelled_row(labels, index); }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return {MaxSum::empty(), Real{}, Real{}, Label{}, Real{}}; }

  template <int N>
  VC_INLINE void absorb(State& state, const Row&, const Real (&logits)[1][N], Real count) const {
    if (label_smoothing != 0) {
      const Real next = state.softmax.max_with(logits[0]);
      const auto below = [&](int i)
                             VC_LAMBDA { return select(count > float(i), logits[0][i] - next, splat(0.0f)); };
      state.logit_sum = state.logit_sum_below(next) + sum_of<N>(below);
      state.classes += count;
    }
    state.softmax.absorb(logits[0], kLog2e);
  }

  VC_INLINE void add_label_logit(State& state, Real logit) const { state.label = {logit, splat(1.0f)}; }

  VC_INLINE State merge(const State& a, const State& b) const {
    const MaxSum softmax = MaxSum::merge(a.softmax, b.softmax, kLog2e);
    const Real logit_sum = a.logit_sum_below(softmax.max) + b.logit_sum_below(softmax.max);
    return {softmax, logit_sum, a.classes + b.classes, a.label + b.label, a.active_ranks + b.active_ranks};
  }

  VC_INLINE Real row_status(const State& state) const {
    return state.label.checked(status_of(state.active_ranks, vocab_ranks));
  }

  VC_INLINE void finish(const State& state, Real (&loss)[1]) const {
    Real expected = state.label.logit - state.softmax.max;
    if (label_smoothing != 0) {
      expected = (1 - label_smoothing) * expected + label_smoothing * (state.logit_sum / state.classes);
    }
    loss[0] = log(state.softmax.normaliser()) - expected;
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    return {state.softmax.max, if_row_counts(row_status, state.softmax.normaliser())};
  }
};

struct CrossEntropyGradientParams {
  Labels labels;
  LossGradient upstream;
  const float* saved;
  Scalar classes;  // of all shards together; only read with smoothing
  float label_smoothing;
};

template <class X>
struct CrossEntropyGradient : CrossEntropyGradientParams {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row : LabelledRow {
    Real max, factor, offset;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto softmax = fetch_fields<CrossEntropySaved>(saved, index);
    const Real grad = row_factor(upstream, index);
    Row row{labelled_row(labels, index), softmax.max, fast_divide(grad, softmax.sum), Real{}};
    row.label_grad = grad * (label_smoothing - 1);
    if (label_smoothing != 0) row.offset = grad * -label_smoothing / classes.get();
    return row;
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[1][N], Real (&grad_logits)[1][N]) const {
    VC_EACH(i, N) grad_logits[0][i] = fma(exp2((logits[0][i] - row.max) * kLog2e), row.factor, row.offset);
  }
};

}  // namespace vc
