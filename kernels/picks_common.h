// Moves the K elements that a row's ids pick: out of the logits, and into their gradient.
//
// A device supplies `Lanes`, the threads that share a row: `first()` and `kCount` number them, `sum` and
// `max` combine their values, and `read` and `write` convert one element.
#pragma once

#include "job.h"

namespace vc {

// What stands for the column of an id that has none in this shard.
constexpr float kElsewhere = -1, kIgnored = -2;

// All but the logits is contiguous, and [rows, picks] unless it says otherwise.
struct GatherArguments {
  const void* logits;
  const int64_t* ids;
  Optional<const uint8_t> mask;    // [rows], a RowMask of passes/loss.h
  Optional<const float> upstream;  // the gradient of each id's log-probability
  float* picked;                   // 0 for an id with no column
  float* columns;
  uint8_t* row_mask;      // [rows]: `mask`, less the rows with no id, and with a fault for a bad id
  Optional<float> total;  // [rows]: the sum of `upstream` over the ids that are not ignored
  Layout layout;
  int64_t picks, ignore_index, vocab_start, shard_width;
  int upstream_stride;  // 0 if one number stands for all
  bool mask_is_bool, is_split;
};

template <class T, class Lanes>
VC_INLINE void gather_row(const GatherArguments& a, int64_t row) {
  int64_t start[1];
  locate(a.layout, row, start);
  const T* logits = static_cast<const T*>(a.logits) + start[0];
  int entry = 0;
  double total = 0;
  for (int64_t pick = row * a.picks + Lanes::first(); pick < (row + 1) * a.picks; pick += Lanes::kCount) {
    const uint64_t column = uint64_t(a.ids[pick]) - a.vocab_start;
    const bool wanted = a.ids[pick] != a.ignore_index, here = wanted && column < uint64_t(a.shard_width);
    a.picked[pick] = here ? Lanes::read(logits + int64_t(column) * a.layout.strides[0].step) : 0.0f;
    a.columns[pick] = here ? float(column) : wanted ? kElsewhere : kIgnored;
    if (!wanted) continue;
    if (entry < 2) entry = here || a.is_split ? 1 : 2;
    if (a.upstream.given()) total += a.upstream.data[pick * a.upstream_stride];
  }
  entry = Lanes::max(entry), total = Lanes::sum(total);
  if (Lanes::first() != 0) return;
  const int given = a.mask.given() ? a.mask.data[row] : 1;
  a.row_mask[row] = entry * (a.mask_is_bool ? given != 0 : given);
  if (a.total.given()) a.total.data[row] = float(total);
}

struct ScatterArguments {
  void* gradient;
  const float* columns;
  const float* dense_term;
  const float* one_hot_term;
  Layout layout;
  int64_t picks;
};

// The picks of one column have the same terms, so it does not matter which of them writes last.
template <class T, class Lanes>
VC_INLINE void scatter_row(const ScatterArguments& a, int64_t row) {
  int64_t start[1];
  locate(a.layout, row, start);
  T* gradient = static_cast<T*>(a.gradient) + start[0];
  for (int64_t pick = row * a.picks + Lanes::first(); pick < (row + 1) * a.picks; pick += Lanes::kCount) {
    if (a.columns[pick] < 0) continue;
    T* element = gradient + int64_t(a.columns[pick]) * a.layout.strides[0].step;
    Lanes::write(element, a.dense_term[pick] + a.one_hot_term[pick]);
  }
}

}  // namespace vc
