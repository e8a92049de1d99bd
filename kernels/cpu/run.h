// Runs a job on the CPU. `Columns` says whether the pass can meet a layout with several columns.
#pragma once

#include "cpu/columns.h"
#include "cpu/rows.h"
#include "totals.h"

namespace vc {

// `states` is [parts, rows, fields], and each lane takes one row.
template <class Pass>
void merge_parts(const Job<Pass, CpuPlan>& job, const float* states, int64_t parts, const Results& results) {
  using State = typename Pass::State;
  const int64_t all_rows = job.layout.rows;
  in_parallel(job.workspace.threads, ceil_div(all_rows, kLanes), parts * all_rows, [&](int64_t task) {
    const RowIndex rows{task * kLanes, int(least(kLanes, all_rows - task * kLanes))};
    State total = fold(job.pass, 0, parts, 1, [&](int64_t part, int64_t) {
      return fetch_fields<State>(states + part * all_rows * kFields<State>, rows);
    });
    store_results(job.pass, results, all_rows, rows, total);
  });
}

// Several accumulators, so that no addition waits for the one before it.
inline double sum_in_double(const float* x, int64_t count) {
  constexpr int kWays = 8;
  double sums[kWays] = {}, total = 0;
  for (; count >= kWays; count -= kWays, x += kWays)
    VC_EACH(way, kWays) sums[way] += x[way];
  for (int i = 0; i < kWays; ++i) total += i < count ? sums[i] + x[i] : sums[i];
  return total;
}

// Calls finish_rows(results), and then adds up a loss over its rows if the call wants that.
template <class Pass, class FinishRows>
void with_totals(const Job<Pass, CpuPlan>& job, FinishRows finish_rows) {
  const int64_t rows = job.layout.rows;
  Results results = job.results;
  const bool sums = kHasTotals<Pass> && wants_totals(results);
  if (sums) {
    float* const scratch = static_cast<float*>(job.workspace.partial_totals);  // [2, rows]
    if (!results.values.given()) results.values = {scratch}, results.value_type = kFloat32;
    if (!results.row_status.given()) results.row_status = {scratch + rows};
  }
  prefer_huge_pages(results.state.data, rows * kFields<typename Pass::State> * sizeof(float));
  prefer_huge_pages(results.values.data, rows * Pass::kValues * (results.value_type == kFloat32 ? 4 : 2));
  if constexpr (kHasMask<Pass>) {
    prefer_huge_pages(results.saved.data, rows * kFields<typename Pass::Saved> * sizeof(float));
    prefer_huge_pages(results.row_status.data, rows * sizeof(float));
  }
  finish_rows(results);
  if constexpr (kHasTotals<Pass>) {
    if (!sums) return;
    const double loss = sum_in_double(static_cast<const float*>(results.values.data), rows);
    store_totals(job.pass.averaging, results, loss, sum_in_double(results.row_status.data, rows));
  }
}

// The first tensor holds `length` states for each row.
template <class Pass>
void run_merge(const Job<Pass, CpuPlan>& job) {
  const auto* states = static_cast<const float*>(job.tensors.address[0].data);
  with_totals(job, [&](const Results& results) { merge_parts(job, states, job.layout.length, results); });
}

template <bool Columns, class Pass>
void run_reduction(const Job<Pass, CpuPlan>& job) {
  const Work work{job.tensors, job.layout, job.plan, job.workspace.threads};
  const int64_t parts = job.plan.splits * job.layout.lines * job.layout.columns / job.layout.rows;
  with_totals(job, [&](const Results& results) {
    // Split s of line l and column c leaves its state at (s * lines + l) * columns + c.
    Results of_parts = {};
    of_parts.state = {job.workspace.part_states};
    auto* traverse = reduce_rows<Pass>;
    if constexpr (Columns) traverse = job.layout.columns > 1 ? reduce_columns<Pass> : traverse;
    traverse(job.pass, work, parts > 1 ? of_parts : results);
    if (parts > 1) merge_parts(job, job.workspace.part_states, parts, results);
  });
}

template <bool Columns, class Pass>
void run_map(const Job<Pass, CpuPlan>& job) {
  const Work work{job.tensors, job.layout, job.plan, job.workspace.threads};
  const int64_t elements = job.layout.lines * job.layout.length * job.layout.columns;
  VC_EACH(t, Pass::Outputs::kCount) {
    prefer_huge_pages(job.tensors.address[Pass::Inputs::kCount + t].data, elements * Pass::Outputs::bytes(t));
  }
  if constexpr (Columns) {
    if (job.layout.columns > 1) return map_columns(job.pass, work);
  }
  map_rows(job.pass, work);
}

}  // namespace vc
