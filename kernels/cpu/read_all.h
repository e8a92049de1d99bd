// Reads a contiguous tensor and does next to nothing with it: the benchmarks' measure of read bandwidth.
// It shares no code with the traversals, so that a slow traversal cannot lower its own yardstick.
#pragma once

#include "cpu/tasks.h"

namespace vc {

// `seen` depends on every load and is almost never written, which keeps the loads and adds no traffic.
inline void read_all(const uint32_t* words, int64_t count, uint32_t* seen, int threads) {
  constexpr int64_t kSpan = 65536;
  in_parallel(threads, ceil_div(count, kSpan), count, [&](int64_t task) {
    uint32_t mixed = 0;
    for (int64_t i = task * kSpan, end = least(i + kSpan, count); i < end; ++i) mixed ^= words[i];
    if (mixed == 0x9e3779b9u) __atomic_store_n(seen, 0, __ATOMIC_RELAXED);
  });
}

}  // namespace vc
