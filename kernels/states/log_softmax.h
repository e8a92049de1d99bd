// log_softmax from the merged state of logsumexp.h, which is the first row data, and its gradient.
// X is the type of the input and Y that of the result.
#pragma once

#include "states/max_sum.h"

namespace vc {

template <class X, class Y>
struct LogSoftmax {
  using Inputs = Types<X>;
  using Outputs = Types<Y>;
  struct Row {
    Real max, log_sum;
  };
  static constexpr bool kColumns = true;

  const float* states;

  explicit LogSoftmax(const vc_call& call) : states(static_cast<const float*>(call.row_data[0])) {}

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<MaxSum>(states, index);
    return {state.max, log(state.normaliser())};
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[1][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = (x[0][i] - row.max) - row.log_sum;
  }
};

// upstream - softmax(x) * sum(upstream). Inputs: x and the upstream gradient. Second row data: that sum.
template <class X, class Y>
struct LogSoftmaxGradient {
  using Inputs = Types<X, Y>;
  using Outputs = Types<X>;
  struct Row {
    Real max, factor, passed;
  };
  static constexpr bool kColumns = true;

  const float *states, *totals;

  explicit LogSoftmaxGradient(const vc_call& call)
      : states(static_cast<const float*>(call.row_data[0])),
        totals(static_cast<const float*>(call.row_data[1])) {}

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<MaxSum>(states, index);
    const auto empty = state.sum == 0.0f;  // a row of all -inf has gradient 0
    const Real factor = -fetch(totals, index, 1) / state.normaliser();
    return {state.max, select(empty, splat(0.0f), factor), select(empty, splat(0.0f), splat(1.0f))};
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[2][N], Real (&gradient)[1][N]) const {
    VC_EACH(i, N) {
      const Real upstream = select(row.passed == 0.0f, splat(0.0f), x[1][i]);
      gradient[0][i] = fma(exp2((x[0][i] - row.max) * kLog2e), row.factor, upstream);
    }
  }
};

}  // namespace vc

VC_MAP(forward, vc::LogSoftmax<vc::VC_TYPE0, vc::VC_TYPE1>)
VC_MAP(gradient, vc::LogSoftmaxGradient<vc::VC_TYPE0, vc::VC_TYPE1>)
