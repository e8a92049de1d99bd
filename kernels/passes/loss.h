// What the losses over a row of logits share.
#pragma once

#include "passes/max_sum.h"
#include "totals.h"

namespace vc {

struct Temperature {
  Option rate;  // log2(e) / temperature, so that exp(x / temperature) is exp2(x * rate)
  Option inverse_temperature;
};

// In a mask, 1 is a row that counts and 0 one that does not. Anything else is a fault, or true in a bool.
struct RowMask {
  Optional<const uint8_t> mask;
  bool mask_is_bool;
};

VC_INLINE MaskedRow masked_row(const RowMask& rows, RowIndex index) {
  const int entry = rows.mask.given() ? rows.mask.data[first_row(index)] : 1;
  return {entry == 0, splat(entry <= 1 ? entry : rows.mask_is_bool ? 1.0f : kNaN)};
}

// Whether a later pass skips a row, by the `row_status` that is the last field of its Saved. So only the
// first pass reads the mask, and the caller may use its memory again at once. Without a mask, the loads of
// the logits need not wait for this one.
template <class Saved>
VC_INLINE bool was_skipped(bool has_mask, const float* saved, RowIndex index) {
  static_assert(offsetof(Saved, row_status) == sizeof(Saved) - sizeof(Real));
  return has_mask && saved[(first_row(index) + 1) * kFields<Saved> - 1] == 0;
}

// A row has to count on all the ranks that hold a part of it, or on none.
VC_INLINE Real status_of(Real active_ranks, float vocab_ranks) {
  return select(active_ranks == vocab_ranks, splat(1.0f),
                select(active_ranks == 0.0f, active_ranks, splat(kNaN)));
}

// The gradient of a loss: of each row's, or of their sum over `divisor`.
struct LossGradient {
  PerRow grad_loss;
  Optional<const float> divisor;
};

// What multiplies a row's derivative with respect to logits / temperature.
VC_INLINE Real row_factor(const LossGradient& upstream, RowIndex index, float inverse_temperature = 1) {
  const auto& divisor = upstream.divisor;
  return fetch(upstream.grad_loss, index) *
         (divisor.given() ? inverse_temperature / *divisor.data : inverse_temperature);
}

// Keeps NaN, which a maximum would drop.
VC_INLINE Real non_negative(Real x) { return select(x < 0.0f, splat(0.0f), x); }

}  // namespace vc
