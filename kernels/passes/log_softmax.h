// log_softmax from the merged state of logsumexp.h, and its gradient.
// X is the type of the input and Y that of the result.
#pragma once

#include "passes/max_sum.h"

namespace vc {

struct LogSoftmaxParams {
  const float* states;
};

template <class X, class Y>
struct LogSoftmax : LogSoftmaxParams {
  using Inputs = Types<X>;
  using Outputs = Types<Y>;
  struct Row {
    Real max, log_sum;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto state = fetch_fields<MaxSum>(states, index);
    return {state.max, log(state.normaliser())};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[1][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = (x[0][i] - row.max) - row.log_sum;
  }
};

struct LogSoftmaxGradientParams {
  const float* states;
  PerRow upstream_sum;
};

// upstream - softmax(x) * sum(upstream). The inputs are x and the upstream gradient.
template <class X, class Y>
struct LogSoftmaxGradient : LogSoftmaxGradientParams {
  using Inputs = Types<X, Y>;
  using Outputs = Types<X>;
  struct Row {
    Real max, factor, passed;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto state = fetch_fields<MaxSum>(states, index);
    const auto empty = state.sum == 0.0f;  // a row of all -inf has gradient 0
    const Real factor = -fetch(upstream_sum, index) / state.normaliser();
    return {state.max, select(empty, splat(0.0f), factor), select(empty, splat(0.0f), splat(1.0f))};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[2][N], Real (&gradient)[1][N]) const {
    VC_EACH(i, N) {
      const Real upstream = select(row.passed == 0.0f, splat(0.0f), x[1][i]);
      gradient[0][i] = fma(exp2((x[0][i] - row.max) * kLog2e), row.factor, upstream);
    }
  }
};

}  // namespace vc
