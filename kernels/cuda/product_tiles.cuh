// A matrix product on Hopper's tensor cores, which hands each tile of the result to an epilogue.
//
// The blocks come in pairs, which stay resident and share the right operand. In each block one thread loads
// the operands into a ring of stages, and two warpgroups multiply 64 rows each. The epilogue sets a finished
// tile aside, and works on it in small steps while the tensor cores form the next.
//
// An element is always summed over the whole depth in the same order. So its bits do not depend on the number
// of rows, or on which block forms it.
#pragma once

#include "cuda/hopper.cuh"

namespace vc {

constexpr int kTileRows = 128;
constexpr int kTileColumns = 256;
constexpr int kTileDepth = 64;
constexpr int kProductThreads = 384;
constexpr int kProductSharedBytes = 230464;

constexpr int kStages = 4, kMultiplyingWarps = 8;
constexpr int kLeftBytes = kTileRows * kSwizzleBytes, kRightBytes = kTileColumns * kSwizzleBytes;
constexpr int kStageBytes = kLeftBytes + kRightBytes;
constexpr int kEpilogueBytes = 4096;  // of each multiplying warp
static_assert(kProductSharedBytes ==
              kTileAlignment + kStages * (kStageBytes + 16) + kMultiplyingWarps * kEpilogueBytes);

struct ProductShape {
  int rows, columns, depth;
  int tiles_per_part;
  int full_parts;  // those that have so many tiles, of which the last may be narrow
  int heights;     // of a pair's tiles, that cover the rows
};

struct ProductTile {
  int first_row, first_column, part;
};

// The tiles of this block. A task is a pair's rows by one part of the columns.
//
// The pairs of one wave share their operands in the L2 cache, since a band of rows goes through all the parts
// before the next does. A shorter last part would put the pairs out of step, so those tasks come last.
class ProductTiles {
  static constexpr int kBand = 8;

 public:
  ProductTile tile;

  VC_INLINE explicit ProductTiles(const ProductShape& shape) : shape(shape), task(blockIdx.x / 2) {
    start_task();
  }

  VC_INLINE bool exists() const { return tile.first_column < shape.columns; }

  VC_INLINE void advance() {
    if (!ends_part(shape, tile)) {
      tile.first_column += kTileColumns;
    } else if (exists()) {
      task += gridDim.x / 2, start_task();
    }
  }

  static VC_INLINE bool starts_part(const ProductShape& shape, const ProductTile& tile) {
    return tile.first_column == tile.part * shape.tiles_per_part * kTileColumns;
  }

  static VC_INLINE bool ends_part(const ProductShape& shape, const ProductTile& tile) {
    return tile.first_column + kTileColumns >=
           min(shape.columns, (tile.part + 1) * shape.tiles_per_part * kTileColumns);
  }

 private:
  VC_INLINE void start_task() {
    int height = task - shape.heights * shape.full_parts, part = shape.full_parts;
    if (height < 0) {
      const int first = task / (kBand * shape.full_parts) * kBand, band = min(kBand, shape.heights - first);
      const int within = task - first * shape.full_parts;
      part = within / band, height = first + within - part * band;
    }
    const int first_column =
        height < shape.heights ? part * shape.tiles_per_part * kTileColumns : shape.columns;
    tile = {(2 * height + block_in_cluster()) * kTileRows, first_column, part};
  }

  const ProductShape& shape;
  int task;
};

// A place in the ring of stages.
struct Ring {
  uint32_t start;
  int stage = 0, parity = 0;

  VC_INLINE uint32_t left() const { return start + stage * kStageBytes; }
  VC_INLINE uint32_t right() const { return left() + kLeftBytes; }
  VC_INLINE uint32_t epilogue(int warp) const {
    return start + kStages * kStageBytes + warp * kEpilogueBytes;
  }
  VC_INLINE Barrier loaded() const { return {epilogue(kMultiplyingWarps) + 16 * stage}; }
  VC_INLINE Barrier used() const { return {loaded().address + 8}; }

  VC_INLINE Ring previous() const { return {start, (stage + kStages - 1) % kStages}; }

