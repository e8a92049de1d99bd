// A team is the 1, 2, 4, ... or 256 adjacent threads that share one task.
#pragma once

#include "cuda/real.cuh"
#include "pass.h"

namespace vc {

constexpr int kMostWarps = 8;  // in a block

template <class T>
VC_INLINE T warp_sum(T x) {
  VC_EACH(step, 5) x += __shfl_xor_sync(~0u, x, 1 << step);
  return x;
}

// Merges the states of each run of `lanes` adjacent lanes, in a fixed order.
template <class Pass, class State>
VC_INLINE void merge_lanes(const Pass& pass, State& state, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    State other;
    VC_EACH(f, kFields<State>) field(other, f) = __shfl_xor_sync(~0u, field(state, f), distance);
    state = pass.merge(state, other);
  }
}

struct Team {
  int log2_size, size, member;
  int64_t task;

  VC_INLINE Team(int log2, unsigned block)
      : log2_size(log2),
        size(1 << log2),
        member(threadIdx.x & (size - 1)),
        task((int64_t{block} * blockDim.x + threadIdx.x) >> log2) {}

  // Merges the members' states, in a fixed order. Every thread of the block calls it, with a barrier between
  // calls. The first member holds the result.
  template <class Pass, class State>
  VC_INLINE void merge(const Pass& pass, State& state) const {
    merge_lanes(pass, state, min(size, 32));
    if (size <= 32) return;
    __shared__ State of_warp[kMostWarps];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = state;
    __syncthreads();
    if (member >= 32) return;
    state = of_warp[threadIdx.x / 32 + (member & (size / 32 - 1))];
    merge_lanes(pass, state, size / 32);
  }
};

}  // namespace vc
