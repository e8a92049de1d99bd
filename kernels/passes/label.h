// The softmax of a row that has a label.
//
// The label is left out of the sum of weights, and joins it only at the end. In a confident row its weight is
// 1, and the loss and the label's gradient are both about the sum of the others, which 1 would round away.
#pragma once

#include "passes/loss.h"

namespace vc {

// The labels are global class ids. This shard holds the classes from `vocab_start` on.
struct Labels {
  Optional<const int64_t> labels;
  int64_t ignore_index;
  int64_t vocab_start, shard_width;
};

VC_INLINE LabelledRow labelled_row(const Labels& labels, RowIndex index) {
  const int64_t label = labels.labels.data[first_row(index)];
  const uint64_t column = uint64_t(label) - labels.vocab_start;
  const bool skipped = label == labels.ignore_index, here = !skipped && column < uint64_t(labels.shard_width);
  return {{skipped, splat(skipped ? 0.0f : 1.0f)}, here ? int64_t(column) : -1};
}

// Copies the logits, with -inf in place of the label's. Returns which that is.
template <int N>
VC_INLINE Element leave_out_label(const LabelledRow& row, const Place& place, const Real (&logits)[N],
                                  Real (&others)[N]) {
  Element label;
  VC_EACH(i, N) others[i] = logits[i];
  if (place.may_hold(row.label_column)) {
    label = place.find(row.label_column);
    VC_EACH(i, N) others[i] = select(label.is(i), splat(-kInf), others[i]);
  }
  return label;
}

// The part of a state that follows the label.
struct Label {
  Real logit;
  Real owners;  // how many shards hold it

  VC_INLINE Label operator+(const Label& other) const { return {logit + other.logit, owners + other.owners}; }

  // In a row that counts, a label that no shard holds is out of range, which is a fault.
  VC_INLINE Real checked(Real row_status) const {
    return select((row_status == 0.0f) | (owners == 1.0f), row_status, splat(kNaN));
  }
};

// The normaliser of a whole row: its maximum, and by how much the sum of its weights exceeds 1.
struct Normaliser {
  Real max, excess;

  // From the other classes' and the label, if there is one. Gives log2 of the label's weight too.
  static VC_INLINE Normaliser of(const MaxSum& others, const Label& label, float rate, Real& log2_weight) {
    const Real logit[1] = {select(label.owners == 0.0f, splat(-kInf), label.logit)};
    const Real max = others.max_with(logit);
    log2_weight = (logit[0] - max) * rate;
    return {max, fma(others.sum, others.decay(max, rate), exp2(log2_weight) - 1.0f)};
  }

  VC_INLINE Real sum() const { return 1.0f + excess; }

  // log1p(excess). The second term is what the sum lost when it was rounded.
  VC_INLINE Real log_sum() const {
    return log(sum()) + select(sum() < 2.0f, excess - (sum() - 1.0f), splat(0.0f));
  }

  // The same, with an excess of NaN where the row has no softmax.
  VC_INLINE Normaliser checked() const {
    return {max, select((excess > -1.0f) & (excess < kInf), excess, splat(kNaN))};
  }
};

}  // namespace vc
