// What the traversals do with a pass, once they have found a batch.
#pragma once

#include "cuda/batch.cuh"
#include "transforms.h"

namespace vc {

// A batch is decoded and worked on a slice at a time. The packs of a slice: `elements` of them, or all if
// that leaves a remainder.
template <class Batch>
constexpr int slice_packs(int elements) {
  return Batch::kPacks % (elements / Batch::kPack) ? Batch::kPacks : elements / Batch::kPack;
}

// Absorbs a batch along a row.
template <int Slice, class Pass, class Row, class Batch>
VC_INLINE void absorb_batch(const Pass& pass, typename Pass::State& state, const Row& row,
                            const Tensors& tensors, const Batch& batch) {
  using Inputs = typename Pass::Inputs;
  constexpr int P = Batch::kPack, kSlice = slice_packs<Batch>(Slice);
  auto loaded = batch.template load<Inputs>(tensors, [&](int input) { return pass.padding(input); });
  VC_EACH(slice, Batch::kPacks / kSlice) {
    if (!batch.has(slice * kSlice)) break;
    float x[Inputs::kCount][kSlice * P];
    loaded.decode(slice * kSlice * P, 1, x);
    pass.absorb(state, row, x, batch.place(slice * kSlice, kSlice));
  }
}

// Maps a batch along a row.
template <int Slice, class Pass, class Row, class Batch>
VC_INLINE void map_batch(const Pass& pass, const Row& row, const Tensors& tensors, const Batch& batch) {
  using Inputs = typename Pass::Inputs;
  using Outputs = typename Pass::Outputs;
  constexpr int P = Batch::kPack, kSlice = slice_packs<Batch>(Slice);
  if (is_skipped(row)) {
    const float zeros[Outputs::kCount][Batch::kPacks * P] = {};
    return batch.template store<Outputs>(tensors, 0, zeros);
  }
  // This gains 2% of the bandwidth. With two inputs it gains nothing, and it costs a reduction 10%.
  if (Inputs::kCount == 1 && P > 1 && batch.packs >= 2 * Batch::kPacks)
    batch.template prefetch_next<Inputs>(tensors);
  auto loaded = batch.template load<Inputs>(tensors, no_padding);
  VC_EACH(slice, Batch::kPacks / kSlice) {
    if (!batch.has(slice * kSlice)) break;
    float x[Inputs::kCount][kSlice * P], y[Outputs::kCount][kSlice * P];
    loaded.decode(slice * kSlice * P, 1, x);
    pass.apply(row, x, y);
    map_label(pass, row, batch.place(slice * kSlice, kSlice), y[0]);
    chain_rule(pass, x, y);
    batch.template store<Outputs>(tensors, slice * kSlice, y);
  }
}

// Lets each of `Threads` threads take its P states through several runs of kMaxSteps. Those of the earlier
// runs wait in shared memory, where they take no registers.
template <class Pass, int P, int Threads>
struct Runs {
  using State = typename Pass::State;
  const Pass& pass;
  const bool needed;

  VC_INLINE Runs(const Pass& pass, bool needed) : pass(pass), needed(needed) {
    if (needed)
      VC_EACH(i, P) earlier(i) = pass.identity();
  }

  // After the last run, the states are those of all.
  VC_INLINE void end(State (&state)[P], bool is_last) const {
    if (!needed) return;
    VC_EACH(i, P) state[i] = pass.merge(earlier(i), state[i]);
    if (!is_last)
      VC_EACH(i, P) earlier(i) = state[i], state[i] = pass.identity();
  }

 private:
  static VC_INLINE State& earlier(int i) {
    __shared__ State states[P][Threads];
    return states[i][threadIdx.x];
  }
};

}  // namespace vc
