// Arithmetic for the passes on the CPU, where a Real is a vector whose lanes play the part of CUDA's threads.
#pragma once

#include <utility>

#include "base.h"

namespace vc {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kCurrentRounding = 4;  // the last argument of AVX-512's builtins
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// A cast between these keeps the bits. A comparison gives a Mask.
using Real = float __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

// The first `count` lanes hold adjacent rows. With a count of 1, every lane holds the same row.
struct RowIndex {
  int64_t first;
  int count = 1;
};

VC_INLINE Real splat(float x) { return x - Real{}; }
VC_INLINE Real select(Mask condition, Real yes, Real no) { return condition ? yes : no; }
VC_INLINE Real abs(Real x) { return Real(Bits(x) & 0x7fffffffu); }
VC_INLINE Real fast_divide(Real a, Real b) { return a / b; }

VC_INLINE Mask lane_numbers() {
  Mask lanes = {};
  VC_EACH(lane, kLanes) lanes[lane] = lane;
  return lanes;
}

VC_INLINE Mask first_lanes(int count) { return lane_numbers() < count; }

template <int First, int... Lane>
VC_INLINE Real every_other(Real low, Real high, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * Lane + First)...);
#else
  return __builtin_shuffle(low, high, Mask{(2 * Lane + First)...});
#endif
}

// Every second lane of `low` and then of `high`, from lane `First` on.
template <int First>
VC_INLINE Real every_other(Real low, Real high) {
  return every_other<First>(low, high, std::make_integer_sequence<int, kLanes>{});
}

VC_INLINE bool all(Mask condition) {
  uint64_t words[kLanes / 2], every = ~uint64_t{0};
  __builtin_memcpy(words, &condition, sizeof words);
  VC_EACH(i, kLanes / 2) every &= words[i];
  return every == ~uint64_t{0};
}

// The result is `kept` where either is NaN. For AVX2, GCC would otherwise spend a compare and a slow blend.
#if defined(__AVX2__) && !defined(__AVX512F__)
VC_INLINE Real larger(Real kept, Real x) { return __builtin_ia32_maxps256(x, kept); }
VC_INLINE Real smaller(Real kept, Real x) { return __builtin_ia32_minps256(x, kept); }
#else
VC_INLINE Real larger(Real kept, Real x) { return x > kept ? x : kept; }
VC_INLINE Real smaller(Real kept, Real x) { return x < kept ? x : kept; }
#endif

// The result is NaN where either is.
VC_INLINE Real larger_or_nan(Real a, Real b) { return (b > a) | (b != b) ? b : a; }

VC_INLINE Real fma(Real a, Real b, Real c) {
#if defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, kCurrentRounding);
#elif defined(__AVX2__) && defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}

// The polynomial with these coefficients, highest power first.
template <class... Rest>
VC_INLINE Real polynomial(Real x, float highest, Rest... rest) {
  Real sum = splat(highest);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// 2^x for x in [-1/2, 1/2].
VC_INLINE Real exp2_fraction(Real x) {
  return polynomial(x, 1.546144469e-4f, 1.340042818e-3f, 9.618056679e-3f, 5.550327227e-2f, 2.402265092e-1f,
                    6.931472067e-1f, 1.0f);
}

// Within 2 ulp. Results under 2^-126.5 are 0, and those over 2^127.5 may be inf.
VC_INLINE Real exp2(Real x) {
#if defined(__AVX512F__)
  constexpr int kToNearest = 8, kNotAtMost = 22;  // immediates; the comparison holds for NaN
  const Real whole = __builtin_ia32_rndscaleps_mask(x, kToNearest, x, -1, kCurrentRounding);
  // Lanes that underflow are masked, since subnormal results are slow.
  const auto kept = __builtin_ia32_cmpps512_mask(x, splat(-126.5f), kNotAtMost, -1, kCurrentRounding);
  // For x = inf the fraction is NaN, which this instruction still scales to inf.
  return __builtin_ia32_scalefps512_mask(exp2_fraction(x - whole), whole, Real{}, kept, kCurrentRounding);
#else
  x = smaller(larger(x, splat(-127.0f)), splat(128.0f));
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
  const float magic = 12582912.0f + 127.0f;
  const Real shifted = x + magic;
  return exp2_fraction(x - (shifted - magic)) * Real(Bits(shifted) << 23);
#endif
}

// Writes x as 2^exponent * m with m in [sqrt(1/2), sqrt(2)), and returns log(m).
// Zero, inf, NaN and negative numbers get their logarithm in the exponent.
VC_INLINE Real log_mantissa(Real x, Real& exponent) {
  const Mask tiny = x < 0x1p-126f;
  const Bits bits = Bits(select(tiny, x * 0x1p23f, x));
  const Mask whole = Mask(bits - 0x3f3504f3u) >> 23;
  const Real m = Real(bits - (Bits(whole) << 23));
  const Real special = select(x == 0.0f, splat(-kInf), select(x > 0.0f, x, splat(kNaN)));
  exponent = select((x > 0.0f) & (x < kInf), __builtin_convertvector(whole - (tiny & 23), Real), special);
  const Real s = (m - 1.0f) / (m + 1.0f), square = s * s;  // log(m) = 2 atanh(s)
  return fma(s * square, polynomial(square, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3), s + s);
}

// Within 3 ulp.
VC_INLINE Real log(Real x) {
  Real exponent;
  const Real rest = log_mantissa(x, exponent);
  // log(2) in two positive parts, the larger one short enough for its product to be exact.
  return fma(exponent, splat(0.693145751953125f), fma(exponent, splat(1.42860682e-6f), rest));
}

VC_INLINE Real fast_log2(Real x) {
  Real exponent;
  const Real rest = log_mantissa(x, exponent);
  return fma(rest, splat(kLog2e), exponent);
}

VC_INLINE Real normal_log2(Real x) { return fast_log2(x); }

VC_INLINE Real log_minus(Real x, Real y) { return log(x) - y; }

VC_INLINE int64_t first_row(RowIndex index) { return index.first; }

VC_INLINE Real fetch(const float* data, RowIndex index, int stride) {
  Real x = splat(data[index.first * stride]);
  for (int lane = 1; lane < index.count; ++lane) x[lane] = data[(index.first + lane) * stride];
  return x;
}

// One of the elements of a Place, or none.
struct Element {
  int offset = -1;  // from the first column

  VC_INLINE Mask is(int index) const { return lane_numbers() + index * kLanes == offset; }
  VC_INLINE Mask is_any() const { return lane_numbers() == offset % kLanes; }
};

// Where elements lie in their row: element i of lane l is in column `column + i * kLanes + l`. Only the first
// `lanes` have their `vectors` elements, and the rest is padding.
struct Place {
  int64_t column;
  int lanes, vectors;

  // Whether `find` could find that column. For one vector, a mispredicted branch would cost more.
  VC_INLINE bool may_hold(int64_t wanted) const {
    return vectors == 1 || __builtin_expect(uint64_t(wanted - column) < uint64_t(vectors * kLanes), 0);
  }

  VC_INLINE Element find(int64_t wanted) const {
    const uint64_t at = wanted - column;
    return {at < uint64_t((vectors - 1) * kLanes + lanes) ? int(at) : -1};
  }

  VC_INLINE Mask exists(int) const { return first_lanes(lanes); }
  VC_INLINE Real size() const { return select(first_lanes(lanes), splat(vectors), splat(0.0f)); }
  VC_INLINE Real column_of(Real index) const {
    return index * float(kLanes) + __builtin_convertvector(lane_numbers() + int(column), Real);
  }
};

}  // namespace vc
