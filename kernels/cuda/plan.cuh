// Launch shapes. `capacity` is the number of threads that the device holds at once.
//
// The `kBlocks` of a kernel are its resident blocks, which caps a thread's registers. With fewer threads too
// few loads are in flight, and with fewer registers the compiler spills or holds loads back, which costs
// more.
#pragma once

#include "cuda/pack.cuh"

namespace vc {

constexpr int kLog2Block = 8, kBlock = 1 << kLog2Block;

// Long rows are split until the work fills the device this many times, so that its last wave is a small part.
constexpr int kWaves = 4;

// Packs in a batch along a row. Packed, that is 64 bytes in flight for each thread.
constexpr int row_batch(int inputs, int pack) { return (pack == 1 ? 16 : 4) / (inputs == 1 ? 1 : 2); }

// How many elements of a batch are decoded and worked on at once.
template <class Inputs>
constexpr int kReduceSlice = Inputs::kCount == 1 ? 32 : 8;
constexpr int kMapSlice = 8;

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

  int64_t threads(const vc_layout& layout) const { return layout.lines * splits << log2_team; }
};

template <class Inputs, int P, Access A>
struct RowReduction {
  // Two 16-bit inputs take the most instructions for each byte. Their threads keep more in flight, and go on
  // for a second run rather than set out again.
  static constexpr bool kBusy =
      A == kAligned && P == 8 && Inputs::kCount == 2 && Inputs::bytes(0) == Inputs::bytes(Inputs::kCount - 1);
  static constexpr int kBatch = kBusy ? 3 : row_batch(Inputs::kCount, P), kRuns = kBusy ? 2 : 1;
  static constexpr int kRunBatches = kMaxSteps / ceil_div(kBatch * P, kReduceSlice<Inputs>);
  static constexpr int kLog2Threads = Inputs::kCount > 1 ? 7 : kLog2Block, kThreads = 1 << kLog2Threads;
  static constexpr int kBlocks = Inputs::kCount == 1 ? (Inputs::bytes(0) == 4 ? 5 : 4)
                                 : kBusy || P == 1   ? 6
                                                     : 7;

  static RowPlan plan(const vc_layout& layout, int64_t capacity) {
    const int64_t packs = layout.length / P, batches = most(1, ceil_div(packs, kBatch));
    int log2_team = least(kLog2Threads, log2_team_for(batches));
    // Setting out and merging cost as much as two batches. While rows are plentiful, smaller teams take more
    // steps in between. Under a warp they read shorter runs of memory, so that stops sooner.
    const auto wanted_steps = [&] { return least(log2_team > 5 ? 8 : 4, kRuns * kRunBatches / 2); };
    while (log2_team > 3 && batches < (wanted_steps() << log2_team) &&
           (layout.lines << log2_team) > 2 * capacity) {
      --log2_team;
    }
    const int64_t steps = ceil_div(batches, 1 << log2_team);
    // Splitting costs a second launch, which takes as long as several steps.
    const int64_t wanted = steps <= 8 ? 1 : most(1, kWaves * capacity / (layout.lines << log2_team));
    const int64_t splits = most(wanted, ceil_div(steps, kRuns * kRunBatches));
    return RowPlan(log2_team, packs, kBatch, ceil_div(steps, splits));
  }
};

template <class Inputs, int P>
struct RowMap {
  static constexpr int kBatch = row_batch(Inputs::kCount, P), kBlocks = Inputs::kCount > 1 ? 3 : 4;

  static RowPlan plan(const vc_layout& layout, int64_t capacity) {
    constexpr int kSteps = Inputs::kCount == 1 ? 2 : 4;  // a row is prepared once for this many batches
    const int64_t packs = layout.length / P, batches = most(1, ceil_div(packs, kBatch));
    const int64_t wanted = least(kSteps, most(1, layout.lines * batches / (kWaves * capacity)));
    const int log2_team = log2_team_for(most(least(batches, 8), ceil_div(batches, wanted)));
    const int64_t steps = ceil_div(batches, 1 << log2_team);
    return RowPlan(log2_team, packs, kBatch, ceil_div(steps, ceil_div(steps, wanted)));
  }
};

// Threads that walk down columns are short-lived, and a smaller block makes room for the next sooner.
constexpr int kColumnBlock = 128;

template <int P>
constexpr int kColumnBatch = P == 1 ? 8 : 4;

// Packed columns of at most this length have a kernel with a batch of just that, which needs fewer registers.
constexpr int kShortColumn = 2;

template <class Inputs, int P, int U, Access A>
struct ColumnReduction {
  static constexpr bool kAlone = Inputs::kCount == 1, kShort = U == kShortColumn;
  static constexpr int kRuns = kAlone && !kShort ? 8 : 1;
  static constexpr int kBlocks = kAlone ? (kShort ? 10 : 8) : P > 1 && A == kAligned ? 8 : 6;

  // How many threads share a column. Each leaves a state behind, so it gets at least 32 elements to pay for
  // it.
  static int64_t splits(const vc_layout& layout, int64_t capacity) {
    const int64_t wanted = least(capacity / (layout.lines * ceil_div(layout.columns, P)), layout.length / 32);
    return most(most(1, wanted), ceil_div(layout.length, U * kMaxSteps * kRuns));
  }
};

inline int64_t plan_map_columns(const vc_layout& layout) { return ceil_div(layout.length, 32); }

// With more parts than this, the call is long enough not to notice a second launch.
constexpr int kMaxOwnParts = 1024;

// Depends on the sizes alone, not on the device, so that every rank merges in the same order.
inline int plan_merge(int64_t parts, int64_t rows) {
  return log2_team_for(most(least(ceil_div(parts, 4), 65536 / rows), ceil_div(parts, kMaxSteps)));
}

}  // namespace vc
