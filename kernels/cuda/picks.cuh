// Runs the functions of picks_common.h with one warp for each row.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/team.cuh"
#include "picks_common.h"

namespace vc {

constexpr int kPickThreads = 128;

struct Warp {
  static constexpr int kCount = 32;

  static VC_INLINE int first() { return threadIdx.x % kCount; }
  static VC_INLINE int64_t row() { return (int64_t{blockIdx.x} * kPickThreads + threadIdx.x) / kCount; }

  static VC_INLINE int max(int x) {
    VC_EACH(step, 5) x = ::max(x, __shfl_xor_sync(~0u, x, 1 << step));
    return x;
  }

  static VC_INLINE double sum(double x) { return warp_sum(x); }

  template <class T>
  static VC_INLINE float read(const T* from) {
    Pack<T, 1, kAligned> pack;
    pack.load(from);
    return pack.get(0);
  }

  template <class T>
  static VC_INLINE void write(T* to, float x) {
    Pack<T, 1, kAligned> pack;
    pack.fill(x);
    pack.store(to);
  }
};

template <class T>
VC_INLINE void gather_picks(const GatherArguments& a) {
  if (Warp::row() < a.layout.rows) gather_row<T, Warp>(a, Warp::row());
}

template <class T>
VC_INLINE void scatter_picks(const ScatterArguments& a) {
  if (Warp::row() < a.layout.rows) scatter_row<T, Warp>(a, Warp::row());
}

}  // namespace vc
