// Traversals of narrow rows that lie end to end.
//
// A block copies a tile of whole rows to shared memory in aligned packs, wherever the rows start. Each lane
// of a warp then takes a row of its own, so that no lane waits for another. Rows too wide for one thread are
// cut into chunks, each for another warp.
//
// Tuning: kPack (pack.cuh), which is 1 unless every row starts a pack, and kSlice (steps.cuh).
#pragma once

#include "cuda/results.cuh"
#include "cuda/row_sums.cuh"
#include "cuda/steps.cuh"

namespace vc {

struct TilePlan {
  int rows, log2_span;  // the rows of a tile, and of those that are worked on at once
  int chunks, chunk;    // how many a row has, and their length
  unsigned per_run;     // tiles along the fastest of the dimensions that count lines
  // Shared memory begins with a state for each thread. Then: where each tensor's part starts, in elements,
  // and how that is permuted.
  int region[kMaxTensors], swizzle[kMaxTensors];
  SumTree tree;
};

// Starts to copy 16 bytes to shared memory. Since Ampere that takes no registers, and the thread goes on.
VC_INLINE void start_copy(uint4* shared, const uint4* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
#else
  *shared = *global;
#endif
}

// Waits for the copies of the whole block.
VC_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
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

  VC_INLINE Tile(const Layout& layout, const TilePlan& plan, const Tensors& tensors)
      : plan(plan),
        tensors(tensors),
        length(layout.length),
        chunk(__shfl_sync(~0u, threadIdx.x >> plan.log2_span, 0)) {
    const unsigned run = layout.ndim == 1 ? 0 : blockIdx.x / plan.per_run;
    const int64_t in_run = int64_t{blockIdx.x - run * plan.per_run} * plan.rows;
    rows = least(plan.rows, layout.size[0] - in_run), first_line = run * layout.size[0] + in_run;
    locate(layout, first_line, start);
    VC_EACH(t, N) {
      const uintptr_t address = All::in_elements(t, tensors.address[t].data) + start[t];
      origin[t] = plan.region[t] + address % (128 / All::bytes(t)) / P * P;
    }
  }

  // Calls visit(r, row) for each of this thread's rows, once the inputs are there. Every thread makes as many
  // calls, so r may be past the last row.
  template <class Pass, class Visit>
  VC_INLINE void each_row(const Pass& pass, Visit visit) const {
    copy<0, Inputs::kCount>([](auto* global, auto* shared) {
      if constexpr (sizeof(*global) == 16) {
        start_copy(shared, global);
      } else {
        *shared = *global;
      }
    });
    constexpr bool kFetches = !__is_empty(typename Pass::Row);  // which then overlaps the copy
    if (!kFetches) wait_for_copies();
    const int span = 1 << plan.log2_span;
#pragma unroll 1
    for (int first = 0; first < rows; first += span) {
      const int r = first + (threadIdx.x & (span - 1));
      const auto row = pass.row(first_line + min(r, rows - 1));
      if (kFetches && first == 0) wait_for_copies();
      visit(r, row);
    }
  }

  // Calls visit(batch) along this thread's chunk of row r. The last batch is as short as what is left.
  template <class Visit>
  VC_INLINE void each_batch(int r, Visit visit) const {
    int column = chunk * plan.chunk;
    constexpr int U = (Inputs::kCount == 1 ? 16 : 8) / P;
    const int count = min(length - column, plan.chunk), end = column + count / (U * P) * (U * P);
#pragma unroll 1
    for (; column < end; column += U * P) visit(batch_at<P, U>(r, column));
    last_batch<0, U>(r, column, unsigned(count) / P % U, visit);
  }

  // The first input's element in `column` of row r.
  VC_INLINE float element(int r, int column) const {
    return batch_at<1, 1>(r, column).template first_element<Inputs>(tensors);
  }

