// Traversals along a leading dimension. A thread takes P adjacent columns and walks down them, so that a warp
// reads adjacent memory and no thread needs another's state.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/plan.cuh"

namespace vc {

// One thread's share of a line, in N tensors. Of `splits` threads on the same columns, thread s takes the
// positions s, s + splits, ...: interleaved, so that a warp stays together when there are few columns.
template <int N, int P>
struct ColumnWalk {
  static constexpr int U = kColumnBatch<P>;
  const vc_layout& layout;
  int64_t splits, line = 0, split = 0, column;

  VC_DEVICE ColumnWalk(const vc_layout& layout, int64_t splits) : layout(layout), splits(splits) {
    const int64_t thread = int64_t{blockIdx.x} * kColumnBlock + threadIdx.x,
                  packs = uint64_t(layout.columns) / P;
    column = thread * P;
    if (thread < packs) return;
    const int64_t task = thread / packs;
    line = splits == 1 ? task : task / splits, split = task - line * splits, column -= task * layout.columns;
  }

  VC_DEVICE bool exists() const { return line < layout.lines; }
  VC_DEVICE int64_t flat() const { return line * layout.columns + column; }

  template <class Visit>
  VC_DEVICE void each_batch(Visit visit) const {
    Batch<N, P, U> batch;
    locate(layout, line, batch.offset);
    VC_EACH(t, N) {
      batch.offset[t] += column * layout.strides[t].column + split * layout.strides[t].step;
      batch.stride[t] = splits * layout.strides[t].step;
    }
    batch.packs = splits == 1 ? layout.length : ceil_div(layout.length - split, splits);
#pragma unroll 1
    for (; batch.packs > 0; batch.packs -= U) {
      visit(batch);
      VC_EACH(t, N) batch.offset[t] += U * batch.stride[t];
    }
  }
};

template <class Pass, int P>
__global__ void __launch_bounds__(kColumnBlock, P == 1 && Pass::Inputs::kCount > 1 ? 6 : 8)
    reduce_columns(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
                   const int64_t splits, const Sink sink) {
  using Inputs = typename Pass::Inputs;
  constexpr int N = Inputs::kCount, U = kColumnBatch<P>;
  const ColumnWalk<N, P> walk(layout, splits);
  if (!walk.exists()) return;
  typename Pass::State state[P];
  VC_EACH(i, P) state[i] = pass.identity();
  const RowIndex first = row_of(layout, walk.flat());
  walk.each_batch([&](auto batch) {
    auto loaded = batch.template load<Inputs>(tensors, [&](int input) { return pass.padding(input); });
    VC_EACH(i, P) {
      float x[N][U];
      loaded.decode(i, P, x);
      pass.absorb(state[i], pass.row(first + i), x, min(batch.packs, U));
    }
  });
  emit(pass, sink, walk.split * layout.lines * layout.columns + walk.flat(), state);
}

template <class Pass, int P>
__global__ void __launch_bounds__(kColumnBlock)
    map_columns(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
                const int64_t splits) {
  using Inputs = typename Pass::Inputs;
  using Outputs = typename Pass::Outputs;
  constexpr int N = Inputs::kCount, M = Outputs::kCount, U = kColumnBatch<P>;
  const ColumnWalk<N + M, P> walk(layout, splits);
  if (!walk.exists()) return;
  typename Pass::Row row[P];
  const RowIndex first = row_of(layout, walk.flat());
  VC_EACH(i, P) row[i] = pass.row(first + i);
  walk.each_batch([&](auto batch) {
    auto loaded = batch.template load<Inputs>(tensors, no_padding);
    float y[M][U * P];
    VC_EACH(i, P) {
      float x[N][U], down[M][U];
      loaded.decode(i, P, x);
      pass.apply(row[i], x, down);
      VC_EACH(t, M)
        VC_EACH(u, U) y[t][u * P + i] = down[t][u];
    }
    batch.template store<Outputs>(tensors, 0, y);
  });
}

}  // namespace vc
