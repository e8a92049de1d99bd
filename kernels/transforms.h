// Functions that are applied to logits as they are loaded, so that the result never exists in memory.
//
// A transform derives from the struct of its parameters, and has
//
//     Real operator()(Real logit) const;   which keeps -inf, since that is padding
//     Real derivative(Real logit) const;
#pragma once

#include "pass.h"

namespace vc {

struct SoftcapParams {
  float softcap;
  float scale_over_softcap;
};

// softcap * tanh(scale * logit / softcap)
struct Softcap : SoftcapParams {
  VC_INLINE Real operator()(Real logit) const {
    const Real z = logit * scale_over_softcap, e = decay(z), square = z * z;
    // Near 0, 1 - e is mostly rounding error, so the Taylor series takes over.
    constexpr float kSeries[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3};
    Real series = splat(-1382.0f / 155925);
    VC_EACH(i, 4) series = fma(series, square, splat(kSeries[i]));
    const Real size = fast_divide(1.0f - e, 1.0f + e);
    const Real tanh = select(abs(z) < 0.35f, fma(z * square, series, z), select(z < 0.0f, -size, size));
    return select(logit == -kInf, logit, tanh * softcap);
  }

  // scale * (1 - tanh^2), in a form that keeps its digits where tanh is close to 1.
  VC_INLINE Real derivative(Real logit) const {
    const Real e = decay(logit * scale_over_softcap);
    return fast_divide(e, (1.0f + e) * (1.0f + e)) * (4 * softcap * scale_over_softcap);
  }

 private:
  static VC_INLINE Real decay(Real z) { return exp2(abs(z) * (-2 * kLog2e)); }
};

// A loss, or its gradient, of transformed logits. Neither has a column traversal, which has no chain_rule.
template <class Pass, class Transform>
struct Transformed : Pass {
  alignas(8) Transform transform;

  template <class State, class Row, int Inputs, int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[Inputs][N], Real count) const {
    Pass::absorb(state, row, transformed(logits).values, count);
  }

  template <class State>
  VC_INLINE void add_label_logit(State& state, Real logit) const {
    Pass::add_label_logit(state, transform(logit));
  }

  template <class Row, int Inputs, int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[Inputs][N], Real (&grad)[Inputs][N]) const {
    Pass::apply(row, transformed(logits).values, grad);
  }

 private:
  template <int Inputs, int N>
  VC_INLINE auto transformed(const Real (&logits)[Inputs][N]) const {
    struct {
      Real values[Inputs][N];
    } result;
    VC_EACH(t, Inputs)
      VC_EACH(i, N) result.values[t][i] = transform(logits[t][i]);
    return result;
  }
};

// A map's last step before rounding: it turns gradients of transformed logits into those of the logits.
template <class Pass, class Logits, class Gradients>
VC_INLINE void chain_rule(const Pass&, const Logits&, Gradients&) {}

template <class Pass, class Transform, int Inputs, int N>
VC_INLINE void chain_rule(const Transformed<Pass, Transform>& pass, const Real (&logits)[Inputs][N],
                          Real (&grad)[Inputs][N]) {
  VC_EACH(t, Inputs)
    VC_EACH(i, N) grad[t][i] *= pass.transform.derivative(logits[t][i]);
}

}  // namespace vc
