// The traversal of logits that are a matrix product: a pass takes each tile in the product's epilogue.
//
// A reduction gives a state for each row and each part of the classes. A map stores its output.
#pragma once

#include "cuda/product_tiles.cuh"
#include "cuda/results.cuh"
#include "cuda/team.cuh"
#include "transforms.h"

namespace vc {

constexpr int kPieceColumns = 64;  // of a tile that a pass takes at once; a stored row is a multiple of it
constexpr int kPieceRows = 16;

// What is stored for each logit.
enum Stored {
  kNothing,
  kLogits,
  kWeights,   // exp((logit - its row's shift) / temperature), and 0 for the label: see cuda/folded.cuh
  kGradient,  // the output of a map
};

struct ProductArguments {
  Optional<const void> bias;
  Optional<float> states;  // [parts, rows, fields]
  Optional<void> stored;   // [rows, stored_stride]
  // The rest of the addresses are for kWeights.
  // [rows, anchor_stride], each starting with a logit near the row's largest, after any transform
  Optional<const float> anchors;
  Optional<float> shifts, label_logits;
  Optional<int> out_of_range;  // set to 1 if a weight is too large for the shift
  int64_t stored_stride;
  int anchor_stride;
  int is_retry;  // it then does nothing unless `out_of_range`, and the anchors are the rows' maxima
  ProductShape shape;
};

template <class Pass>
struct ProductJob {
  TensorMap left, right, stored;  // the operands are the hidden states and the weight
  ProductArguments arguments;
  alignas(8) Pass pass;
};

// In powers of 2. A weight has bf16's range, and has to leave room for its sums and for its row's factor.
constexpr float kAnchorBelowOne = 72, kLargestWeight = 40;

// A thread has two rows, and of each piece of them 16 logits. T is the operands' type.
template <class T, class Pass, Stored kStored>
class PassEpilogue {
  static constexpr int N = kPieceColumns / 4, kPieces = kTileColumns / kPieceColumns;
  static constexpr bool kRounds = Pass::Inputs::bytes(0) == 2, kReduces = kStored != kGradient;
  static constexpr bool kIsStaged = kStored != kNothing && (kStored != kLogits || kRounds);
  // One to start the rows, one for each row of each piece, and one to finish each row.
  static constexpr int kAllSteps = 1 + 2 * kPieces + 2;

  template <class P>
  static VC_INLINE auto empty_state(const P& pass) {
    if constexpr (kReduces) {
      return pass.identity();
    } else {
      return 0;
    }
  }

 public:
  // Rounded logits are set aside in half the registers. For wide ones there is no room, so those cannot wait.
  static constexpr int kSteps = kRounds ? kAllSteps : 0;

  VC_INLINE PassEpilogue(const ProductJob<Pass>& job, uint32_t staging) : job(job), staging(staging) {}

  VC_INLINE void take(Accumulator& sums, const ProductTile& tile) {
    const int columns = job.arguments.shape.columns - tile.first_column, own = columns - sums.own_start();
    if (job.arguments.bias.given()) add_bias(sums, tile.first_column + sums.own_start(), own);
    if (columns < kTileColumns) {
      VC_EACH(i, kTileColumns / 4)
        if (sums.offset(i) >= own) sums.at(0, i) = sums.at(1, i) = -kInf;
    }
    if constexpr (kRounds) {
      VC_EACH(r, 2)
        VC_EACH(j, kTileColumns / 8) rounded[r][j] = encode(T{}, sums.at(r, 2 * j), sums.at(r, 2 * j + 1));
    } else {
      VC_EACH(step, kAllSteps) work_on(step, tile, [&](int r, int i) { return sums.at(r, i); });
    }
  }

  VC_INLINE void work(int step, const ProductTile& tile) {
    work_on(step, tile, [&](int r, int i) { return decode_half<T>(rounded[r][i / 2], i); });
  }

 private:
  static VC_INLINE int row_index(const ProductTile& tile, int r) {
    return tile.first_row + Accumulator::own_row(r);
  }

  template <class LogitAt>
  VC_INLINE void work_on(int step, const ProductTile& tile, LogitAt logit_at) {
    const ProductShape& shape = job.arguments.shape;
    const int piece = (step - 1) / 2, r = (step - 1) % 2;
    const auto exists = [&](int piece) { return tile.first_column + piece * kPieceColumns < shape.columns; };
    // A step after the piece was written, its fence has nothing to wait for.
    if (kIsStaged && piece > 0 && r == 0 && exists(piece - 1)) store(tile, piece - 1);
    if (step == 0) {
      if (ProductTiles::starts_part(shape, tile))
        VC_EACH(each, 2) start_row(each, row_index(tile, each));
    } else if (piece < kPieces) {
      Real logits[1][N];
      VC_EACH(i, N) logits[0][i] = logit_at(r, piece * N + i);
      if (exists(piece)) work_on_piece(tile, piece, r, logits);
    } else if (ProductTiles::ends_part(shape, tile)) {
      finish_row(r, row_index(tile, r), tile.part);
    }
  }

  VC_INLINE void start_row(int r, int wanted) {
    const ProductArguments& a = job.arguments;
    const int index = min(wanted, a.shape.rows - 1);
    row[r] = job.pass.row(index), state[r] = empty_state(job.pass);
    if (wanted != index) row[r].skipped = true, row[r].label_column = -1;
    if constexpr (kStored == kWeights) {
      const float anchor = a.anchors.data[int64_t{index} * a.anchor_stride];
      shift[r] = a.is_retry ? anchor : anchor + kAnchorBelowOne / job.pass.rate();
      // Beside a huge anchor, that sum has been rounded.
      if (!row[r].skipped && !((shift[r] - anchor) * job.pass.rate() < kAnchorBelowOne + 1))
        *a.out_of_range.data = 1;
    }
  }