  VC_INLINE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// The weight's gradient has few columns, so half an empty tile would count.
template <Major kMajor>
VC_INLINE bool is_narrow(const ProductShape& shape, const ProductTile& tile) {
  return kMajor == kDepthDownColumns && shape.columns - tile.first_column <= kTileColumns / 2;
}

template <Major kMajor>
VC_INLINE void load_operands(const TensorMap& left, const TensorMap& right, const ProductShape& shape,
                             Ring ring) {
  const int half = block_in_cluster();
#pragma unroll 1
  for (ProductTiles tiles(shape); tiles.exists(); tiles.advance()) {
    // Those of each block's half of the right tile.
    const int squares = is_narrow<kMajor>(shape, tiles.tile) ? 1 : 2;
    const int row = tiles.tile.first_row, column = tiles.tile.first_column + half * squares * kTileDepth;
#pragma unroll 1
    for (int k = 0; k < shape.depth; k += kTileDepth, ring.advance()) {
      const uint32_t own_half = ring.right() + half * squares * kSquareBytes;
      ring.used().wait(ring.parity ^ 1);
      ring.loaded().arrive_and_expect(kLeftBytes + 2 * squares * kSquareBytes);
      if constexpr (kMajor == kDepthAlongRows) {
        load_tile(ring.left(), left, row, k, ring.loaded());
        load_tile_for_pair(own_half, right, column, k, ring.loaded());
      } else {
        VC_EACH(i, 2) {
          load_tile(ring.left() + i * kSquareBytes, left, k, row + i * kTileDepth, ring.loaded());
          if (i < squares)
            load_tile_for_pair(own_half + i * kSquareBytes, right, k, column + i * kTileDepth, ring.loaded());
        }
      }
    }
  }
}

// Tells both blocks that this warp has finished with a stage.
VC_INLINE void release(Barrier used) {
  if (threadIdx.x % 32 < 2) used.arrive_in(threadIdx.x % 32);
}

// Starts the products from depth k to `end`, and returns with the last of them still running.
template <class T, Major kMajor, bool kIsNarrow>
VC_INLINE void multiply_until(Accumulator& sums, Ring& ring, int warp, int& k, int end) {
#pragma unroll 1
  for (; k < end; k += kTileDepth, ring.advance()) {
    ring.loaded().wait(ring.parity);
    sums.multiply<T, kMajor, kIsNarrow>(ring.left() + warp / 4 * kSquareBytes, ring.right(), k > 0);
    sums.wait<1>();
    if (k > 0) release(ring.previous().used());
  }
}

template <class T, Major kMajor, class Epilogue>
VC_INLINE void multiply_tiles(Epilogue& epilogue, const ProductShape& shape, Ring ring, int warp) {
  // The epilogue's steps are spread over the depth. After the last tile they run alone.
  const int stride = max(shape.depth / (kTileDepth * (Epilogue::kSteps + 1)), 1) * kTileDepth;
  Accumulator sums;
  ProductTile last{0, shape.columns};
#pragma unroll 1
  for (ProductTiles tiles(shape);;) {
    const int depth = tiles.exists() ? shape.depth : 0;
    const auto form_tile = [&](auto narrow) {
      constexpr bool kIsNarrow = decltype(narrow)::kIndex;
      int k = 0;
      VC_EACH(step, Epilogue::kSteps) {
        multiply_until<T, kMajor, kIsNarrow>(sums, ring, warp, k, min(k + stride, depth));
        if (last.first_column < shape.columns) epilogue.work(step, last);
        __syncwarp();
      }
      multiply_until<T, kMajor, kIsNarrow>(sums, ring, warp, k, depth);
      last = tiles.tile, last.first_row += 16 * warp;
      tiles.advance();  // whose divisions the tensor cores do not have to wait for here
      sums.wait<0>();
    };
    constexpr bool kMayBeNarrow = kMajor == kDepthDownColumns;
    is_narrow<kMajor>(shape, tiles.tile) ? form_tile(Slot<kMayBeNarrow, void>{})
                                         : form_tile(Slot<false, void>{});
    if (depth == 0) return;
    release(ring.previous().used());
    epilogue.take(sums, last);
    __syncwarp();
  }
}

// Each multiplying warp makes an `Epilogue(job, its shared memory)`. For each tile, of which it has 16 rows,
// it calls `take(accumulator, tile)`, and later `work(step, tile)` for each of `Epilogue::kSteps`.
template <class T, Major kMajor, class Epilogue, class Job>
VC_INLINE void run_product(const Job& job, const ProductShape& shape) {
  Ring ring{uint32_t(__cvta_generic_to_shared(shared_memory) + kTileAlignment - 1) & ~(kTileAlignment - 1u)};
  if (threadIdx.x < kStages) {
    const Ring own{ring.start, int(threadIdx.x)};
    own.loaded().initialise(1), own.used().initialise(2 * kMultiplyingWarps);
  }
  sync_cluster();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
  if (warp >= kMultiplyingWarps) {
    lower_registers<24>();
    if (threadIdx.x == 32 * kMultiplyingWarps) load_operands<kMajor>(job.left, job.right, shape, ring);
    __syncwarp();
  } else {
    raise_registers<240>();
    Epilogue epilogue(job, ring.epilogue(warp));
    multiply_tiles<T, kMajor>(epilogue, shape, ring, warp);
    wait_for_stores<0>();
  }
  sync_cluster();  // a block's shared memory has to outlive what the other block does to it
}

}  // namespace vc
