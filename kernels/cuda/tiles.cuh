// Traversals of narrow rows that lie end to end.
//
// A block copies a tile of whole rows to shared memory in aligned packs, wherever the rows start. Each lane
// of a warp then takes a row of its own, so that no lane waits for another. Rows too wide for one thread are
// cut into chunks, each for another warp.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <optional>

#include "cuda/steps.cuh"

namespace vc {

constexpr int kTileBlock = 256;

constexpr int tile_blocks(int inputs, bool lean) { return inputs > 1 ? 3 : lean ? 6 : 5; }

struct TilePlan {
  int rows, log2_span;  // the rows of a tile, and of those that are worked on at once
  int chunks, chunk;    // how many a row has, and their length
  unsigned per_run;     // tiles along the fastest of the dimensions that count lines
  // Shared memory: where each tensor's part starts, in elements, how that is permuted, and the whole size.
  int region[VC_MAX_TENSORS], swizzle[VC_MAX_TENSORS], bytes;

  unsigned threads() const { return chunks << log2_span; }
  unsigned blocks(const vc_layout& layout) const { return layout.lines / layout.size[0] * per_run; }
  // The warps that finish rows, which are never more than the rows.
  int64_t finishers(const vc_layout& layout) const { return int64_t{blocks(layout)} << (log2_span - 5); }
};

// The plan for tensors with unit steps, which are `aligned` if every row starts a pack. Shared memory begins
// with `state_bytes` for each thread. There is none if the rows are too few, too wide or apart.
template <class All>
std::optional<TilePlan> plan_tiles(const vc_layout& layout, const vc_call& call, bool aligned,
                                   int state_bytes) {
  constexpr int kMostBytes = 48 << 10;  // what a block gets on every device without asking
  constexpr int kThreadBytes = 192;     // a wider row is cut into chunks
  constexpr int kNarrowBytes = 144;     // a thread takes as many rows as fit in this
  if (layout.size[0] < 32 || layout.lines != layout.rows || layout.length == 0 || layout.length > kMostBytes)
    return {};
  const int length = layout.length;
  TilePlan plan{};
  int row_bytes = 0;
  for (int t = 0; t < All::kCount; ++t) {
    if (!call.tensors[t]) continue;
    if (layout.strides[t].line[0] != length) return {};
    const int bytes = length * All::bytes(t);
    if (!aligned && bytes % 32 == 0) return {};  // single elements would lie in too few banks
    plan.swizzle[t] = bytes % 64 ? kNoSwizzle : most(3, __builtin_ctz(bytes / 16));
    row_bytes += bytes;
  }
  plan.chunk = 8 * ceil_div(length, 8 * least(ceil_div(row_bytes, kThreadBytes), kTileBlock / 32));
  plan.chunks = ceil_div(length, plan.chunk);
  plan.log2_span = plan.chunks == 1 ? 6 : 5;
  plan.rows = most(1, kNarrowBytes / row_bytes) << plan.log2_span;
  plan.per_run = ceil_div(layout.size[0], plan.rows);
  plan.bytes = plan.threads() * state_bytes;
  for (int t = 0; t < All::kCount; ++t) {
    plan.region[t] = plan.bytes / All::bytes(t);
    if (call.tensors[t]) plan.bytes += 128 * (ceil_div(plan.rows * length * All::bytes(t), 128) + 1);
  }
  if (plan.bytes > kMostBytes) return {};
  return plan;
}

// One block's rows. `All` has the types of the inputs and then of any outputs.
template <class Inputs, class All, int P>
struct Tile {
  static constexpr int N = All::kCount;
  const TilePlan& plan;
  const Tensors& tensors;
  int length, rows, chunk;
  int64_t first_line, start[N];
  // Of the first row in shared memory: as many whole packs past a 128-byte boundary as in the tensor. A pack
  // of two vectors has to start on a multiple of its size there, though it need not in the tensor.
  int origin[N];

  VC_DEVICE Tile(const vc_layout& layout, const TilePlan& plan, const Tensors& tensors)
      : plan(plan),
        tensors(tensors),
        length(layout.length),
        chunk(__shfl_sync(~0u, threadIdx.x >> plan.log2_span, 0)) {
    const unsigned run = layout.ndim == 1 ? 0 : blockIdx.x / plan.per_run;
    const int64_t in_run = int64_t{blockIdx.x - run * plan.per_run} * plan.rows;
    rows = least(plan.rows, layout.size[0] - in_run), first_line = run * layout.size[0] + in_run;
    locate(layout, first_line, start);
    VC_EACH(t, N) {
      const uintptr_t address = All::in_elements(t, tensors.data[t]) + start[t];
      origin[t] = plan.region[t] + address % (128 / All::bytes(t)) / P * P;
    }
  }