  VC_INLINE void work_on_piece(const ProductTile& tile, int piece, int r, const Real (&logits)[1][N]) {
    const int column = tile.first_column + piece * kPieceColumns, start = Accumulator::own_start();
    const int left = job.arguments.shape.columns - column;
    const int count = left >= kPieceColumns ? N : left / 8 * 2 + min(max(left % 8 - start, 0), 2);
    const Place place{count, column + start, 8, 2, N / 2};
    Real results[1][N];
    if constexpr (kReduces) {
      reduce(r, row_index(tile, r), logits, place, results);
    } else {
      job.pass.apply(row[r], logits, results);
      map_label(job.pass, row[r], place, results[0]);
      chain_rule(job.pass, logits, results);
    }
    if constexpr (kStored == kLogits && !kRounds) store_wide(row_index(tile, r), column + start, logits[0]);
    if constexpr (kIsStaged) {
      stage(piece, r, [&](int j) {
        return kStored == kLogits ? rounded[r][piece * N / 2 + j]
                                  : encode(T{}, results[0][2 * j], results[0][2 * j + 1]);
      });
    }
  }

  VC_INLINE void finish_row(int r, int index, int part) {
    if constexpr (kReduces) {
      const ProductArguments& a = job.arguments;
      merge_lanes(job.pass, state[r], 4);
      if (threadIdx.x % 4 || index >= a.shape.rows) return;
      typename Pass::State merged[1] = {row[r].skipped ? job.pass.identity() : state[r]};
      if (part == 0) merged[0].active_ranks = job.pass.row(index).active;
      if (a.states.given()) store_fields(a.states.data, int64_t{part} * a.shape.rows + index, merged);
      if constexpr (kStored == kWeights) {
        if (part == 0) a.shifts.data[index] = shift[r];
        if (!row[r].skipped && log2_factor(r) > kLargestWeight) *a.out_of_range.data = 1;
      }
    }
  }

  VC_INLINE void add_bias(Accumulator& sums, int first_column, int columns) const {
    const T* bias = static_cast<const T*>(job.arguments.bias.data) + first_column;
    VC_EACH(i, kTileColumns / 4) {
      const Real x = sums.offset(i) < columns ? decode(T{}, __ldg(&bias[sums.offset(i)].bits)) : 0.0f;
      sums.at(0, i) += x, sums.at(1, i) += x;
    }
  }

  // The pass's own weights are relative to the largest logit so far.
  VC_INLINE Real log2_factor(int r) const { return (state[r].others.max - shift[r]) * job.pass.rate(); }

  VC_INLINE void reduce(int r, int index, const Real (&logits)[1][N], const Place& place,
                        Real (&weights)[1][N]) {
    if (place.may_hold(row[r].label_column)) {
      const Element label = place.find(row[r].label_column);
      Real logit = 0;
      VC_EACH(i, N) logit = select(label.is(i), logits[0][i], logit);
      if (label.is_any()) {
        job.pass.add_label_logit(state[r], logit);
        if (kStored == kWeights) job.arguments.label_logits.data[index] = logit;
      }
    }
    job.pass.absorb(state[r], row[r], logits, place, weights[0]);
    if constexpr (kStored == kWeights) {
      const Real factor = exp2(log2_factor(r));
      VC_EACH(i, N) weights[0][i] *= factor;
      times_derivative(job.pass, logits, weights);
    }
  }

  // A piece leaves through one half of the warp's shared memory.
  VC_INLINE uint32_t buffer(int piece) const { return staging + piece % 2 * (kEpilogueBytes / 2); }

  // A row that does not count gets zeros.
  template <class PairAt>
  VC_INLINE void stage(int piece, int r, PairAt pair_at) const {
    const int lane = threadIdx.x % 32;
    const auto word = [&](int j) { return row[r].skipped ? 0 : pair_at(j); };
    // After a tile that has ended early, the last store may have been from the first half.
    if (r == 0 && lane == 0) piece == 0 ? wait_for_stores<0>() : wait_for_stores<1>();
    __syncwarp();
    VC_EACH(half, 2) {
      const int j = 4 * half, vector = (j + lane / 8) ^ lane % 8;
      store_matrices(buffer(piece) + (8 * r + lane % 8) * kSwizzleBytes + 16 * vector, word(j), word(j + 1),
                     word(j + 2), word(j + 3));
    }
  }

  VC_INLINE void store(const ProductTile& tile, int piece) const {
    publish_tile();
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      store_tile(buffer(piece), job.stored, tile.first_row, tile.first_column + piece * kPieceColumns);
  }

  VC_INLINE void store_wide(int index, int column, const Real (&x)[N]) const {
    const ProductArguments& a = job.arguments;
    if (index >= a.shape.rows) return;
    float* to = static_cast<float*>(a.stored.data) + index * a.stored_stride + column;
    VC_EACH(j, N / 2) __stcs(reinterpret_cast<float2*>(to + 8 * j), float2{x[2 * j], x[2 * j + 1]});
  }

  const ProductJob<Pass>& job;
  const uint32_t staging;
  uint32_t rounded[2][kTileColumns / 8];
  typename Pass::Row row[2];
  decltype(empty_state(Pass{})) state[2];
  Real shift[2];
};

template <class T, Stored kStored, class Pass>
VC_INLINE void product(const ProductJob<Pass>& job) {
  const ProductArguments& a = job.arguments;
  if (kStored == kWeights && a.is_retry && !*a.out_of_range.data) return;
  run_product<T, kDepthAlongRows, PassEpilogue<T, Pass, kStored>>(job, a.shape);
}

}  // namespace vc
