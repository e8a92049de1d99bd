// log(sum(exp(x))), and its gradient.
#pragma once

#include "passes/max_sum.h"

namespace vc {

struct LogSumExpParams {
  Option rate, inverse_rate;  // log2 of the base, and 1 over that
};

template <class X>
struct LogSumExp : LogSumExpParams {
  using Inputs = Types<X>;
  using State = MaxSum;
  struct Row {};
  static constexpr int kValues = 1;

  VC_INLINE Row row(RowIndex) const { return {}; }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return MaxSum::empty(); }

  template <int N>
  VC_INLINE void absorb(State& state, const Row&, const Real (&x)[1][N], const Place&) const {
    state.absorb(x[0], rate.get());
  }

  VC_INLINE State merge(const State& a, const State& b) const { return MaxSum::merge(a, b, rate.get()); }

  VC_INLINE void finish(const State& state, Real (&value)[1]) const {
    value[0] = fma(normal_log2(state.sum), splat(inverse_rate.get()), state.max);
  }
};

struct LogSumExpGradientParams {
  const float* states;
  PerRow upstream;
  float rate;
};

// upstream * softmax(x)
template <class X>
struct LogSumExpGradient : LogSumExpGradientParams {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row {
    Real max, factor;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto state = fetch_fields<MaxSum>(states, index);
    return {state.max, state.per_weight(fetch(upstream, index))};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[1][N], Real (&gradient)[1][N]) const {
    VC_EACH(i, N) gradient[0][i] = exp2((x[0][i] - row.max) * rate) * row.factor;
  }
};

}  // namespace vc
