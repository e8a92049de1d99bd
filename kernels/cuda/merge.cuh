// Merges stored states: the splits of a long row, or the shards of several ranks.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/team.cuh"

namespace vc {

// `states` is [parts, rows, fields], and a team takes one row.
template <class Pass>
__global__ void __launch_bounds__(kBlock)
    merge_parts(const Pass pass, const float* states, const int64_t parts, const int log2_team,
                const Sink sink) {
  using State = typename Pass::State;
  constexpr int kGroup = 8;  // loads in flight
  const Team team(log2_team);
  const bool exists = team.task < sink.rows;
  State total[1] = {pass.identity()};
  for (int64_t part = exists ? team.member : parts; part < parts;) {
    State run = pass.identity();
    for (int step = 0; step < kMaxSteps && part < parts; ++step) {
      State loaded[kGroup];
      VC_EACH(i, kGroup) {
        const int64_t next = part + i * team.size;
        loaded[i] = next < parts ? fetch_state<State>(states, next * sink.rows + team.task) : pass.identity();
      }
      VC_EACH(i, kGroup - 1) {
        if (part + (i + 1) * team.size < parts) loaded[0] = pass.merge(loaded[0], loaded[i + 1]);
      }
      run = pass.merge(run, loaded[0]);
      part += kGroup * team.size;
    }
    total[0] = pass.merge(total[0], run);
  }
  team.merge(pass, total[0]);
  if (exists && team.member == 0) emit(pass, sink, team.task, total);
}

}  // namespace vc
