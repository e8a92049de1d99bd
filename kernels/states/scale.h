// x * factor, rounded from type X to type Y as it is written. The factor is one float of row data.
#pragma once

namespace vc {

template <class X, class Y>
struct Scale {
  using Inputs = Types<X>;
  using Outputs = Types<Y>;
  struct Row {
    Real factor;
  };
  static constexpr bool kColumns = false;

  const float* factor;

  explicit Scale(const vc_call& call) : factor(static_cast<const float*>(call.row_data[0])) {}

  VC_DEVICE Row row(RowIndex index) const { return {fetch(factor, index, 0)}; }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[1][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = x[0][i] * row.factor;
  }
};

}  // namespace vc

VC_MAP(forward, vc::Scale<vc::VC_TYPE0, vc::VC_TYPE1>)
