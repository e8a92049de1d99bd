// The largest logit of a row, and its class. As in torch, NaN is the largest, and ties go to the lower id.
#pragma once

#include "pass.h"

namespace vc {

struct Argmax {
  Real logit;
  Real id;  // exact up to 2^24, which Python checks

  static VC_INLINE Argmax empty() { return {splat(-kInf), splat(kInf)}; }

  // Padding can tie only in a row that is all -inf, where the first class wins.
  template <int N>
  VC_INLINE void absorb(const Real (&x)[N], const Place& place, float first_id) {
    Real top = x[0], index = splat(N - 1);
    VC_EACH(i, N - 1) top = larger_or_nan(top, x[i + 1]);
    if (all(top < logit)) return;
    VC_EACH(i, N - 1) index = select(x[N - 2 - i] == top, splat(N - 2 - i), index);
    if (!all(top == top)) {
      VC_EACH(i, N - 1) index = select(x[N - 2 - i] != x[N - 2 - i], splat(N - 2 - i), index);
    }
    *this = merge(*this, {top, place.column_of(index) + first_id});
  }

  static VC_INLINE Argmax merge(const Argmax& a, const Argmax& b) {
    const Real top = larger_or_nan(a.logit, b.logit);
    const auto id_if_top = [&](const Argmax& side) VC_LAMBDA {
      return select((side.logit == top) | (side.logit != side.logit), side.id, splat(kInf));
    };
    return {top, smaller(id_if_top(a), id_if_top(b))};
  }
};

}  // namespace vc
