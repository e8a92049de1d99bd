// Reads a contiguous tensor and does next to nothing with it: the benchmarks' measure of read bandwidth.
// It shares no code with the traversals, so that a slow traversal cannot lower its own yardstick.
#pragma once

#include "base.h"

namespace vc {

// `seen` depends on every load and is almost never written, which keeps the loads and adds no traffic.
template <int Threads, int Loads>
VC_INLINE void read_all(const uint4* vectors, int64_t count, float* seen) {
  const int64_t first = int64_t{blockIdx.x} * Threads * Loads + threadIdx.x;
  uint32_t mixed = 0;
  VC_EACH(i, Loads) {
    const uint4 v = __ldcs(vectors + least(first + i * Threads, count - 1));
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mixed == 0x9e3779b9u) *seen = 1;
}

}  // namespace vc
