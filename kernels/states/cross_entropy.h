// Cross-entropy of logits against labels, and its gradient. Own option: the label smoothing.
#pragma once

#include "states/class_loss.h"

namespace vc {

struct CrossEntropyState {
  MaxSum softmax;
  Real total, columns;  // with smoothing: the sum of x - max, and how many terms it has
  Label label;
  static constexpr int kBriefFields = 2;

  VC_DEVICE Real total_below(Real next) const {
    return select(columns == 0.0f, splat(0.0f), fma(columns, softmax.max - next, total));
  }
};

template <class X>
struct CrossEntropy : ClassLoss {
  using Inputs = Types<X>;
  using State = CrossEntropyState;
  using Row = CountedRow;
  static constexpr int kValues = 2;

  float smoothing;

  explicit CrossEntropy(const vc_call& call) : ClassLoss(call), smoothing(call.options[1]) {}

  VC_DEVICE Row row(RowIndex index) const { return labelled_row(index); }
  VC_DEVICE State identity() const { return {MaxSum::empty(), Real{}, Real{}, Label{}}; }

  template <int N>
  VC_DEVICE void absorb(State& state, const Row&, const Real (&x)[1][N], Real count) const {
    if (smoothing != 0) {
      const Real next = state.softmax.max_with(x[0]);
      const auto below = [&](int i)
                             VC_LAMBDA { return select(count > float(i), x[0][i] - next, splat(0.0f)); };
      state.total = state.total_below(next) + sum_of<N>(below);
      state.columns += count;
    }
    state.softmax.absorb(x[0], rate);
  }

  VC_DEVICE void close(State& state, const Row& row, Real picked) const {
    state.label = Label::of(row, picked);
  }

  VC_DEVICE State merge(const State& a, const State& b) const {
    const MaxSum softmax = MaxSum::merge(a.softmax, b.softmax, rate);
    const Real total = a.total_below(softmax.max) + b.total_below(softmax.max);
    return {softmax, total, a.columns + b.columns, a.label + b.label};
  }

  VC_DEVICE void finish(const State& state, Real (&value)[2]) const {
    Real expected = state.label.logit - state.softmax.max;
    if (smoothing != 0) expected = (1 - smoothing) * expected + smoothing * (state.total / state.columns);
    value[1] = counted(state.label.valid_counts());
    value[0] = if_counted(value[1], log(state.softmax.normaliser()) - expected);
  }
};

// upstream * (softmax - the smoothed label)
template <class X>
struct CrossEntropyGradient : ClassLoss {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row : ClassRow {
    Real max, factor, offset;
  };

  float smoothing;

  explicit CrossEntropyGradient(const vc_call& call) : ClassLoss(call), smoothing(call.options[1]) {}

  VC_DEVICE Row row(RowIndex index) const {
    const CountedRow labelled = labelled_row(index);
    const CrossEntropyState state = states[1]
                                        ? CrossEntropyState{fetch_state<MaxSum>(states[1], index), Real{},
                                                            splat(width), Label::of(labelled, Real{})}
                                        : fetch_state<CrossEntropyState>(states[0], index);
    const Real g = scale(index, counted(state.label.valid_counts()));
    Row row{labelled, state.softmax.max, fast_divide(g, state.softmax.normaliser()), Real{}};
    row.bonus = g * (smoothing - 1);
    if (smoothing != 0) row.offset = g * -smoothing / state.columns;
    return row;
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[1][N], Real (&gradient)[1][N]) const {
    VC_EACH(i, N) gradient[0][i] = fma(exp2((x[0][i] - row.max) * rate), row.factor, row.offset);
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::CrossEntropy<vc::VC_TYPE0>)
VC_MAP(gradient, vc::CrossEntropyGradient<vc::VC_TYPE0>)
