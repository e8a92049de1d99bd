// What the losses over a row of logits share.
//
// Row data: the labels (int64) or the mask (bytes, or null); the upstream gradient; one float that divides it
// (or null); the merged states so far, or null and then brief states.
// Options: the temperature, one of the loss's own, the upstream's stride; for labels the shard's first
// column, its width and the label to ignore; the number of ranks that hold a part of each row.
//
// A state's field `counts` is the number of ranks on which the row counts, or NaN after a fault in the data.
// The last value of each loss is 1 if that is all of them, 0 if it is none, and otherwise NaN.
#pragma once

#include "states/max_sum.h"

namespace vc {

struct CountedRow : ClassRow {
  Real counts;
};

struct ClassLoss {
  static constexpr bool kColumns = false;

  const void* selector;
  const float *upstream, *divisor, *states[2];
  float rate, inverse_temperature;
  int upstream_stride;
  int64_t start, width;
  double ignored;
  float ranks;

  explicit ClassLoss(const vc_call& call)
      : selector(call.row_data[0]),
        upstream(static_cast<const float*>(call.row_data[1])),
        divisor(static_cast<const float*>(call.row_data[2])),
        states{static_cast<const float*>(call.row_data[3]), static_cast<const float*>(call.row_data[4])},
        rate(1.4426950408889634 / call.options[0]),
        inverse_temperature(1 / call.options[0]),
        upstream_stride(call.options[2]),
        start(call.options[3]),
        width(call.options[4]),
        ignored(call.options[5]),
        ranks(call.options[6]) {}

  VC_DEVICE float padding(int) const { return -kInf; }

  VC_DEVICE CountedRow masked_row(RowIndex index) const {
    const int mask = selector ? static_cast<const uint8_t*>(selector)[first_row(index)] : 1;
    return {{mask == 0}, splat(mask > 1 ? kNaN : mask)};
  }

  VC_DEVICE CountedRow labelled_row(RowIndex index) const {
    const int64_t label = static_cast<const int64_t*>(selector)[first_row(index)];
    const uint64_t column = uint64_t(label) - start;
    const bool skipped = double(label) == ignored, here = !skipped && column < uint64_t(width);
    return {{skipped, here ? int64_t(column) : -1}, splat(skipped ? 0.0f : 1.0f)};
  }

  // The upstream gradient of value `which` over the divisor and the temperature, or NaN if `counted` is.
  VC_DEVICE Real scale(RowIndex index, Real counted, int which = 0) const {
    const float factor = divisor ? inverse_temperature / *divisor : inverse_temperature;
    return fetch(upstream + which, index, upstream_stride) * factor * counted;
  }

  VC_DEVICE Real counted(Real counts) const {
    return select(counts == ranks, splat(1.0f), select(counts == 0.0f, counts, splat(kNaN)));
  }

  // `value` where the row counts, and otherwise 0 or NaN.
  static VC_DEVICE Real if_counted(Real counted, Real value) {
    return select(counted > 0.0f, value, counted);
  }

  // Keeps NaN, which a maximum would drop.
  static VC_DEVICE Real non_negative(Real x) { return select(x < 0.0f, splat(0.0f), x); }
};

// The part of a state that follows the label.
struct Label {
  Real logit, owners, counts;

  static VC_DEVICE Label of(const CountedRow& row, Real picked) {
    return {picked, splat(row.column < 0 ? 0.0f : 1.0f), row.counts};
  }

  VC_DEVICE Label operator+(const Label& other) const {
    return {logit + other.logit, owners + other.owners, counts + other.counts};
  }

  // `counts`, or NaN for a label that no shard holds, which is out of range.
  VC_DEVICE Real valid_counts() const {
    return select((counts == 0.0f) | (owners == 1.0f), counts, splat(kNaN));
  }
};

}  // namespace vc
