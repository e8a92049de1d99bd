// What a header in states/ is written against, on either device.
//
// The device's real.h supplies `Real` (a float on CUDA, a vector of floats on the CPU), the arithmetic on it,
// and `fetch`, which reads the per-row data of a `RowIndex`. Nothing is contracted or reordered by the
// compiler, so a formula gives the bits that it spells out.
//
// A pass is a struct that is constructed from a vc_call. Both kinds have
//
//     using Inputs = Types<...>;
//     static constexpr bool kColumns;   whether the column traversal is compiled too
//     Row row(RowIndex) const;          whatever is constant along a row
//
// A reduction adds
//
//     struct State;                     only Reals
//     static constexpr int kValues;
//     float padding(int input) const;   an element that leaves a state as it is
//     State identity() const;
//     void absorb(State&, const Row&, const Real (&x)[inputs][N], Real count) const;   the rest is padding
//     State merge(const State&, const State&) const;
//     void finish(const State&, Real (&value)[kValues]) const;
//
// and a map, which writes one element of each output for each element of the inputs, adds
//
//     using Outputs = Types<...>;
//     void apply(const Row&, const Real (&x)[inputs][N], Real (&y)[outputs][N]) const;
//
// A State may name `kBriefFields`: its first fields, which are enough for the gradient of a row that is not
// split across ranks. A call can ask for just those.
//
// A pass over classes derives its Row from ClassRow, and gains what that describes.
#pragma once

#include <stdint.h>

#include <type_traits>

#include "abi.h"

#ifdef __CUDACC__
#define VC_INLINE __host__ __device__ __forceinline__
#define VC_DEVICE __device__ __forceinline__
#define VC_UNROLL _Pragma("unroll")
#define VC_LAMBDA
#else
#define VC_INLINE inline __attribute__((always_inline))
#define VC_DEVICE VC_INLINE
#define VC_UNROLL _Pragma("GCC unroll 16")
#define VC_LAMBDA __attribute__((always_inline))
#endif

// A loop that is unrolled, so that arrays indexed by it stay in registers.
#define VC_EACH(i, n) VC_UNROLL for (int i = 0; i < (n); ++i)

#define VC_EXPORT extern "C" __attribute__((visibility("default")))
#define VC_PASS(name, traversal, ...)                                         \
  VC_EXPORT int64_t vc_##name(const vc_layout* layout, const vc_call* call) { \
    return vc::traversal(__VA_ARGS__(*call), *layout, *call);                 \
  }

// Exports vc_<name>, and vc_<name>_merge, which merges `length` states for each of `rows` rows. These lie in
// tensors[0] as [length, rows, fields].
#define VC_REDUCTION(name, ...) VC_PASS(name, reduce, __VA_ARGS__) VC_PASS(name##_merge, merge, __VA_ARGS__)
#define VC_MAP(name, ...) VC_PASS(name, map, __VA_ARGS__)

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

constexpr float kInf = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
constexpr float kLargest = 3.40282346638528859812e38f;
// A logit or log-probability at or below this is a mask: it stands for a probability of exactly 0.
constexpr float kMasked = -1e4f;
constexpr float kLog2e = 1.44269504088896340736f;
constexpr float kLn2 = 0.69314718055994530942f;

// No accumulator takes more steps than this in a row. Beside one dominant term, each step can lose 6e-8 in
// the same direction. KL combines three such sums, and with 32 steps that can reach the stated accuracy.
constexpr int kMaxSteps = 24;

template <int I, class T>
struct Slot {
  using Type = T;
  static constexpr int kIndex = I;
};

template <class... Ts>
struct Types {
  static constexpr int kCount = sizeof...(Ts);

  // Calls visit(Slot<i, the i-th type>{}) for each type.
  template <class Visit>
  static VC_DEVICE void each(Visit visit) {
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

  static constexpr bool kAnyUniform = (std::is_same_v<Ts, uniform> || ...);

  static constexpr bool is_uniform(int index) {
    int at = 0;
    return ((at++ == index && std::is_same_v<Ts, uniform>) || ...);
  }

  // The index of the first of the narrowest types.
  static constexpr int narrowest() {
    int best = 0;
    for (int i = 1; i < kCount; ++i) best = bytes(i) < bytes(best) ? i : best;
    return best;
  }

 private:
  template <int I, class Visit, class First, class... Rest>
  static VC_DEVICE void each_from(Visit& visit) {
    visit(Slot<I, First>{});
    if constexpr (sizeof...(Rest) > 0) each_from<I + 1, Visit, Rest...>(visit);
  }
};

template <class... As, class... Bs>
Types<As..., Bs...> join(Types<As...>, Types<Bs...>);
template <class A, class B>
using Joined = decltype(join(A{}, B{}));

VC_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
VC_INLINE constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
VC_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Where a line starts in each of the first N tensors.
template <int N>
VC_INLINE void locate(const vc_layout& layout, int64_t line, int64_t (&offset)[N]) {
  VC_EACH(t, N) offset[t] = 0;
  int dim = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (; dim + 1 < int(layout.ndim); ++dim) {
    const int64_t rest = line / layout.size[dim], index = line - rest * layout.size[dim];
    VC_EACH(t, N) offset[t] += index * layout.strides[t].line[dim];
    line = rest;
  }
  VC_EACH(t, N) offset[t] += line * layout.strides[t].line[dim];
}

// The result that line * columns + column belongs to.
VC_INLINE int64_t row_of(const vc_layout& layout, int64_t flat) {
  return flat < layout.rows ? flat : layout.rows == 1 ? 0 : flat % layout.rows;
}

// Where a reduction leaves its results. Either pointer may be null.
struct Sink {
  float* state;
  void* value;
  int fields, value_type;
  int64_t rows;
};

VC_INLINE Sink sink_of(const vc_layout& layout, const vc_call& call) {
  return {call.state, call.value, int(call.state_fields), int(call.value_type), layout.rows};
}

// Where a traversal that cuts each line into `splits` leaves its states: split s of line l and column c at
// (s * lines + l) * columns + c. If a row has several, that is the scratch, and a merge has to follow.
struct Parts {
  int64_t count, missing_scratch = 0;
  Sink sink;

  Parts(const vc_layout& layout, const vc_call& call, int64_t splits, int fields) {
    const int64_t states = splits * layout.lines * layout.columns;
    count = states / layout.rows;
    sink = count == 1 ? sink_of(layout, call) : Sink{call.scratch, nullptr, fields, VC_F32, states};
    if (count > 1 && call.scratch_size < states * fields) missing_scratch = states * fields;
  }
};

}  // namespace vc
