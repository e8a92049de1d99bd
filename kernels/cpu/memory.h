// Loads and stores that convert to and from Real.
#pragma once

#include <sys/mman.h>

#include "cpu/real.h"

namespace vc {

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

// One vector of T as it lies in memory, and the conversions. Both 16-bit types round to nearest even.
template <class T>
struct Format;

template <>
struct Format<f32> {
  using Element = float;
  using Vector = Real;
  static VC_INLINE Real decode(Real x) { return x; }
  static VC_INLINE Real encode(Real x) { return x; }
};

template <>
struct Format<uniform> : Format<f32> {};

template <>
struct Format<bf16> {
  using Element = uint16_t;
  using Vector = Shorts;
  static VC_INLINE Real decode(Shorts x) { return Real(__builtin_convertvector(x, Bits) << 16); }
  static VC_INLINE Shorts encode(Real x) {
    const Bits bits = Bits(select(x == x, x, splat(kNaN)));
    return __builtin_convertvector((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, Shorts);
  }
};

template <>
struct Format<f16> {
  using Element = uint16_t;
  using Vector = Shorts;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static VC_INLINE Real decode(Shorts x) {
    const Bits bits = __builtin_convertvector(x, Bits);
    const Mask size = Mask(bits & 0x7fffu);
    const Bits normal = (Bits(size) << 13) + kRebias;
    const Real large = Real(size >= 0x7c00 ? normal + kRebias : normal);
    const Real value = select(size < 0x400, __builtin_convertvector(size, Real) * 0x1p-24f, large);
    return Real(Bits(value) | (bits & 0x8000u) << 16);
  }

  static VC_INLINE Shorts encode(Real x) {
    const Real size = abs(x);
    const Bits normal = (Bits(size) - kRebias + 0xfffu + (Bits(size) >> 13 & 1u)) >> 13;
    const Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));  // one ulp of 0.5 is the smallest fp16
    const Bits beyond = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
    const Bits bits = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : beyond;
    return __builtin_convertvector(bits | (Bits(x) >> 16 & 0x8000u), Shorts);
  }
};

// `count` elements that lie `step` apart; the other lanes get `padding`.
template <class T>
__attribute__((noinline)) Real gather(const T* from, int64_t step, int count, float padding) {
  using Element = typename Format<T>::Element;
  auto x = Format<T>::encode(splat(padding));
  // Blends, since `x[lane] =` goes through memory, and the load of a vector that was stored in pieces stalls.
  auto distance = __builtin_convertvector(lane_numbers(), decltype(x == x));
  for (int lane = 0; lane < count; ++lane, distance -= 1) {
    x = distance == 0 ? reinterpret_cast<const Element*>(from)[lane * step] - decltype(x){} : x;
  }
  return Format<T>::decode(x);
}

template <class T>
__attribute__((noinline)) void scatter(T* to, int64_t step, int count, Real y) {
  using Element = typename Format<T>::Element;
  const auto encoded = Format<T>::encode(y);
  for (int lane = 0; lane < count; ++lane) reinterpret_cast<Element*>(to)[lane * step] = encoded[lane];
}

// One element, in every lane.
template <class T>
VC_INLINE Real load_one(const T* from) {
  using Element = typename Format<T>::Element;
  return Format<T>::decode(*reinterpret_cast<const Element*>(from) - typename Format<T>::Vector{});
}

// As gather with a step of 1, where a whole vector may be read.
template <class T>
VC_INLINE Real load_dense(const T* from, int count, float padding) {
  typename Format<T>::Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  const Real all = Format<T>::decode(x);
  return count == kLanes ? all : select(first_lanes(count), all, splat(padding));
}

// As scatter with a step of 1, where a whole vector belongs to this thread. The lanes past `count` are
// written back as they are, since an output may be an input too.
template <class T>
VC_INLINE void store_dense(T* to, int count, Real y) {
  auto encoded = Format<T>::encode(y), old = encoded;
  if (count != kLanes) {
    __builtin_memcpy(&old, to, sizeof old);
    encoded = __builtin_convertvector(first_lanes(count), decltype(old == old)) ? encoded : old;
  }
  __builtin_memcpy(to, &encoded, sizeof encoded);
}

template <class T>
VC_INLINE Real load(const T* from, int64_t step, int count, float padding) {
  if (step == 0 && count == kLanes) return load_one(from);
  return step == 1 && count == kLanes ? load_dense(from, count, padding) : gather(from, step, count, padding);
}

template <class T>
VC_INLINE void store(T* to, int64_t step, int count, Real y) {
  step == 1 && count == kLanes ? store_dense(to, count, y) : scatter(to, step, count, y);
}

// A new tensor's pages are mapped as they are first written, which for small pages takes longer than a pass.
inline void prefer_huge_pages(void* start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage, last = (address + bytes) & -kHugePage;
  if (start && first + kHugePage < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace vc
