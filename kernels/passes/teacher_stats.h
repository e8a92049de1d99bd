// The statistics of logit_stats.h and KL(teacher || student) in one read, and their joint gradient. The
// inputs are the student's logits and then the teacher's. It has no formula of its own.
#pragma once

#include "passes/kl_logits.h"
#include "passes/logit_stats.h"

namespace vc {

struct KlTemperature {
  Option kl_rate, kl_inverse_temperature;
};

// KL's passes take p before q, and so the teacher first.
template <int N>
VC_INLINE void teacher_first(const Real (&logits)[2][N], Real (&swapped)[2][N]) {
  VC_EACH(i, N) swapped[0][i] = logits[1][i], swapped[1][i] = logits[0][i];
}

struct TeacherStatsState : LogitStatsState {
  KlState kl;
};

struct TeacherStatsSaved {
  LogitStatsSaved stats;
  KlSaved kl;
};

struct TeacherStatsParams {
  LogitStatsParams stats_params;
  KlTemperature kl_temperature;
};

template <class Q, class P>
struct TeacherStats : TeacherStatsParams {
  using Inputs = Types<Q, P>;
  using Row = LabelledRow;
  using State = TeacherStatsState;
  using Saved = TeacherStatsSaved;
  static constexpr int kValues = LogitStats<Q>::kValues + 1;

  VC_INLINE Row row(RowIndex index) const { return stats().row(index); }
  VC_INLINE float padding(int) const { return -kInf; }
  VC_INLINE State identity() const { return {stats().identity(), kl().identity()}; }

  template <int N>
  VC_INLINE void absorb(State& state, const Row& row, const Real (&logits)[2][N], const Place& place) const {
    Real swapped[2][N];
    teacher_first(logits, swapped);
    kl().absorb(state.kl, row, swapped, place);
    stats().absorb(state, row, logits, place);
  }

  VC_INLINE void add_label_logit(State& state, Real logit) const { stats().add_label_logit(state, logit); }
  VC_INLINE State merge(const State& a, const State& b) const {
    return {stats().merge(a, b), kl().merge(a.kl, b.kl)};
  }
  VC_INLINE Real row_status(const State& state) const { return stats().row_status(state); }

  VC_INLINE void finish(const State& state, Real (&value)[kValues]) const {
    Real of_student[kValues - 1], divergence[1];
    stats().finish(state, of_student), kl().finish(state.kl, divergence);
    VC_EACH(v, kValues - 1) value[v] = of_student[v];
    value[kValues - 1] = divergence[0];
  }

  VC_INLINE Saved save(const State& state, Real row_status) const {
    return {stats().save(state, row_status), kl().save(state.kl, row_status)};
  }

 private:
  VC_INLINE LogitStats<Q> stats() const { return {stats_params}; }
  VC_INLINE KlLogits<P, Q> kl() const {
    return {{{}, {kl_temperature.kl_rate, kl_temperature.kl_inverse_temperature}}};
  }
};

struct TeacherStatsGradientParams {
  LogitStatsGradientParams stats_params;
  KlTemperature kl_temperature;
  PerRow grad_kl;
  bool needs_grad_p;
};

template <class Q, class P>
struct TeacherStatsGradient : TeacherStatsGradientParams {
  using Inputs = Types<Q, P>;
  using Outputs = Types<Q, P>;
  struct Row : LogitStatsGradient<Q>::Row {
    typename KlLogitsGradient<P, Q>::Row kl;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto saved = fetch_fields<TeacherStatsSaved>(stats_params.saved, index);
    const bool skipped = stats_params.has_mask && all(saved.stats.row_status == 0.0f);
    const Real grad = fetch(grad_kl, index) * kl_temperature.kl_inverse_temperature.get();
    return {stats().row_from(saved.stats, skipped, index), kl().row_from(saved.kl, skipped, grad)};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&logits)[2][N], Real (&grad)[2][N]) const {
    Real swapped[2][N], of_kl[2][N];
    teacher_first(logits, swapped);
    kl().apply(row.kl, swapped, of_kl);
    stats().apply(row, logits, grad);
    VC_EACH(i, N) grad[0][i] += of_kl[1][i], grad[1][i] = of_kl[0][i];
  }

  VC_INLINE Real at_label(const Row& row, Real grad) const { return stats().at_label(row, grad); }

 private:
  VC_INLINE LogitStatsGradient<Q> stats() const { return {stats_params}; }
  VC_INLINE KlLogitsGradient<P, Q> kl() const {
    return {
        {{kl_temperature.kl_rate, kl_temperature.kl_inverse_temperature}, {}, nullptr, false, needs_grad_p}};
  }
};

}  // namespace vc
