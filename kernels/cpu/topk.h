// The k largest logits of each row, on the CPU.
//
// A task reads one row from left to right, and keeps the keys of the elements that may still be among the k
// largest. Whenever its buffer fills, it drops all but the best k, and from then on skips every vector that
// has nothing above the k-th. That takes time in proportion to the row, whatever its order.
#pragma once

#include <algorithm>
#include <functional>

#include "cpu/memory.h"
#include "cpu/tasks.h"
#include "topk_common.h"

namespace vc {

template <class T>
void topk_of_row(const T* row, int length, int k, float* values, int64_t* ids) {
  const KeyFormat<T> format(length);
  const int limit = std::max(2 * k, 64);
  Key kept[2 * kMaxK + kLanes];
  int count = 0;
  // The k-th best so far. Until there is one, no key is below 0, and no comparison with NaN holds.
  Key kth_key = 0;
  Real kth_value = splat(kNaN);

  const auto keep_best = [&] {
    std::nth_element(kept, kept + k - 1, kept + count, std::greater<Key>());
    count = k;
  };

  for (int start = 0; start < length; start += kLanes) {
    const int lanes = least(kLanes, length - start);
    const Real x = load(row + start, 1, lanes, -kInf);
    if (all(x <= kth_value)) continue;  // an equal value loses too, since its index is higher
    for (int lane = 0; lane < lanes; ++lane) {
      kept[count] = format.key(ordered_bits(Bits(x)[lane]), start + lane);
      count += kept[count] > kth_key;
    }
    if (count >= limit) {
      keep_best();
      kth_key = kept[k - 1];
      kth_value = load_one(row + format.index(kth_key));
    }
  }

  keep_best();
  std::sort(kept, kept + k, std::greater<Key>());
  for (int i = 0; i < k; ++i) {
    ids[i] = format.index(kept[i]);
    values[i] = load_one(row + ids[i])[0];
  }
}

template <class T>
void topk(const TopkArguments& a, int threads) {
  in_parallel(threads, a.rows, a.rows * a.length, [&](int64_t row) {
    topk_of_row(row_start<T>(a, row), a.length, a.k, a.values + row * a.k, a.ids + row * a.k);
  });
}

}  // namespace vc
