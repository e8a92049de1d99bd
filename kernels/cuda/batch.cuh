// A batch is U packs, all loaded before the first is used, which is what keeps the memory system busy.
#pragma once

#include "cuda/pack.cuh"
#include "pass.h"

namespace vc {

// U packs of each input, as they came from memory. Decoded, 16-bit elements would take twice the registers.
template <int P, int U, Access A, class Inputs>
struct Loaded;

template <int P, int U, Access A>
struct Loaded<P, U, A, Types<>> {};

template <int P, int U, Access A, class First, class... Rest>
struct Loaded<P, U, A, Types<First, Rest...>> : Loaded<P, U, A, Types<Rest...>> {
  InputPack<First, P, A> own[U];

  template <int Input>
  VC_INLINE auto& packs() {
    if constexpr (Input == 0) {
      return own;
    } else {
      return Loaded<P, U, A, Types<Rest...>>::template packs<Input - 1>();
    }
  }

  // x[t][i] is element `first + i * stride` of input t.
  template <int N>
  VC_INLINE void decode(int first, int stride, float (&x)[1 + sizeof...(Rest)][N]) {
    Types<First, Rest...>::each([&](auto slot) {
      constexpr int t = decltype(slot)::kIndex;
      VC_EACH(i, N) x[t][i] = packs<t>()[(first + i * stride) / P].get((first + i * stride) % P);
    });
  }
};

VC_INLINE float no_padding(int) { return 0.0f; }

// Where one thread's batch lies in each of N tensors, in elements. Only the first `packs` of the U exist.
// In shared memory, offsets count from its start.
template <int N, int P, int U, Access A = kAligned>
struct Batch {
  static constexpr int kPack = P, kPacks = U;
  int64_t offset[N], stride[N];
  int packs;
  // Along a row: the column of the first element, and how many columns lie from one pack to the next.
  int64_t column;
  int column_stride;
  int swizzle[N];  // in shared memory

  VC_INLINE bool has(int u) const { return u == 0 || u < packs; }

  template <class T>
  VC_INLINE T* pack(const Tensors& tensors, int t, int u) const {
    if constexpr (A == kShared && P == 1) {
      return in_shared<T>(offset[t], swizzle[t]) + u;
    } else if constexpr (A == kShared) {
      return in_shared<T>(offset[t] + u * P, swizzle[t]);
    } else {
      return static_cast<T*>(tensors.address[t].data) + offset[t] + u * stride[t];
    }
  }

  // A pack that does not exist is filled with `padding(input)`.
  template <class Inputs, class Padding>
  VC_INLINE Loaded<P, U, A, Inputs> load(const Tensors& tensors, Padding padding) const {
    Loaded<P, U, A, Inputs> loaded;
    Inputs::each([&](auto slot) {
      constexpr int t = decltype(slot)::kIndex;
      using T = typename decltype(slot)::Type;
      VC_EACH(u, U) {
        loaded.template packs<t>()[u].fill(padding(t));
        if (has(u)) loaded.template packs<t>()[u].load(pack<T>(tensors, t, u));
      }
    });
    return loaded;
  }

  template <class Inputs>
  VC_INLINE float first_element(const Tensors& tensors) const {
    return load<Inputs>(tensors, no_padding).template packs<0>()[0].get(0);
  }

  // Asks the L2 cache for the batch after this one, which costs no registers.
  template <class Inputs>
  VC_INLINE void prefetch_next(const Tensors& tensors) const {
    Inputs::each([&](auto slot) {
      constexpr int t = decltype(slot)::kIndex;
      using T = typename decltype(slot)::Type;
      if (!Inputs::is_uniform(t))
        VC_EACH(u, U) asm volatile("prefetch.global.L2 [%0];" ::"l"(pack<T>(tensors, t, U + u)));
    });
  }

  // Writes the packs from `first` on, as many as y holds.
  template <class Outputs, int Size>
  VC_INLINE void store(const Tensors& tensors, int first, const float (&y)[Outputs::kCount][Size]) const {
    Outputs::each([&](auto slot) {
      constexpr int output = decltype(slot)::kIndex, t = N - Outputs::kCount + output;
      if (Outputs::kCount > 1 && !tensors.address[t].given()) return;
      using T = typename decltype(slot)::Type;
      VC_EACH(u, Size / P) {
        if (has(first + u)) store_pack<P, A>(pack<T>(tensors, t, first + u), y[output] + u * P);
      }
    });
  }

  // Along a row, that of `count` packs from `first` on.
  VC_INLINE Place place(int first, int count) const {
    return {min(packs - first, count) * P, column + first * column_stride, column_stride, P, count};
  }
};

}  // namespace vc
