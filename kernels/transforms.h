// Functions that are applied to logits as they are loaded, so that the result never exists in memory.
//
// A transform derives from the struct of its parameters, and has, for the logits of one of a pass's inputs,
//
//     void apply(int input, const Real (&logits)[N], Real (&result)[N]) const;   it keeps -inf, the padding
//     void times_derivative(int input, const Real (&logits)[N], Real (&grad)[N]) const;
#pragma once

#include "pass.h"

namespace vc {

// For each input. A softcap of 0 stands for none.
struct SoftcapParams {
  float first_softcap, first_factor;
  float second_softcap, second_factor;
};

// softcap * tanh(factor * logit), or with no softcap factor * logit
struct Softcap : SoftcapParams {
  template <int N>
  VC_INLINE void apply(int input, const Real (&logits)[N], Real (&result)[N]) const {
    const float softcap = input ? second_softcap : first_softcap,
                factor = input ? second_factor : first_factor;
    if (softcap == 0) {
      VC_EACH(i, N) result[i] = logits[i] * factor;
    } else {
      VC_EACH(i, N) result[i] = select(logits[i] == -kInf, logits[i], tanh(logits[i] * factor) * softcap);
    }
  }

  template <int N>
  VC_INLINE void times_derivative(int input, const Real (&logits)[N], Real (&grad)[N]) const {
    const float softcap = input ? second_softcap : first_softcap,
                factor = input ? second_factor : first_factor;
    if (softcap == 0) {
      VC_EACH(i, N) grad[i] *= factor;
      return;
    }
    VC_EACH(i, N) {  // 1 - tanh^2, in a form that keeps its digits where tanh is close to 1
      const Real e = decay(logits[i] * factor);
      grad[i] *= fast_divide(e, (1.0f + e) * (1.0f + e)) * (4 * softcap * factor);
    }
  }

 private:
  static VC_INLINE Real decay(Real z) { return exp2(abs(z) * (-2 * kLog2e)); }

  static VC_INLINE Real tanh(Real z) {
    const Real e = decay(z), square = z * z;
    // Near 0, 1 - e is mostly rounding error, so the Taylor series takes over.
    constexpr float kSeries[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3};
    Real series = splat(-1382.0f / 155925);
    VC_EACH(i, 4) series = fma(series, square, splat(kSeries[i]));
    const Real size = fast_divide(1.0f - e, 1.0f + e);
    return select(abs(z) < 0.35f, fma(z * square, series, z), select(z < 0.0f, -size, size));
  }
};

// A pass over transformed logits.
template <class Pass, class Transform>
struct Transformed : Pass {
  alignas(8) Transform transform;

  template <class State, class Row, int Inputs, int N, class... Weights>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[Inputs][N], const Place& place,
                        Weights&... weights) const {
    Real x[Inputs][N];
    VC_EACH(t, Inputs) transform.apply(t, logits[t], x[t]);
    Pass::absorb(state, row, x, place, weights...);
  }

  template <class State>
  VC_INLINE void add_label_logit(State& state, Real logit) const {
    Real x[1];
    transform.apply(0, {logit}, x);
    Pass::add_label_logit(state, x[0]);
  }

  template <class Row, int Inputs, int Outputs, int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[Inputs][N], Real (&y)[Outputs][N]) const {
    Real x[Inputs][N];
    VC_EACH(t, Inputs) transform.apply(t, logits[t], x[t]);
    Pass::apply(row, x, y);
  }
};

// The same for a map whose outputs are the gradients of its inputs. It has no column traversal, which does
// not call chain_rule.
template <class Pass, class Transform>
struct TransformedGradient : Transformed<Pass, Transform> {};

template <class Pass>
VC_INLINE const Pass& untransformed(const Pass& pass) {
  return pass;
}

template <class Pass, class Transform>
VC_INLINE const Pass& untransformed(const TransformedGradient<Pass, Transform>& pass) {
  return pass;
}

// Multiplies by the derivative of the pass's transform, if it has one.
template <class Pass, class Logits, class Gradients>
VC_INLINE void times_derivative(const Pass&, const Logits&, Gradients&) {}

template <class Pass, class Transform, int Inputs, int Outputs, int N>
VC_INLINE void times_derivative(const Transformed<Pass, Transform>& pass, const Real (&logits)[Inputs][N],
                                Real (&grad)[Outputs][N]) {
  VC_EACH(t, Outputs) pass.transform.times_derivative(t, logits[t], grad[t]);
}

// A map's last step before rounding: it turns gradients of transformed logits into those of the logits.
template <class Pass, class Logits, class Gradients>
VC_INLINE void chain_rule(const Pass&, const Logits&, Gradients&) {}

template <class Pass, class Transform, class Logits, class Gradients>
VC_INLINE void chain_rule(const TransformedGradient<Pass, Transform>& pass, const Logits& logits,
                          Gradients& grad) {
  times_derivative(static_cast<const Transformed<Pass, Transform>&>(pass), logits, grad);
}

}  // namespace vc
