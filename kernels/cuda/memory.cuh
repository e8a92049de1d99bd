// Loads and stores that convert to and from float.
//
// A pack is P adjacent elements that one thread moves at once: 16 bytes of the narrowest input, or a single
// element where the tensors are strided or out of step with each other. A batch is U packs, all loaded before
// the first is used, which is what keeps the memory system busy.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/real.cuh"
#include "state.h"

namespace vc {

// One element, in the low bits of a word.
VC_DEVICE float decode(f32, uint32_t word) { return __uint_as_float(word); }
VC_DEVICE float decode(bf16, uint32_t word) { return __uint_as_float(word << 16); }
VC_DEVICE float decode(f16, uint32_t word) { return __half2float(__ushort_as_half(word)); }

// The element in the high half of a word.
VC_DEVICE float decode_high(bf16, uint32_t word) { return __uint_as_float(word & 0xffff0000u); }
VC_DEVICE float decode_high(f16, uint32_t word) { return decode(f16{}, word >> 16); }

// One word: `low` alone in fp32, both in the 16-bit types.
VC_DEVICE uint32_t encode(f32, float low, float) { return __float_as_uint(low); }
VC_DEVICE uint32_t encode(bf16, float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}
VC_DEVICE uint32_t encode(f16, float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

template <class T, int P>
struct Pack {
  static constexpr int kBytes = P * sizeof(T), kWords = ceil_div(kBytes, 4);
  uint32_t word[kWords];

  VC_DEVICE void fill(float x) {
    VC_EACH(w, kWords) word[w] = encode(T{}, x, x);
  }

  VC_DEVICE void load(const T* from) {
    if constexpr (kBytes >= 16) {
      VC_EACH(v, kWords / 4) {
        const uint4 data = __ldg(reinterpret_cast<const uint4*>(from) + v);
        word[4 * v] = data.x, word[4 * v + 1] = data.y, word[4 * v + 2] = data.z, word[4 * v + 3] = data.w;
      }
    } else if constexpr (kBytes == 4) {
      word[0] = *reinterpret_cast<const uint32_t*>(from);
    } else {
      static_assert(kBytes == 2);
      word[0] = from->bits;
    }
  }

  VC_DEVICE void store(T* to) const {
    if constexpr (kBytes % 16 == 0) {
      VC_EACH(v, kWords / 4) {
        const uint4 data = {word[4 * v], word[4 * v + 1], word[4 * v + 2], word[4 * v + 3]};
        __stcs(reinterpret_cast<uint4*>(to) + v, data);
      }
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = {word[0], word[1]};
    } else if constexpr (kBytes == 2) {
      to->bits = word[0];
    } else {
      VC_EACH(w, kWords) reinterpret_cast<uint32_t*>(to)[w] = word[w];
    }
  }

  VC_DEVICE float get(int i) const {
    if constexpr (sizeof(T) == 4) {
      return decode(T{}, word[i]);
    } else {
      return i % 2 ? decode_high(T{}, word[i / 2]) : decode(T{}, word[i / 2]);
    }
  }
};

template <int P>
struct Pack<uniform, P> {
  float value;

  VC_DEVICE void fill(float x) { value = x; }
  VC_DEVICE void load(const uniform* from) { value = __ldg(&from->value); }
  VC_DEVICE float get(int) const { return value; }
};

template <int P, class T>
VC_DEVICE void store_pack(T* to, const float* x) {
  constexpr int kPerWord = P == 1 ? 1 : 4 / sizeof(T);
  Pack<T, P> pack;
  VC_EACH(w, pack.kWords) pack.word[w] = encode(T{}, x[w * kPerWord], x[(w + 1) * kPerWord - 1]);
  pack.store(to);
}

// The addresses of a pass's tensors: inputs, then outputs.
struct Tensors {
  void* data[VC_MAX_TENSORS];
};

// U packs of each input, as they came from memory. Decoded, 16-bit elements would take twice the registers.
template <int P, int U, class Inputs>
struct Loaded;

template <int P, int U>
struct Loaded<P, U, Types<>> {};

template <int P, int U, class First, class... Rest>
struct Loaded<P, U, Types<First, Rest...>> : Loaded<P, U, Types<Rest...>> {
  Pack<First, P> own[U];

  template <int Input>
  VC_DEVICE auto& packs() {
    if constexpr (Input == 0) {
      return own;
    } else {
      return Loaded<P, U, Types<Rest...>>::template packs<Input - 1>();
    }
  }

  // x[t][i] is element `first + i * stride` of input t.
  template <int N>
  VC_DEVICE void decode(int first, int stride, float (&x)[1 + sizeof...(Rest)][N]) {
    Types<First, Rest...>::each([&](auto slot) {
      constexpr int t = decltype(slot)::kIndex;
      VC_EACH(i, N) x[t][i] = packs<t>()[(first + i * stride) / P].get((first + i * stride) % P);
    });
  }
};

// Where one thread's batch lies in each of N tensors, in elements. Only the first `packs` of the U exist.
template <int N, int P, int U>
struct Batch {
  static constexpr int kPack = P, kPacks = U;
  int64_t offset[N], stride[N];
  int packs;
  // Along a row: the column of the first element, and how many columns lie from one pack to the next.
  int64_t column;
  int column_stride;

  VC_DEVICE bool has(int u) const { return u == 0 || u < packs; }

  // A pack that does not exist is filled with `padding(input)`.
  template <class Inputs, class Padding>
  VC_DEVICE Loaded<P, U, Inputs> load(const Tensors& tensors, Padding padding) const {
    Loaded<P, U, Inputs> loaded;
    Inputs::each([&](auto slot) {
      constexpr int t = decltype(slot)::kIndex;
      const auto* from = static_cast<const typename decltype(slot)::Type*>(tensors.data[t]) + offset[t];
      VC_EACH(u, U) {
        loaded.template packs<t>()[u].fill(padding(t));
        if (has(u)) loaded.template packs<t>()[u].load(from + u * stride[t]);
      }
    });
    return loaded;
  }

  // Asks the L2 cache for the batch after this one, which costs no registers.
  template <class Inputs>
  VC_DEVICE void prefetch_next(const Tensors& tensors) const {
    Inputs::each([&](auto slot) {
      constexpr int t = decltype(slot)::kIndex;
      const auto* from = static_cast<const typename decltype(slot)::Type*>(tensors.data[t]) + offset[t];
      if (!Inputs::is_uniform(t))
        VC_EACH(u, U) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + (U + u) * stride[t]));
    });
  }

