// x * factor, rounded to type Y as it is written.
#pragma once

#include "pass.h"

namespace vc {

struct ScaleParams {
  PerRow factor;
};

template <class X, class Y>
struct Scale : ScaleParams {
  using Inputs = Types<X>;
  using Outputs = Types<Y>;
  struct Row {
    Real factor;
  };

  VC_INLINE Row row(RowIndex index) const { return {fetch(factor, index)}; }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[1][N], Real (&y)[1][N]) const {
    VC_EACH(i, N) y[0][i] = x[0][i] * row.factor;
  }
};

}  // namespace vc
