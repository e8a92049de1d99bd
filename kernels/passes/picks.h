// Maps over the K logits that a row's ids pick, once logit_stats.h has read the whole row. Their
// inputs are those logits and their columns.
#pragma once

#include "passes/logit_stats.h"
#include "picks_common.h"

namespace vc {

struct PickedLogProbsParams {
  Temperature temperature;
  const float* saved;
};

struct PickedLogProbs : PickedLogProbsParams {
  using Inputs = Types<f32, f32>;
  using Outputs = Types<f32>;
  struct Row : MaskedRow {
    Real max, log_sum;
  };

  VC_INLINE Row row(RowIndex index) const {
    const auto stats = fetch_fields<LogitStatsSaved>(saved, index);
    const MaskedRow masked{was_skipped<LogitStatsSaved>(true, saved, index), stats.row_status};
    return {masked, stats.softmax.max, stats.softmax.log_sum()};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[2][N], Real (&logprob)[1][N]) const {
    VC_EACH(i, N) {
      const Real found = (x[0][i] - row.max) * temperature.inverse_temperature.get() - row.log_sum;
      logprob[0][i] = select(x[1][i] == kIgnored, Real{}, found);
    }
  }
};

struct PickedGradientParams {
  Temperature temperature;
  const float* saved;
  const float* columns;  // [rows, picks], which is the second input too
  PerRow grad_logprobs;  // one for each pick, or one for all
  int64_t picks;
};

// The one-hot term of the gradient of each picked logit. Ids may repeat, so it sums over all the picks of
// that column, in their order: each of them gets the same bits.
struct PickedGradient : PickedGradientParams {
  using Inputs = Types<f32, f32>;
  using Outputs = Types<f32>;
  struct Row : MaskedRow {
    int64_t first;
  };

  VC_INLINE Row row(RowIndex index) const {
    return {{was_skipped<LogitStatsSaved>(true, saved, index), Real{}}, first_row(index) * picks};
  }

  template <int N>
  VC_INLINE void apply(const Row& row, const Real (&x)[2][N], Real (&grad)[1][N]) const {
    VC_EACH(i, N) grad[0][i] = Real{};
    for (int64_t pick = row.first; pick < row.first + picks; ++pick) {
      const Real term = splat(grad_logprobs.data[pick * grad_logprobs.stride]);
      VC_EACH(i, N) grad[0][i] += select(x[1][i] == columns[pick], term, Real{});
    }
    VC_EACH(i, N) grad[0][i] *= temperature.inverse_temperature.get();
  }
};

}  // namespace vc
