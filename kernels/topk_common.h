// The k largest logits of each row: the arguments and the order that both devices share.
#pragma once

#include "base.h"

namespace vc {

constexpr int kMaxK = 1024;

// The rows form an [outer, inner] grid, and the elements of each are adjacent. Strides count elements.
struct TopkArguments {
  const void* logits;
  float* values;  // [rows, k], largest first
  int64_t* ids;   // [rows, k]
  int64_t rows, inner_rows, inner_stride, outer_stride;
  int length, k;  // 1 <= k <= length <= 2^30, and k <= kMaxK
};

template <class T>
VC_INLINE const T* row_start(const TopkArguments& a, int64_t row) {
  const int64_t offset = row / a.inner_rows * a.outer_stride + row % a.inner_rows * a.inner_stride;
  return static_cast<const T*>(a.logits) + offset;
}

// An integer that grows with the float whose bits are given. Both zeros get the same one, and so does every
// NaN, which is above infinity. It is never 0, and it ends in as many zeros as the float's mantissa.
VC_INLINE uint32_t ordered_bits(uint32_t bits) {
  constexpr uint32_t kSign = 0x80000000u, kInfBits = 0x7f800000u, kNaNBits = 0x7fc00000u;
  const uint32_t magnitude = bits & ~kSign;
  if (magnitude > kInfBits) return kSign + kNaNBits;
  return bits & kSign ? kSign - magnitude : kSign + magnitude;
}

// A value and its index in one integer. The keys of a row all differ, and the larger key comes first in the
// result: the larger value, or of equal values the lower index. Every key is above 0.
using Key = uint64_t;

// Keys of `count` values of the type T. The index follows right after the bits that T can set, so that a
// radix select, which works from the top bit down, meets no digits that are always 0.
template <class T>
class KeyFormat {
 public:
  VC_INLINE explicit KeyFormat(int count) : index_bits_(1) {
    while ((count - 1) >> index_bits_) ++index_bits_;
  }

  VC_INLINE Key key(uint32_t ordered, int index) const {
    return Key{ordered} << 32 | Key{index_mask() - index} << index_shift();
  }

  VC_INLINE int index(Key key) const { return ~(key >> index_shift()) & index_mask(); }

  // A bound that is reached by just those keys whose value is at least that of `key`.
  static VC_INLINE Key without_index(Key key) { return key >> (64 - kValueBits) << (64 - kValueBits); }

 private:
  // The sign, float's exponent and T's mantissa.
  static constexpr int kValueBits = kIsSame<T, bf16> ? 16 : kIsSame<T, f16> ? 19 : 32;

  VC_INLINE uint32_t index_mask() const { return (1u << index_bits_) - 1; }
  VC_INLINE int index_shift() const { return 64 - kValueBits - index_bits_; }

  int index_bits_;
};

}  // namespace vc
