// Macros, number types and small templates for both devices.
//
// NVRTC has no standard headers, so the few things that the kernels need from them are written out here.
#pragma once

#ifdef __CUDACC_RTC__
using int64_t = long long;
using uint64_t = unsigned long long;
using uintptr_t = uint64_t;
using uint32_t = unsigned;
using uint16_t = unsigned short;
using uint8_t = unsigned char;
#define offsetof(type, member) uintptr_t(__INTADDR__(&((type*)0)->member))
#define VC_INLINE __device__ __forceinline__
#define VC_UNROLL _Pragma("unroll")
#define VC_LAMBDA
#else
#include <stddef.h>
#include <stdint.h>
#define VC_INLINE inline __attribute__((always_inline))
#define VC_UNROLL _Pragma("GCC unroll 16")
#define VC_LAMBDA __attribute__((always_inline))
#endif

// A loop that is unrolled, so that arrays indexed by it stay in registers.
#define VC_EACH(i, n) VC_UNROLL for (int i = 0; i < (n); ++i)

namespace vc {

using f32 = float;
struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};
// A float input that is usually broadcast along adjacent elements, and is then loaded once for all of them.
struct uniform {
  float value;
};

#ifdef __CUDACC_RTC__
constexpr float kInf = __builtin_bit_cast(float, 0x7f800000);
constexpr float kNaN = __builtin_bit_cast(float, 0x7fc00000);
#else
constexpr float kInf = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
#endif
constexpr float kLargest = 3.40282346638528859812e38f;
constexpr float kLog2e = 1.44269504088896340736f;
constexpr float kLn2 = 0.69314718055994530942f;

VC_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
VC_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

// The type at index I of a list.
template <int I, class T>
struct Slot {
  using Type = T;
  static constexpr int kIndex = I;
};

// The element types of a list of tensors.
template <class... Ts>
struct Types {
  static constexpr int kCount = sizeof...(Ts);

  // Calls visit(Slot<i, the i-th type>{}) for each type.
  template <class Visit>
  static VC_INLINE void each(Visit visit) {
    each_from<0, Visit, Ts...>(visit);
  }

  static constexpr int bytes(int index) {
    constexpr int sizes[] = {sizeof(Ts)...};
    return sizes[index];
  }

  // An address in the tensor of that index, counted in its elements.
  static VC_INLINE uintptr_t in_elements(int index, const void* address) {
    return reinterpret_cast<uintptr_t>(address) / bytes(index);
  }

  static constexpr bool is_uniform(int index) {
    int at = 0;
    return ((at++ == index && kIsSame<Ts, uniform>) || ...);
  }

  // The index of the first of the narrowest types.
  static constexpr int narrowest() {
    int best = 0;
    for (int i = 1; i < kCount; ++i) best = bytes(i) < bytes(best) ? i : best;
    return best;
  }

 private:
  template <int I, class Visit, class First, class... Rest>
  static VC_INLINE void each_from(Visit& visit) {
    visit(Slot<I, First>{});
    if constexpr (sizeof...(Rest) > 0) each_from<I + 1, Visit, Rest...>(visit);
  }
};

template <class... As, class... Bs>
Types<As..., Bs...> join(Types<As...>, Types<Bs...>);
template <class A, class B>
using Joined = decltype(join(A{}, B{}));

}  // namespace vc
