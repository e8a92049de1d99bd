// The state of KL(p || q) from two rows of logits.
#pragma once

#include "states/class_loss.h"

namespace vc {

// The moment is kept this much smaller, so that logits masked by the lowest float do not overflow it.
constexpr float kMomentScale = 0x1p-40f;

struct KlState {
  MaxSum p, q;     // here `max` may stay a few units under the true maximum
  Real moment;     // the sum of p's weight * ((p's logit - its max) - (q's logit - its max))
  Real unmatched;  // positive if q is -inf where p is not masked: the weight there may have underflowed
  Real counts;

  // A weight of 0 gives 0 even if the rest is infinite, so this selects rather than multiplies.
  VC_DEVICE Real moment_below(Real next_p, Real next_q, float rate) const {
    const Real decay = p.decay(next_p, rate), shift = ((p.max - next_p) - (q.max - next_q)) * kMomentScale;
    return select(decay * p.sum == 0.0f, splat(0.0f), decay * fma(p.sum, shift, moment));
  }

  // The mean, under p, of the difference of the shifted logits.
  VC_DEVICE Real mean() const {
    return select(unmatched > 0.0f, splat(kInf), moment) / p.normaliser() * (1 / kMomentScale);
  }
};

}  // namespace vc
