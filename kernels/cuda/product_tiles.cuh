// Forms hidden @ weight.T on Hopper's tensor cores, and hands each tile to an epilogue while it is in
// registers.
//
// The blocks come in pairs, which stay resident and share the weight's tiles. In each block one thread loads
// tiles into a ring of stages, and two warpgroups multiply 64 rows each.
//
// A task is a pair's rows by one part of the classes. An element is always summed over the whole depth in the
// same order, so its bits do not depend on the number of rows, or on which block forms it.
#pragma once

#include "cuda/hopper.cuh"

namespace vc {

constexpr int kTileRows = 128;
constexpr int kTileColumns = 256;
constexpr int kTileDepth = 64;
constexpr int kProductThreads = 384;
constexpr int kProductSharedBytes = 230464;

constexpr int kStages = 4, kMultiplyingWarps = 8;
constexpr int kHiddenBytes = kTileRows * kSwizzleBytes, kWeightBytes = kTileColumns * kSwizzleBytes;
constexpr int kStageBytes = kHiddenBytes + kWeightBytes;
constexpr int kEpilogueBytes = 4096;  // of each multiplying warp
static_assert(kProductSharedBytes ==
              kTileAlignment + kStages * (kStageBytes + 16) + kMultiplyingWarps * kEpilogueBytes);

struct ProductShape {
  int rows, columns, depth;
  int tiles_per_part;
};

// The tasks, in an order that lets the pairs of one wave share their operands in the L2 cache: a band of rows
// goes through all the parts. A shorter last part would put the pairs out of step, so those tasks come last.
class Tasks {
#ifndef VC_BAND
#define VC_BAND 8
#endif
  static constexpr int kBand = VC_BAND;

 public:
  struct Task {
    int first_row, part, first_column, end_column;
  };

  VC_INLINE explicit Tasks(const ProductShape& shape)
      : columns(shape.columns), width(shape.tiles_per_part * kTileColumns) {
    const int tiles = (columns + kTileColumns - 1) / kTileColumns;
    heights = (shape.rows + 2 * kTileRows - 1) / (2 * kTileRows);
    full_parts = tiles / shape.tiles_per_part;
    count = heights * (full_parts + (tiles % shape.tiles_per_part > 0));
  }

  // Calls visit(task) for those of this block.
  template <class Visit>
  VC_INLINE void each(Visit visit) const {
#pragma unroll 1
    for (int index = blockIdx.x / 2; index < count; index += gridDim.x / 2) {
      int height = index - heights * full_parts, part = full_parts;
      if (height < 0) {
        const int first = index / (kBand * full_parts) * kBand, band = min(kBand, heights - first);
        const int within = index - first * full_parts;
        part = within / band, height = first + within - part * band;
      }
      const int first_row = (2 * height + block_in_cluster()) * kTileRows;
      visit(Task{first_row, part, part * width, min(columns, (part + 1) * width)});
    }
  }

 private:
  int columns, width, heights, full_parts, count;
};

// A place in the ring of stages.
struct Ring {
  uint32_t start;
  int stage = 0, parity = 0;

  VC_INLINE uint32_t hidden() const { return start + stage * kStageBytes; }
  VC_INLINE uint32_t weight() const { return hidden() + kHiddenBytes; }
  VC_INLINE uint32_t epilogue(int warp) const {
    return start + kStages * kStageBytes + warp * kEpilogueBytes;
  }
  VC_INLINE Barrier loaded() const { return {epilogue(kMultiplyingWarps) + 16 * stage}; }
  VC_INLINE Barrier used() const { return {loaded().address + 8}; }

  VC_INLINE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

VC_INLINE void load_operands(const TensorMap& hidden, const TensorMap& weight, const ProductShape& shape,
                             Ring ring) {
  const int half = block_in_cluster();
  Tasks(shape).each([&](const Tasks::Task& task) {
#pragma unroll 1
    for (int column = task.first_column; column < task.end_column; column += kTileColumns) {
#pragma unroll 1
      for (int k = 0; k < shape.depth; k += kTileDepth, ring.advance()) {
        ring.used().wait(ring.parity ^ 1);
        ring.loaded().arrive_and_expect(kStageBytes);
        load_tile(ring.hidden(), hidden, task.first_row, k, ring.loaded());
        load_tile_for_pair(ring.weight() + half * (kWeightBytes / 2), weight,
                           column + half * (kTileColumns / 2), k, ring.loaded());
      }
    }
  });
}

template <class T>
VC_INLINE void multiply_tile(Accumulator& tile, Ring& ring, int warp, int depth) {
  const int lane = threadIdx.x % 32;
  Barrier previous{};
#ifdef VC_LAG
  if (warp >= 4) asm volatile("bar.sync 1, 256;");
#endif
#pragma unroll 1
  for (int k = 0; k < depth; k += kTileDepth, ring.advance()) {
    ring.loaded().wait(ring.parity);
    tile.multiply<T>(ring.hidden() + warp / 4 * (kHiddenBytes / 2), ring.weight(), k > 0);
    tile.wait<1>();
    if (k > 0 && lane < 2) previous.arrive_in(lane);
    previous = ring.used();
#ifdef VC_LAG
    if (warp < 4 && k == VC_LAG * kTileDepth) asm volatile("bar.arrive 1, 256;");
#endif
  }
  tile.wait<0>();
  if (lane < 2) previous.arrive_in(lane);
}

// For each task, a multiplying warp makes `Epilogue(job, its first row, its shared memory)`, calls
// `take(accumulator, first column)` for each tile, and then `finish(part)`.
template <class T, class Epilogue, class Job>
VC_INLINE void run_product(const Job& job, const ProductShape& shape) {
  Ring ring{uint32_t(__cvta_generic_to_shared(shared_memory) + kTileAlignment - 1) & ~(kTileAlignment - 1u)};
  if (threadIdx.x < kStages) {
    const Ring own{ring.start, int(threadIdx.x)};
    own.loaded().initialise(1), own.used().initialise(2 * kMultiplyingWarps);
  }
  sync_cluster();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
  if (warp >= kMultiplyingWarps) {
    lower_registers<40>();
    if (threadIdx.x == 32 * kMultiplyingWarps) load_operands(job.hidden, job.weight, shape, ring);
    __syncwarp();
  } else {
    raise_registers<232>();
    Accumulator tile;
    Tasks(shape).each([&](const Tasks::Task& task) {
      Epilogue epilogue(job, task.first_row + 16 * warp, ring.epilogue(warp));
#pragma unroll 1
      for (int column = task.first_column; column < task.end_column; column += kTileColumns) {
        multiply_tile<T>(tile, ring, warp, shape.depth);
        epilogue.take(tile, column);
      }
      epilogue.finish(task.part);
    });
    wait_for_stores<0>();
  }
  sync_cluster();  // a block's shared memory has to outlive what the other block does to it
}

}  // namespace vc
