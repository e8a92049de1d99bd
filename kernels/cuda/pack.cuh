// Loads and stores that convert to and from float.
//
// A pack is P adjacent elements that one thread moves at once: 16 bytes of the narrowest type, or a single
// element where the tensors are strided or a tile's rows start anywhere.
#pragma once

#include "cuda/real.cuh"

namespace vc {

extern __shared__ __align__(128) uint4 shared_memory[];

// Where packs lie.
enum Access {
  kAligned,    // in global memory, on 16-byte boundaries
  kUnaligned,  // the same, but those of the inputs may start at any element
  kShared,     // in shared memory, aligned
};

// Lanes that read 16-byte vectors an even number apart would cause bank conflicts. So the eight
// vectors of every 128 bytes are permuted, by higher bits of their place. A `swizzle` says which.
constexpr int kNoSwizzle = 31;

template <class T>
VC_INLINE T* in_shared(unsigned element, int swizzle) {
  const unsigned byte = element * sizeof(T);
  return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + (byte ^ (byte >> swizzle & 0x70)));
}

// The first or the second vector of a pack, which a swizzle may have swapped.
VC_INLINE uint4& shared_vector(const void* pack, int v) {
  const unsigned byte = static_cast<const char*>(pack) - reinterpret_cast<const char*>(shared_memory);
  return *reinterpret_cast<uint4*>(in_shared<char>(byte ^ 16 * v, kNoSwizzle));
}

// One element, in the low bits of a word.
VC_INLINE float decode(f32, uint32_t word) { return __uint_as_float(word); }
VC_INLINE float decode(bf16, uint32_t word) { return __uint_as_float(word << 16); }
VC_INLINE float decode(f16, uint32_t word) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(uint16_t(word)));
  return x;
}

// The element in the high half of a word.
VC_INLINE float decode_high(bf16, uint32_t word) { return __uint_as_float(word & 0xffff0000u); }
VC_INLINE float decode_high(f16, uint32_t word) { return decode(f16{}, word >> 16); }

// The 16-bit element i of a pack, from the word that holds it.
template <class T>
VC_INLINE float decode_half(uint32_t word, int i) {
  return i % 2 ? decode_high(T{}, word) : decode(T{}, word);
}

// One word: `low` alone in fp32, both in the 16-bit types.
VC_INLINE uint32_t encode(f32, float low, float) { return __float_as_uint(low); }
#if __CUDA_ARCH__ >= 800
VC_INLINE uint32_t encode(bf16, float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
VC_INLINE uint32_t encode(f16, float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#else
// Cards before Ampere convert one fp16 at a time, and no bf16. Both round to nearest even, as above.
VC_INLINE uint32_t encode_half(bf16, float x) {
  const uint32_t bits = __float_as_uint(x);
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : 0x7fffu;
}
VC_INLINE uint32_t encode_half(f16, float x) {
  uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}
template <class T>
VC_INLINE uint32_t encode(T, float low, float high) {
  return encode_half(T{}, low) | encode_half(T{}, high) << 16;
}
#endif

template <class T, int P, Access A>
struct Pack {
  static constexpr int kBytes = P * sizeof(T), kWords = ceil_div(kBytes, 4);
  uint32_t word[kWords];

  VC_INLINE void fill(float x) {
    VC_EACH(w, kWords) word[w] = encode(T{}, x, x);
  }

  VC_INLINE void load(const T* from) {
    if constexpr (kBytes >= 16) {
      VC_EACH(v, kWords / 4) {
        const uint4 data =
            A == kShared ? shared_vector(from, v) : __ldg(reinterpret_cast<const uint4*>(from) + v);
        word[4 * v] = data.x, word[4 * v + 1] = data.y, word[4 * v + 2] = data.z, word[4 * v + 3] = data.w;
      }
    } else if constexpr (kBytes == 4) {
      word[0] = *reinterpret_cast<const uint32_t*>(from);
    } else {
      static_assert(kBytes == 2);
      word[0] = from->bits;
    }
  }

  VC_INLINE void store(T* to) const {
    if constexpr (kBytes % 16 == 0) {
      VC_EACH(v, kWords / 4) {
        const uint4 data = {word[4 * v], word[4 * v + 1], word[4 * v + 2], word[4 * v + 3]};
        A == kShared ? void(shared_vector(to, v) = data) : __stcs(reinterpret_cast<uint4*>(to) + v, data);
      }
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = {word[0], word[1]};
    } else if constexpr (kBytes == 2) {
      to->bits = word[0];
    } else {
      VC_EACH(w, kWords) reinterpret_cast<uint32_t*>(to)[w] = word[w];
    }
  }

  VC_INLINE float get(int i) const {
    if constexpr (sizeof(T) == 4) {
      return decode(T{}, word[i]);
    } else {
      return decode_half<T>(word[i / 2], i);
    }
  }
};

// Reads the 4-byte words in which the pack lies, and leaves it to the L1 cache to join them. That may include
// the element before the pack, which is in the same allocation. The last element is loaded on its own, so
// that the one after the pack is never read.
template <class T, int P>
struct UnalignedPack : Pack<T, P, kUnaligned> {
  using Words = Pack<T, P, kUnaligned>;
  uint32_t last, shift;  // of 16-bit elements: the last one, and 16 in the low five bits at an odd address

  VC_INLINE void fill(float x) { Words::fill(x), last = shift = 0; }

  VC_INLINE void load(const T* from) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(from);
    VC_EACH(w, Words::kWords) this->word[w] = __ldg(reinterpret_cast<const uint32_t*>(address & ~3ull) + w);
    if constexpr (sizeof(T) == 2) last = __ldg(&from[P - 1].bits), shift = 8 * address;
  }

  VC_INLINE float get(int i) const {
    if constexpr (sizeof(T) == 4) {
      return Words::get(i);
    } else {
      const uint32_t pair =
          __funnelshift_r(this->word[i / 2], i < P - 2 ? this->word[i / 2 + 1] : last, shift);
      return decode_half<T>(pair, i);
    }
  }
};

template <int P, Access A>
struct Pack<uniform, P, A> {
  float value;

  VC_INLINE void fill(float x) { value = x; }
  VC_INLINE void load(const uniform* from) { value = __ldg(&from->value); }
  VC_INLINE float get(int) const { return value; }
};

template <class T, int P, Access A>
VC_INLINE auto input_pack() {
  if constexpr (A == kUnaligned && !kIsSame<T, uniform>) {
    return UnalignedPack<T, P>();
  } else {
    return Pack<T, P, A>();
  }
}

template <class T, int P, Access A>
using InputPack = decltype(input_pack<T, P, A>());

template <int P, Access A, class T>
VC_INLINE void store_pack(T* to, const float* x) {
  constexpr int kPerWord = P == 1 ? 1 : 4 / sizeof(T);
  Pack<T, P, A> pack;
  VC_EACH(w, pack.kWords) pack.word[w] = encode(T{}, x[w * kPerWord], x[(w + 1) * kPerWord - 1]);
  pack.store(to);
}

}  // namespace vc