  // Writes the packs from `first` on, as many as y holds.
  template <class Outputs, int Size>
  VC_DEVICE void store(const Tensors& tensors, int first, const float (&y)[Outputs::kCount][Size]) const {
    Outputs::each([&](auto slot) {
      constexpr int output = decltype(slot)::kIndex, t = N - Outputs::kCount + output;
      if (Outputs::kCount > 1 && !tensors.data[t]) return;
      auto* to = static_cast<typename decltype(slot)::Type*>(tensors.data[t]) + offset[t];
      VC_EACH(u, Size / P) {
        if (has(first + u)) store_pack<P>(to + (first + u) * stride[t], y[output] + u * P);
      }
    });
  }

  // Adds to the element in column `wanted`, if it is among those of y, which start at pack `first`.
  template <int Size>
  VC_DEVICE void add_in_column(int64_t wanted, float amount, int first, float (&y)[Size]) const {
    const uint64_t at = wanted - column - first * column_stride;
    if (at >= uint64_t((Size / P - 1) * column_stride + P)) return;
    VC_EACH(i, Size) {
      if (int(at) == i / P * column_stride + i % P) y[i] += amount;
    }
  }
};

VC_DEVICE float no_padding(int) { return 0.0f; }

// Writes the states and the values of P adjacent rows. `first` and sink.rows are multiples of P.
template <class Pass, int P>
VC_DEVICE void emit(const Pass& pass, const Sink& sink, int64_t first, typename Pass::State (&state)[P]) {
  constexpr int F = kFields<typename Pass::State>;
  if (sink.state) {
    float fields[P * F];
    VC_EACH(i, P * F) fields[i] = field(state[i / F], i % F);
    store_pack<P * F>(sink.state + first * F, fields);
  }
  if (!sink.value) return;
  float values[Pass::kValues][P];
  VC_EACH(i, P) {
    float value[Pass::kValues];
    pass.finish(state[i], value);
    VC_EACH(v, Pass::kValues) values[v][i] = value[v];
  }
  VC_EACH(v, Pass::kValues) {
    const int64_t at = v * sink.rows + first;
    if (sink.value_type == VC_F32) store_pack<P>(static_cast<f32*>(sink.value) + at, values[v]);
    if (sink.value_type == VC_BF16) store_pack<P>(static_cast<bf16*>(sink.value) + at, values[v]);
    if (sink.value_type == VC_F16) store_pack<P>(static_cast<f16*>(sink.value) + at, values[v]);
  }
}

}  // namespace vc
