// Launch shapes. `capacity` is the number of threads that the device holds at once.
#pragma once

#include "pass.h"

namespace vc {

constexpr int kLog2Block = 8, kBlock = 1 << kLog2Block;

// Threads that walk down columns are short-lived, and a smaller block makes room for the next sooner.
constexpr int kColumnBlock = 128;

// Resident blocks, which caps a thread's registers: with fewer threads, too few loads are in flight. Three
// blocks leave 80 registers, which a pass over several inputs needs if it is not to spill.
template <class Inputs>
constexpr int kReduceBlocks = Inputs::kCount > 1      ? 3
                              : Inputs::bytes(0) == 4 ? 5
                                                      : 4;
template <class Inputs>
constexpr int kMapBlocks = Inputs::kCount > 1 ? 3 : 4;

// Long rows are split until the work fills the device this many times, so that its last wave is a small part.
constexpr int kWaves = 4;

// Packs in a batch. Packed, that is 64 bytes in flight for each thread.
template <class Inputs, int P>
constexpr int kRowBatch = (P == 1 ? 16 : 4) / (Inputs::kCount == 1 ? 1 : 2);
template <int P>
constexpr int kColumnBatch = P == 1 ? 8 : 4;

// How many elements of a batch are decoded and worked on at once.
template <class Inputs>
constexpr int kReduceSlice = Inputs::kCount == 1 ? 32 : 8;
constexpr int kMapSlice = 8;

// A team of a reduction takes this many steps, where its row is long enough.
constexpr int kTeamSteps = 8;

// A map prepares its row once for this many batches.
template <class Inputs>
constexpr int kMapSteps = Inputs::kCount == 1 ? 2 : 4;

// The smallest team, up to a block, of at least `threads`.
inline int log2_team_for(int64_t threads) {
  int log2 = 0;
  while (log2 < kLog2Block && (1 << log2) < threads) ++log2;
  return log2;
}

inline unsigned blocks_for(int64_t threads, int block = kBlock) { return ceil_div(threads, block); }

struct RowPlan {
  int log2_team, packs_per_split;
  int64_t splits;

  RowPlan(int log2_team, int64_t packs, int batch, int64_t steps)
      : log2_team(log2_team),
        packs_per_split(steps * batch << log2_team),
        splits(most(1, ceil_div(packs, packs_per_split))) {}

  unsigned blocks(const vc_layout& layout) const { return blocks_for(layout.lines * splits << log2_team); }
};

inline RowPlan plan_reduce_rows(const vc_layout& layout, int pack, int batch, int slice, int64_t capacity) {
  const int64_t packs = layout.length / pack, batches = most(1, ceil_div(packs, batch));
  int log2_team = log2_team_for(batches);
  // Setting out and merging cost as much as two batches. While rows are plentiful, smaller teams take more
  // steps in between. Under a warp they read shorter runs of memory, so that stops sooner.
  const auto wanted_steps = [&] { return log2_team > 5 ? kTeamSteps : 4; };
  while (log2_team > 3 && batches < (wanted_steps() << log2_team) &&
         (layout.lines << log2_team) > 2 * capacity) {
    --log2_team;
  }
  const int64_t steps = ceil_div(batches, 1 << log2_team);
  // Splitting costs a second launch, which takes as long as several steps.
  const int64_t wanted = steps <= 8 ? 1 : most(1, kWaves * capacity / (layout.lines << log2_team));
  const int64_t splits = most(wanted, ceil_div(steps * ceil_div(batch * pack, slice), kMaxSteps));
  return RowPlan(log2_team, packs, batch, ceil_div(steps, splits));
}

inline RowPlan plan_map_rows(const vc_layout& layout, int pack, int batch, int most_steps, int64_t capacity) {
  const int64_t packs = layout.length / pack, batches = most(1, ceil_div(packs, batch));
  const int64_t wanted = least(most_steps, most(1, layout.lines * batches / (kWaves * capacity)));
  const int log2_team = log2_team_for(most(least(batches, 8), ceil_div(batches, wanted)));
  const int64_t steps = ceil_div(batches, 1 << log2_team);
  return RowPlan(log2_team, packs, batch, ceil_div(steps, ceil_div(steps, wanted)));
}

// How many threads share a column. Each leaves a state behind, so it gets at least 32 elements to pay for it.
inline int64_t plan_reduce_columns(const vc_layout& layout, int pack, int batch, int64_t capacity) {
  const int64_t wanted = least(capacity / (layout.lines * layout.columns / pack), layout.length / 32);
  return most(most(1, wanted), ceil_div(layout.length, batch * kMaxSteps));
}

inline int64_t plan_map_columns(const vc_layout& layout) { return ceil_div(layout.length, 32); }

// With more parts than this, the call is long enough not to notice a second launch.
constexpr int kMaxOwnParts = 1024;

// Depends on the sizes alone, not on the device, so that every rank merges in the same order.
inline int plan_merge(int64_t parts, int64_t rows) {
  return log2_team_for(most(least(ceil_div(parts, 4), 65536 / rows), ceil_div(parts, kMaxSteps)));
}

}  // namespace vc
