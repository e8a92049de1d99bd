// log(sum(exp(x))), and its gradient. First option of both: log2 of the base.
#pragma once

#include "states/max_sum.h"

namespace vc {

template <class X>
struct LogSumExp {
  using Inputs = Types<X>;
  using State = MaxSum;
  struct Row {};
  static constexpr bool kColumns = true;
  static constexpr int kValues = 1;

  float rate, inverse_rate;

  explicit LogSumExp(const vc_call& call) : rate(call.options[0]), inverse_rate(1 / call.options[0]) {}

  VC_DEVICE Row row(RowIndex) const { return {}; }
  VC_DEVICE float padding(int) const { return -kInf; }
  VC_DEVICE State identity() const { return MaxSum::empty(); }

  template <int N>
  VC_DEVICE void absorb(State& state, const Row&, const Real (&x)[1][N], Real) const {
    state.absorb(x[0], rate);
  }

  VC_DEVICE State merge(const State& a, const State& b) const { return MaxSum::merge(a, b, rate); }

  VC_DEVICE void finish(const State& state, Real (&value)[1]) const {
    value[0] = fma(normal_log2(state.sum), splat(inverse_rate), state.max);
  }
};

// upstream * softmax(x). Row data: the merged state, the upstream gradient. Option: the upstream's stride.
template <class X>
struct LogSumExpGradient {
  using Inputs = Types<X>;
  using Outputs = Types<X>;
  struct Row {
    Real max, factor;
  };
  static constexpr bool kColumns = true;

  const float *states, *upstream;
  float rate;
  int upstream_stride;

  explicit LogSumExpGradient(const vc_call& call)
      : states(static_cast<const float*>(call.row_data[0])),
        upstream(static_cast<const float*>(call.row_data[1])),
        rate(call.options[0]),
        upstream_stride(call.options[1]) {}

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<MaxSum>(states, index);
    return {state.max, state.per_weight(fetch(upstream, index, upstream_stride))};
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[1][N], Real (&gradient)[1][N]) const {
    VC_EACH(i, N) gradient[0][i] = exp2((x[0][i] - row.max) * rate) * row.factor;
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::LogSumExp<vc::VC_TYPE0>)
VC_MAP(gradient, vc::LogSumExpGradient<vc::VC_TYPE0>)
