// Loads and stores that convert to and from Real.
#pragma once

#include "cpu/real.h"
#include "state.h"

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
  for (int lane = 0; lane < count; ++lane) x[lane] = reinterpret_cast<const Element*>(from)[lane * step];
  return Format<T>::decode(x);
}

template <class T>
__attribute__((noinline)) void scatter(T* to, int64_t step, int count, Real y) {
  using Element = typename Format<T>::Element;
  const auto encoded = Format<T>::encode(y);
  for (int lane = 0; lane < count; ++lane) reinterpret_cast<Element*>(to)[lane * step] = encoded[lane];
}

template <class T>
VC_INLINE Real load(const T* from, int64_t step, int count, float padding) {
  if constexpr (std::is_same_v<T, uniform>) {
    if (step == 0 && count == kLanes) return splat(from->value);
  }
  if (step != 1 || count != kLanes) return gather(from, step, count, padding);
  typename Format<T>::Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return Format<T>::decode(x);
}

template <class T>
VC_INLINE void store(T* to, int64_t step, int count, Real y) {
  if (step != 1 || count != kLanes) return scatter(to, step, count, y);
  const auto encoded = Format<T>::encode(y);
  __builtin_memcpy(to, &encoded, sizeof encoded);
}

// U vectors of `count` lanes in each of N tensors. All in elements: a tensor's first vector starts at
// `offset`, its lanes lie `step` apart and its vectors `stride` apart.
template <int N, int U>
struct Batch {
  static constexpr int kSize = U;
  int64_t offset[N], step[N], stride[N];
  int count;
  int64_t column = 0;  // along a row, that of the first element

  // How many of its U elements each lane really has.
  VC_INLINE Real counts() const {
    Mask lanes = {};
    VC_EACH(lane, kLanes) lanes[lane] = lane;
    return select(lanes < count, splat(U), splat(0.0f));
  }

  template <class Inputs, class Padding>
  VC_INLINE void load(const vc_call& call, Padding padding, Real (&x)[Inputs::kCount][U]) const {
    Inputs::each([&](auto slot) VC_LAMBDA {
      constexpr int t = decltype(slot)::kIndex;
      const auto* from = static_cast<const typename decltype(slot)::Type*>(call.tensors[t]) + offset[t];
      VC_EACH(u, U) x[t][u] = vc::load(from + u * stride[t], step[t], count, padding(t));
    });
  }

  template <class Outputs>
  VC_INLINE void store(const vc_call& call, const Real (&y)[Outputs::kCount][U]) const {
    Outputs::each([&](auto slot) VC_LAMBDA {
      constexpr int output = decltype(slot)::kIndex, t = N - Outputs::kCount + output;
      if (!call.tensors[t]) return;
      auto* to = static_cast<typename decltype(slot)::Type*>(call.tensors[t]) + offset[t];
      VC_EACH(u, U) vc::store(to + u * stride[t], step[t], count, y[output][u]);
    });
  }
};

template <class Pass, class Row, class B>
VC_INLINE void absorb_batch(const Pass& pass, typename Pass::State& state, const Row& row,
                            const vc_call& call, const B& batch) {
  using Inputs = typename Pass::Inputs;
  Real x[Inputs::kCount][B::kSize];
  batch.template load<Inputs>(call, [&](int input) { return pass.padding(input); }, x);
  pass.absorb(state, row, x, batch.counts());
}

template <class Pass, class Row, class B>
VC_INLINE void apply_batch(const Pass& pass, const Row& row, const vc_call& call, const B& batch) {
  Real x[Pass::Inputs::kCount][B::kSize], y[Pass::Outputs::kCount][B::kSize];
  if (is_skipped(row)) {
    VC_EACH(t, Pass::Outputs::kCount)
      VC_EACH(u, B::kSize) y[t][u] = Real{};
    return batch.template store<typename Pass::Outputs>(call, y);
  }
  batch.template load<typename Pass::Inputs>(call, [](int) { return 0.0f; }, x);
  pass.apply(row, x, y);
  if constexpr (kIsClassRow<Row>) {
    const uint64_t at = row.column - batch.column;
    if (at < B::kSize * kLanes) y[0][at / kLanes][at % kLanes] += row.bonus[0];
  }
  batch.template store<typename Pass::Outputs>(call, y);
}

// Writes the states and the values of the rows in the first `rows.count` lanes.
template <class Pass>
void emit(const Pass& pass, const Sink& sink, RowIndex rows, typename Pass::State state) {
  constexpr int F = kFields<typename Pass::State>;
  if (sink.state)
    VC_EACH(f, F) scatter(sink.state + rows.first * F + f, F, rows.count, field(state, f));
  if (!sink.value) return;
  Real value[Pass::kValues];
  pass.finish(state, value);
  VC_EACH(v, Pass::kValues) {
    const int64_t at = v * sink.rows + rows.first;
    if (sink.value_type == VC_F32) store(static_cast<f32*>(sink.value) + at, 1, rows.count, value[v]);
    if (sink.value_type == VC_BF16) store(static_cast<bf16*>(sink.value) + at, 1, rows.count, value[v]);
    if (sink.value_type == VC_F16) store(static_cast<f16*>(sink.value) + at, 1, rows.count, value[v]);
  }
}

}  // namespace vc