  // Calls visit(r, row) for each of this thread's rows, once the inputs are there. Every thread makes as many
  // calls, so r may be past the last row.
  template <class Pass, class Visit>
  VC_DEVICE void each_row(const Pass& pass, Visit visit) const {
    copy<0, Inputs::kCount>([](auto* global, auto* shared) {
      if constexpr (sizeof(*global) == 16) {
        __pipeline_memcpy_async(shared, global, 16);
      } else {
        *shared = *global;
      }
    });
    __pipeline_commit();
    const auto wait = [] { __pipeline_wait_prior(0), __syncthreads(); };
    constexpr bool kFetches = !std::is_empty_v<typename Pass::Row>;  // which then overlaps the copy
    if (!kFetches) wait();
    const int span = 1 << plan.log2_span;
#pragma unroll 1
    for (int first = 0; first < rows; first += span) {
      const int r = first + (threadIdx.x & (span - 1));
      const auto row = pass.row(first_line + min(r, rows - 1));
      if (kFetches && first == 0) wait();
      visit(r, row);
    }
  }

  // Calls visit(batch) along this thread's chunk of row r. The last batch is as short as what is left.
  template <class Visit>
  VC_DEVICE void each_batch(int r, Visit visit) const {
    int column = chunk * plan.chunk;
    constexpr int U = (Inputs::kCount == 1 ? 16 : 8) / P;
    const int count = min(length - column, plan.chunk), end = column + count / (U * P) * (U * P);
#pragma unroll 1
    for (; column < end; column += U * P) visit(batch_at<P, U>(r, column));
    last_batch<0, U>(r, column, unsigned(count) / P % U, visit);
  }

  // The first input's element in `column` of row r.
  VC_DEVICE float element(int r, int column) const {
    return batch_at<1, 1>(r, column).template first_element<Inputs>(tensors);
  }

  VC_DEVICE void store_outputs() const {
    __syncthreads();
    copy<Inputs::kCount, N>([](auto* global, auto* shared) {
      if constexpr (sizeof(*global) == 16) {
        __stcs(global, *shared);
      } else {
        *global = *shared;
      }
    });
  }

 private:
  VC_DEVICE int swizzle(int t) const { return P == 1 ? kNoSwizzle : plan.swizzle[t]; }

  template <int Pack, int U>
  VC_DEVICE Batch<N, Pack, U, kShared> batch_at(int r, int column) const {
    Batch<N, Pack, U, kShared> batch{{}, {}, U, column, Pack};
    VC_EACH(t, N) batch.offset[t] = origin[t] + r * length + column, batch.swizzle[t] = swizzle(t);
    return batch;
  }

  // Bisects [Begin, End) for `packs`, to make a constant of it.
  template <int Begin, int End, class Visit>
  VC_DEVICE void last_batch(int r, int column, int packs, Visit& visit) const {
    if constexpr (End - Begin > 1) {
      constexpr int kMiddle = (Begin + End) / 2;
      packs < kMiddle ? last_batch<Begin, kMiddle>(r, column, packs, visit)
                      : last_batch<kMiddle, End>(r, column, packs, visit);
    } else if constexpr (Begin > 0) {
      visit(batch_at<P, Begin>(r, column));
    }
  }

  // Calls move(in the tensor, in shared memory) for this thread's share of the tensors [Begin, End): 16-byte
  // vectors, and the few elements before the first and after the last.
  template <int Begin, int End, class Move>
  VC_DEVICE void copy(Move move) const {
    All::each([&](auto slot) {
      using T = typename decltype(slot)::Type;
      constexpr int t = decltype(slot)::kIndex, kVector = 16 / sizeof(T);
      if (t < Begin || t >= End || !tensors.data[t]) return;
      T* global = static_cast<T*>(tensors.data[t]) + start[t];
      const auto shared = [&](unsigned i) { return in_shared<T>(origin[t] + i, swizzle(t)); };
      const unsigned count = rows * length, head = P == 1 ? min(-origin[t] & (kVector - 1), count) : 0;
      const unsigned vectors = (count - head) / kVector;
      const unsigned end = head + vectors * kVector, step = blockDim.x * kVector;
      unsigned i = head + threadIdx.x * kVector;
      const auto move_next = [&] {
        move(reinterpret_cast<uint4*>(global + i), reinterpret_cast<uint4*>(shared(i)));
        i += step;
      };
#pragma unroll 1
      while (i + 3 * step < end)
        VC_EACH(u, 4) move_next();
#pragma unroll 1
      while (i < end) move_next();
      if constexpr (P == 1) {
        const unsigned edge = threadIdx.x < head ? threadIdx.x : threadIdx.x + vectors * kVector;
        if (edge < count) move(global + edge, shared(edge));
      }
    });
  }
};

// The sums of the values of a warp's rows.
template <class Pass>
struct WarpSums {
  float sum[Pass::kValues] = {};

