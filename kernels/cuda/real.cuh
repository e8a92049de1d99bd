// Arithmetic for the passes on CUDA, where a Real is one thread's float.
#pragma once

#include "base.h"

namespace vc {

using Real = float;
using RowIndex = int64_t;

VC_INLINE Real splat(float x) { return x; }
VC_INLINE Real select(bool condition, Real yes, Real no) { return condition ? yes : no; }
VC_INLINE bool all(bool condition) { return condition; }
VC_INLINE Real abs(Real x) { return fabsf(x); }
VC_INLINE Real fma(Real a, Real b, Real c) { return fmaf(a, b, c); }
VC_INLINE Real log(Real x) { return logf(x); }

// `kept` must not be NaN. It is the result where x is NaN.
VC_INLINE Real larger(Real kept, Real x) { return fmaxf(kept, x); }
VC_INLINE Real smaller(Real kept, Real x) { return fminf(kept, x); }

// The result is NaN where either is.
VC_INLINE Real larger_or_nan(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  Real y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
#else
  return b > a || b != b ? b : a;
#endif
}

// Within 2 ulp. Results under 2^-126 are 0.
VC_INLINE Real exp2(Real x) {
  Real y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Within 2^-22, or 2 ulp if that is more.
VC_INLINE Real fast_log2(Real x) { return __log2f(x); }

// The same, and cheaper, but a positive x under 2^-126 counts as 0.
VC_INLINE Real normal_log2(Real x) {
  Real y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// log(x) - y, within 3e-7 plus 2 ulp of the result for 2^-100 < x < 2^100, and within 1e-5 beyond. The
// exponent is taken apart, which leaves normal_log2 a number near 1 and cancels against y before any
// rounding. That is a third of the instructions of logf.
VC_INLINE Real log_minus(Real x, Real y) {
  const int power = __float_as_int(fminf(fmaxf(x, 0x1p-100f), 0x1p100f)) & 0x7f800000;
  const Real mantissa = x * __int_as_float(0x7f000000 - power), exponent = power - 0x3f800000;
  return fmaf(normal_log2(mantissa), kLn2, fmaf(exponent, 0x1p-23f * kLn2, -y));
}

// Within 2 ulp, for 2^-126 < |b| < 2^126.
VC_INLINE Real fast_divide(Real a, Real b) {
  Real inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  return a * inverse;
}

VC_INLINE int64_t first_row(RowIndex index) { return index; }
VC_INLINE Real fetch(const float* data, RowIndex index, int stride) { return data[index * stride]; }

// One of the elements of a Place, or none.
struct Element {
  int index = -1;

  VC_INLINE bool is(int i) const { return index == i; }
  VC_INLINE bool is_any() const { return index >= 0; }
};

// Where a thread's elements lie in their row: in `packs` runs of `pack` columns, which start `stride` apart.
// Only the first `count` elements exist, and the rest are padding.
struct Place {
  int count;
  int64_t column;
  int stride, pack, packs;

  // Whether `find` could find that column. It seldom can.
  VC_INLINE bool may_hold(int64_t wanted) const {
    return uint64_t(wanted - column) < uint64_t((packs - 1) * stride + pack);
  }

  // The element in a column that it `may_hold`, if there is one.
  VC_INLINE Element find(int64_t wanted) const {
    int index = -1;
    VC_EACH(u, packs) {
      const int at = int(wanted - column) - u * stride;
      if (at >= 0 && at < pack) index = u * pack + at;
    }
    return {index < count ? index : -1};
  }

  VC_INLINE bool exists(int index) const { return index < count; }
  VC_INLINE Real size() const { return count; }
  VC_INLINE Real column_of(Real index) const {
    return int(column) + unsigned(index) / pack * stride + unsigned(index) % pack;
  }
};

}  // namespace vc
