// What the traversals do with a pass, once they have found a batch or finished a state.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/plan.cuh"

namespace vc {

// The packs of a batch that are worked on at once: `elements` of them, or all if that leaves a remainder.
template <class Batch>
constexpr int slice_packs(int elements) {
  return Batch::kPacks % (elements / Batch::kPack) ? Batch::kPacks : elements / Batch::kPack;
}

// Absorbs a batch along a row.
template <class Pass, class Row, class Batch>
VC_DEVICE void absorb_batch(const Pass& pass, typename Pass::State& state, const Row& row,
                            const Tensors& tensors, const Batch& batch) {
  using Inputs = typename Pass::Inputs;
  constexpr int P = Batch::kPack, kSlice = slice_packs<Batch>(kReduceSlice<Inputs>);
  auto loaded = batch.template load<Inputs>(tensors, [&](int input) { return pass.padding(input); });
  VC_EACH(slice, Batch::kPacks / kSlice) {
    if (!batch.has(slice * kSlice)) break;
    float x[Inputs::kCount][kSlice * P];
    loaded.decode(slice * kSlice * P, 1, x);
    pass.absorb(state, row, x, min(batch.packs - slice * kSlice, kSlice) * P);
  }
}

// Maps a batch along a row.
template <class Pass, class Row, class Batch>
VC_DEVICE void map_batch(const Pass& pass, const Row& row, const Tensors& tensors, const Batch& batch) {
  using Inputs = typename Pass::Inputs;
  using Outputs = typename Pass::Outputs;
  constexpr int P = Batch::kPack, kSlice = slice_packs<Batch>(kMapSlice);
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
    if constexpr (kIsClassRow<Row>) batch.add_in_column(row.column, row.bonus, slice * kSlice, y[0]);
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

  VC_DEVICE Runs(const Pass& pass, bool needed) : pass(pass), needed(needed) {
    if (needed)
      VC_EACH(i, P) earlier(i) = pass.identity();
  }

  // After the last run, the states are those of all.
  VC_DEVICE void end(State (&state)[P], bool is_last) const {
    if (!needed) return;
    VC_EACH(i, P) state[i] = pass.merge(earlier(i), state[i]);
    if (!is_last)
      VC_EACH(i, P) earlier(i) = state[i], state[i] = pass.identity();
  }

 private:
  static VC_DEVICE State& earlier(int i) {
    __shared__ State states[P][Threads];
    return states[i][threadIdx.x];
  }
};

// Writes the states and the values of P adjacent rows. Unless loose, `first` and sink.rows are multiples of
// P. States of more than `MostFields` are left to the caller.
template <Access A = kAligned, int MostFields = 64, class Pass, int P>
VC_DEVICE void emit(const Pass& pass, const Sink& sink, int64_t first, typename Pass::State (&state)[P]) {
  const auto store = [](auto* to, const auto& x) {
    constexpr int kCount = sizeof(x) / sizeof(float);
    if (A == kAligned || reinterpret_cast<uintptr_t>(to) % 16 == 0) {
      store_pack<kCount, A>(to, x);
    } else {
      VC_EACH(i, kCount) store_pack<1, A>(to + i, x + i);
    }
  };
  with_fields<typename Pass::State>(sink, [&](auto count) {
    constexpr int F = decltype(count)::value;
    if constexpr (F <= MostFields) {
      float fields[P * F];
      VC_EACH(i, P * F) fields[i] = field(state[i / F], i % F);
      store(sink.state + first * F, fields);
    }
  });
  if (!sink.value) return;
  float values[Pass::kValues][P];
  VC_EACH(i, P) {
    float value[Pass::kValues];
    pass.finish(state[i], value);
    VC_EACH(v, Pass::kValues) values[v][i] = value[v];
  }
  VC_EACH(v, Pass::kValues) {
    const int64_t at = v * sink.rows + first;
    if (sink.value_type == VC_F32) store(static_cast<f32*>(sink.value) + at, values[v]);
    if (sink.value_type == VC_BF16) store(static_cast<bf16*>(sink.value) + at, values[v]);
    if (sink.value_type == VC_F16) store(static_cast<f16*>(sink.value) + at, values[v]);
  }
}

}  // namespace vc