  VC_DEVICE void add(const Pass& pass, const typename Pass::State& state) {
    float value[Pass::kValues];
    pass.finish(state, value);
    VC_EACH(v, Pass::kValues) sum[v] += value[v];
  }

  // The first `warps` of each block call it. `sums` is [values, blocks, warps].
  VC_DEVICE void store(float* sums, int warps) {
    VC_EACH(v, Pass::kValues) {
      VC_EACH(step, 5) sum[v] += __shfl_xor_sync(~0u, sum[v], 1 << step);
      if (threadIdx.x % 32 == 0)
        sums[(int64_t{v} * gridDim.x + blockIdx.x) * warps + threadIdx.x / 32] = sum[v];
    }
  }
};

// A pass over classes may be given `sums`, which then take the values in place of the sink.
template <class Pass, int P>
__global__ void __launch_bounds__(kTileBlock, tile_blocks(Pass::Inputs::kCount, P == 1 && Pass::kValues == 1))
    reduce_tiles(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
                 const TilePlan plan, const Sink sink, float* const sums) {
  using Inputs = typename Pass::Inputs;
  using State = typename Pass::State;
  constexpr int F = kFields<State>;
  static_assert(kBriefFields<State> <= 2 || kBriefFields<State> == F,
                "more than two fields are taken to be all");
  State* of_thread = reinterpret_cast<State*>(shared_memory) + threadIdx.x;
  const Tile<Inputs, Inputs, P> tile(layout, plan, tensors);
  WarpSums<Pass> of_warp;
  tile.each_row(pass, [&](int r, const auto& row) {
    const int inside = min(r, tile.rows - 1);
    State state[1] = {pass.identity()};
    if (!is_skipped(row)) {
      tile.each_batch(inside, [&](auto batch) { absorb_batch(pass, state[0], row, tensors, batch); });
    }
    if (plan.chunks > 1) {  // and then this is the only call
      *of_thread = state[0];
      __syncthreads();
      if (tile.chunk > 0) return;
#pragma unroll 1
      for (int c = 1; c < plan.chunks; ++c) state[0] = pass.merge(state[0], of_thread[c << plan.log2_span]);
    }
    if constexpr (kIsClassRow<typename Pass::Row>) {
      pass.close(state[0], row, row.column < 0 ? 0.0f : tile.element(inside, row.column));
      if (sums && r < tile.rows) of_warp.add(pass, state[0]);
    }
    if (F > 2 && sink.fields > 2) {
      // A warp's states are adjacent. Written field by field, each sector would be written F times.
      const int lane = threadIdx.x % 32, fields = min(32, tile.rows - (r - lane)) * F;
      *of_thread = state[0];
      __syncwarp();
      const float* from = reinterpret_cast<float*>(of_thread - lane) + lane;
      float* to = sink.state + (tile.first_line + r - lane) * F + lane;
      VC_EACH(f, F)
        if (32 * f + lane < fields) to[32 * f] = from[32 * f];
      __syncwarp();
    }
    // Past the last row, that row's results are written again.
    emit<kAligned, 2>(pass, sink, tile.first_line + inside, state);
  });
  if (kIsClassRow<typename Pass::Row> && sums && tile.chunk == 0)
    of_warp.store(sums, 1 << (plan.log2_span - 5));
}

template <class Pass, int P>
__global__ void __launch_bounds__(kTileBlock, tile_blocks(Pass::Inputs::kCount, P == 1))
    map_tiles(const Pass pass, const __grid_constant__ vc_layout layout, const Tensors tensors,
              const TilePlan plan) {
  using Inputs = typename Pass::Inputs;
  const Tile<Inputs, Joined<Inputs, typename Pass::Outputs>, P> tile(layout, plan, tensors);
  tile.each_row(pass, [&](int r, const auto& row) {
    if (r < tile.rows) tile.each_batch(r, [&](auto batch) { map_batch(pass, row, tensors, batch); });
  });
  tile.store_outputs();
}

}  // namespace vc
