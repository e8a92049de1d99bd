// beta * KL(p || m) + (1 - beta) * KL(q || m) with m = beta * p + (1 - beta) * q, from the logits of p and q,
// and the gradients of both. Own option: beta, strictly between 0 and 1.
// It is a second read: the first merged state is that of kl_logits.h, for the global normalisers.
#pragma once

#include "states/kl_state.h"

namespace vc {

struct JsdState {
  Real divergence[2], counts;  // KL(p || m) and KL(q || m), in bits
};

template <class P, class Q>
struct JsdPointwise : ClassLoss {
  using Inputs = Types<P, Q>;
  struct Row : CountedRow {
    Real max[2], minus_log2_sum[2];
  };

  float share[2], lowest;

  explicit JsdPointwise(const vc_call& call) : ClassLoss(call), lowest(-1e4f / rate) {
    // Rounded so that the two add up to exactly 1, which makes the divergence of equal rows exactly 0.
    const double beta = call.options[1], small = beta < 0.5 ? beta : 1 - beta;
    const int which = beta < 0.5 ? 0 : 1;
    share[which] = small < 1e-37 ? 1e-37 : small;
    share[1 - which] = 1 - share[which];
  }

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<KlState>(states[0], index);
    return {{{masked_row(index).skipped}, counted(state.counts)},
            {state.p.max, state.q.max},
            {log(state.p.normaliser()) * -kLog2e, log(state.q.normaliser()) * -kLog2e}};
  }

  // The probability of each side, and log2 of its ratio to the mixture. The mixture is formed relative to the
  // larger side, where it cannot underflow and its logarithm is small enough to be accurate.
  template <int N>
  VC_DEVICE void compare(const Row& row, const Real (&x)[2][N], Real (&probability)[2][N],
                         Real (&ratio)[2][N]) const {
    const Real zero = splat(0.0f), one = splat(1.0f);
    VC_EACH(i, N) {
      Real logs[2];
      VC_EACH(k, 2)
        logs[k] = fma(larger(splat(lowest), x[k][i] - row.max[k]), splat(rate), row.minus_log2_sum[k]);
      const Real gap = logs[0] - logs[1], lower = exp2(-abs(gap)), top = exp2(larger(logs[0], logs[1]));
      const Real relative[2] = {select(gap > 0.0f, one, lower), select(gap > 0.0f, lower, one)};
      const Real mixture = normal_log2(fma(relative[0], splat(share[0]), relative[1] * share[1]));
      VC_EACH(k, 2)
        probability[k][i] = top * relative[k], ratio[k][i] = smaller(zero, k ? -gap : gap) - mixture;
    }
  }
};

template <class P, class Q>
struct Jsd : JsdPointwise<P, Q> {
  using Row = typename JsdPointwise<P, Q>::Row;
  using State = JsdState;
  using JsdPointwise<P, Q>::JsdPointwise;
  static constexpr int kValues = 2;

  VC_DEVICE State identity() const { return State(); }

  template <int N>
  VC_DEVICE void absorb(State& state, const Row& row, const Real (&x)[2][N], Real) const {
    Real probability[2][N], ratio[2][N];
    this->compare(row, x, probability, ratio);
    VC_EACH(k, 2) state.divergence[k] += dot<N>(probability[k], [&](int i) VC_LAMBDA { return ratio[k][i]; });
  }

  VC_DEVICE void close(State& state, const Row& row, Real) const { state.counts = row.counts; }

  VC_DEVICE State merge(const State& a, const State& b) const {
    return {{a.divergence[0] + b.divergence[0], a.divergence[1] + b.divergence[1]}, a.counts + b.counts};
  }

  VC_DEVICE void finish(const State& state, Real (&value)[2]) const {
    const Real bits = state.divergence[0] * this->share[0] + state.divergence[1] * this->share[1];
    value[1] = this->counted(state.counts);
    value[0] = this->if_counted(value[1], this->non_negative(bits * kLn2));
  }
};

// upstream * beta * p * (log(p / m) - KL(p || m)) for p's logits, and the like for q's.
template <class P, class Q>
struct JsdGradient : JsdPointwise<P, Q> {
  using Base = JsdPointwise<P, Q>;
  using Outputs = Types<P, Q>;
  using Base::Base;
  struct Row : Base::Row {
    Real divergence[2], factor[2];
  };

  VC_DEVICE Row row(RowIndex index) const {
    const auto state = fetch_state<JsdState>(this->states[1], index);
    const Real g = this->scale(index, this->counted(state.counts)) * kLn2;
    return {Base::row(index),
            {state.divergence[0], state.divergence[1]},
            {g * this->share[0], g * this->share[1]}};
  }

  template <int N>
  VC_DEVICE void apply(const Row& row, const Real (&x)[2][N], Real (&gradient)[2][N]) const {
    Real probability[2][N], ratio[2][N];
    this->compare(row, x, probability, ratio);
    VC_EACH(k, 2)
      VC_EACH(i, N) gradient[k][i] = probability[k][i] * (ratio[k][i] - row.divergence[k]) * row.factor[k];
  }
};

}  // namespace vc

VC_REDUCTION(reduce, vc::Jsd<vc::VC_TYPE0, vc::VC_TYPE1>)
VC_MAP(gradient, vc::JsdGradient<vc::VC_TYPE0, vc::VC_TYPE1>)