  VC_INLINE void store_outputs() const {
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
  VC_INLINE int swizzle(int t) const { return P == 1 ? kNoSwizzle : plan.swizzle[t]; }

  template <int Pack, int U>
  VC_INLINE Batch<N, Pack, U, kShared> batch_at(int r, int column) const {
    Batch<N, Pack, U, kShared> batch{{}, {}, U, column, Pack};
    VC_EACH(t, N) batch.offset[t] = origin[t] + r * length + column, batch.swizzle[t] = swizzle(t);
    return batch;
  }

  // Bisects [Begin, End) for `packs`, to make a constant of it.
  template <int Begin, int End, class Visit>
  VC_INLINE void last_batch(int r, int column, int packs, Visit& visit) const {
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
  VC_INLINE void copy(Move move) const {
    All::each([&](auto slot) {
      using T = typename decltype(slot)::Type;
      constexpr int t = decltype(slot)::kIndex, kVector = 16 / sizeof(T);
      if (t < Begin || t >= End || !tensors.address[t].given()) return;
      T* global = static_cast<T*>(tensors.address[t].data) + start[t];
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

// Writes a State or a Saved for each of a warp's first `rows` lanes, by way of the warp's shared memory.
// Written field by field, each sector of the tensor would be written once for each field.
template <class Fields>
VC_INLINE void store_fields_of_warp(float* to, int rows, const Fields& fields, float* shared) {
  constexpr int F = kFields<Fields>;
  const int lane = threadIdx.x % 32;
  reinterpret_cast<Fields*>(shared)[lane] = fields;
  __syncwarp();
  VC_EACH(f, F) {
    if (32 * f + lane < rows * F) to[32 * f + lane] = shared[32 * f + lane];
  }
  __syncwarp();
}

template <class Tuning, class Pass>
VC_INLINE void reduce_tiles(const Job<Pass, TilePlan>& job) {
  using Inputs = typename Pass::Inputs;
  using State = typename Pass::State;
  const Pass& pass = job.pass;
  const TilePlan& plan = job.plan;
  State* of_thread = reinterpret_cast<State*>(shared_memory) + threadIdx.x;
  const Tile<Inputs, Inputs, Tuning::kPack> tile(job.layout, plan, job.tensors);
  RowSums<Job<Pass, TilePlan>> sums(job);
  tile.each_row(pass, [&](int r, const auto& row) {
    const int inside = min(r, tile.rows - 1);  // past the last row, that row's results are written again
    State state[1] = {pass.identity()};
    if (!is_skipped(row)) {
      tile.each_batch(
          inside, [&](auto batch) { absorb_batch<Tuning::kSlice>(pass, state[0], row, job.tensors, batch); });
    }
    if (plan.chunks > 1) {  // and then this is the only call
      *of_thread = state[0];
      __syncthreads();
      if (tile.chunk > 0) return;
#pragma unroll 1
      for (int c = 1; c < plan.chunks; ++c) state[0] = pass.merge(state[0], of_thread[c << plan.log2_span]);
    }
    add_once(pass, state[0], row, [&](int column) { return tile.element(inside, column); });
    if (r < tile.rows) sums.add(state[0]);
    store_results<kAligned>(job, tile.first_line + inside, state, [&](float* tensor, auto& fields) {
      constexpr int F = sizeof(fields) / sizeof(float);
      static_assert(F <= kFields<State>, "the warp has room for its states");
      if constexpr (F <= 2) {
        store_fields(tensor, tile.first_line + inside, fields);
      } else {
        const int lane = threadIdx.x % 32, first = r - lane;
        store_fields_of_warp(tensor + (tile.first_line + first) * F, min(32, tile.rows - first), fields[0],
                             reinterpret_cast<float*>(of_thread - lane));
      }
    });
  });
  sums.finish(plan.tree, blockIdx.x, plan.chunks == 1);
}

template <class Tuning, class Pass>
VC_INLINE void map_tiles(const Job<Pass, TilePlan>& job) {
  using Inputs = typename Pass::Inputs;
  const Tile<Inputs, Joined<Inputs, typename Pass::Outputs>, Tuning::kPack> tile(job.layout, job.plan,
                                                                                 job.tensors);
  tile.each_row(job.pass, [&](int r, const auto& row) {
    if (r >= tile.rows) return;
    tile.each_batch(r, [&](auto batch) { map_batch<Tuning::kSlice>(job.pass, row, job.tensors, batch); });
  });
  tile.store_outputs();
}

}  // namespace vc
