// The label's log-probability, the entropy and the logsumexp of a row of logits, and their joint gradient.
#pragma once

#include "states/class_loss.h"

namespace vc {

// log2 of a weight, raised to where the weight is still 0, so that their product is 0 for -inf too.
VC_DEVICE Real finite(Real log2_weight) { return larger(splat(-200.0f), log2_weight); }

struct TokenState {
  MaxSum softmax;
  Real moment;  // the sum of weight * log2(weight)
  Label label;

  VC_DEVICE Real moment_below(Real next, float rate) const {
    return softmax.decay(next, rate) * fma(softmax.sum, finite((softmax.max - next) * rate), moment);
  }
};

template <class X>
struct TokenStats : ClassLoss {
  using Inputs = Types<X>;
  using State = TokenState;
  using Row = CountedRow;
  using ClassLoss::ClassLoss;
  static constexpr int kValues = 4;

  VC_DEVICE Row row(RowIndex index) const { return labelled_row(index); }
  VC_DEVICE State identity() const { return {MaxSum::empty(), Real{}, Label{}}; }

  template <int N>
  VC_DEVICE void absorb(State& state, const Row&, const Real (&x)[1][N], Real) const {
    const Real next = state.softmax.max_with(x[0]);
    Real weight[N], log2_weight[N];
    VC_EACH(i, N) log2_weight[i] = (x[0][i] - next) * rate, weight[i] = exp2(log2_weight[i]);
    const Real moment = dot<N>(weight, [&](int i) VC_LAMBDA { return finite(log2_weight[i]); });
    state.moment = state.moment_below(next, rate) + moment;
    state.softmax.add(next, weight, rate);
  }

  VC_DEVICE void close(State& state, const Row& row, Real picked) const {
    state.label = Label::of(row, picked);
  }

  VC_DEVICE State merge(const State& a, const State& b) const {
    const MaxSum softmax = MaxSum::merge(a.softmax, b.softmax, rate);
    return {softmax, a.moment_below(softmax.max, rate) + b.moment_below(softmax.max, rate),
            a.label + b.label};
  }

  VC_DEVICE void finish(const State& state, Real (&value)[4]) const {
    const Real sum = state.softmax.normaliser(), log_sum = log(sum), max = state.softmax.max;
    value[3] = counted(state.label.valid_counts());
    value[0] = if_counted(value[3], (state.label.logit - max) * inverse_temperature - log_sum);
    value[1] = if_counted(value[3], log_sum - kLn2 * (state.moment / sum));
    value[2] = if_counted(value[3], fma(max, splat(inverse_temperature), log(state.softmax.sum)));
  }
};

// With p the softmax, and g the upstream gradients, which lie as [rows, 3]:
// g_logprob * (label - p) - g_entropy * p * (log p + entropy) + g_logsumexp * p
template <class X>
struct TokenStatsGradient : ClassLoss {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  using ClassLoss::ClassLoss;
  struct Row : ClassRow {
    Real max, slope, offset;
  };

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<TokenState>(states[0], index);
    const Real valid = counted(state.label.valid_counts()), inverse_sum = 1.0f / state.softmax.normaliser();
    const Real of_logprob = scale(index, valid, 0), slope = scale(index, valid, 1) * -kLn2 * inverse_sum;
    const Real offset = (scale(index, valid, 2) - of_logprob - slope * state.moment) * inverse_sum;
    Row row{labelled_row(index), state.softmax.max, slope, offset};
    row.bonus = of_logprob;
    return row;
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[1][N], Real (&gradient)[1][N]) const {
    VC_EACH(i, N) {
      const Real log2_weight = (x[0][i] - row.max) * rate;
      gradient[0][i] = exp2(log2_weight) * fma(finite(log2_weight), row.slope, row.offset);
    }
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::TokenStats<vc::VC_TYPE0>)
VC_MAP(gradient, vc::TokenStatsGradient<vc::VC_TYPE0>)
