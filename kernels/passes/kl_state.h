// The state of KL(p || q) from two rows of logits, and what is saved of it.
#pragma once

#include "passes/loss.h"

namespace vc {

// The moment is kept this much smaller, so that logits masked by the lowest float do not overflow it.
constexpr float kMomentScale = 0x1p-40f;

struct KlState {
  MaxSum p, q;     // here `max` may stay a few units under the true maximum
  Real moment;     // the sum of p's weight * ((p's logit - its max) - (q's logit - its max))
  Real unmatched;  // positive if q is -inf where p is not masked: the weight there may have underflowed
  Real active_ranks;

  // `moment`, once the maxima have risen. A weight of 0 gives 0 even if the rest is infinite, so this selects
  // rather than multiplies.
  VC_INLINE Real moment_below(Real next_p, Real next_q, float rate) const {
    const Real decay = p.decay(next_p, rate), shift = ((p.max - next_p) - (q.max - next_q)) * kMomentScale;
    return select(decay * p.sum == 0.0f, splat(0.0f), decay * fma(p.sum, shift, moment));
  }

  // The mean, under p, of the difference of the shifted logits.
  VC_INLINE Real mean_gap() const {
    return select(unmatched > 0.0f, splat(kInf), moment) / p.normaliser() * (1 / kMomentScale);
  }
};

struct KlSaved {
  Real max_p, sum_p, max_q, sum_q;  // a sum is NaN where that side has no softmax, or after a fault
  Real mean_gap, row_status;
};

}  // namespace vc
