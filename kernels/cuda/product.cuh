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
  Optional<const float>
      anchors;  // [rows, anchor_stride]: first a logit near the largest, after any transform
  Optional<float> shifts, label_logits;
  Optional<int> out_of_range;  // set to 1 if a weight is too large for the shift
  int64_t stored_stride;
  int anchor_stride;
  int is_retry;  // it then does nothing unless `out_of_range`, and the anchors are the rows' maxima
  ProductShape shape;
};

template <class Pass>
struct ProductJob {
  TensorMap hidden, weight, stored;
  ProductArguments arguments;
  alignas(8) Pass pass;
};

// In powers of 2. A weight has bf16's range, and has to leave room for its sums and for its row's factor.
constexpr float kAnchorBelowOne = 72, kLargestWeight = 40;

// A thread has two rows, and of each piece of them 16 logits. T is the operands' type.
template <class T, class Pass, Stored kStored>
class PassEpilogue {
  static constexpr int N = kPieceColumns / 4;
  static constexpr bool kRounds = Pass::Inputs::bytes(0) == 2, kReduces = kStored != kGradient;

  template <class P>
  static VC_INLINE auto empty_state(const P& pass) {
    if constexpr (kReduces) {
      return pass.identity();
    } else {
      return 0;
    }
  }

 public:
  VC_INLINE PassEpilogue(const ProductJob<Pass>& job, int first_row, uint32_t staging)
      : job(job), first_row(first_row), staging(staging) {
    VC_EACH(r, 2) {
      const int index = min(row_index(r), job.arguments.shape.rows - 1);
      row[r] = job.pass.row(index), state[r] = empty_state(job.pass);
      if (row_index(r) != index) row[r].skipped = true, row[r].label_column = -1;
      if constexpr (kStored == kWeights) {
        const float anchor = job.arguments.anchors.data[int64_t{index} * job.arguments.anchor_stride];
        shift[r] = job.arguments.is_retry ? anchor : anchor + kAnchorBelowOne / job.pass.rate();
        // Beside a huge anchor, the sum has been rounded.
        out_of_range |= !row[r].skipped && !((shift[r] - anchor) * job.pass.rate() < kAnchorBelowOne + 1);
      }
    }
  }

  VC_INLINE void take(Accumulator& tile, int first_column) {
    const int columns = job.arguments.shape.columns - first_column;
    if (job.arguments.bias.given()) add_bias(tile, first_column, columns);
    if (columns < kTileColumns) {
      VC_EACH(i, kTileColumns / 4)
        if (own_column(i) >= columns) tile.at(0, i) = tile.at(1, i) = -kInf;
    }
    VC_EACH(piece, kTileColumns / kPieceColumns) {
      const int column = first_column + piece * kPieceColumns, left = columns - piece * kPieceColumns;
      if (left <= 0) break;
      Real logits[2][1][N], stored[2][1][N];
      VC_EACH(r, 2)
        VC_EACH(i, N) logits[r][0][i] = tile.at(r, piece * N + i);
      if constexpr (kRounds)
        VC_EACH(r, 2) round(logits[r][0]);
      const int count = left >= kPieceColumns ? N : left / 8 * 2 + min(max(left % 8 - own_column(0), 0), 2);
      const Place place{count, column + own_column(0), 8, 2, N / 2};
      VC_EACH(r, 2) {
        if constexpr (kReduces) {
          reduce(r, logits[r], place, stored[r]);
        } else {
          job.pass.apply(row[r], logits[r], stored[r]);
          map_label(job.pass, row[r], place, stored[r][0]);
          chain_rule(job.pass, logits[r], stored[r]);
        }
      }
      if constexpr (kStored == kLogits && !kRounds) {
        store_wide(logits, column);
      } else if constexpr (kStored != kNothing) {
        store(kStored == kLogits ? logits : stored, column, staging + piece % 2 * (kEpilogueBytes / 2));
      }
    }
    // A tile that ends early may have used the first half of the staging area last.
    if (kStored != kNothing && columns < kTileColumns) wait_for_stores<0>();
  }

  VC_INLINE void finish(int part) {
    if constexpr (kReduces) {
      const ProductArguments& a = job.arguments;
      VC_EACH(r, 2) {
        merge_lanes(job.pass, state[r], 4);
        if (threadIdx.x % 4 || row_index(r) >= a.shape.rows) continue;
        typename Pass::State merged[1] = {row[r].skipped ? job.pass.identity() : state[r]};
        if (part == 0) merged[0].active_ranks = row[r].active;
        if (a.states.given())
          store_fields(a.states.data, int64_t{part} * a.shape.rows + row_index(r), merged);
        if (kStored == kWeights && part == 0) a.shifts.data[row_index(r)] = shift[r];
      }
      if (kStored == kWeights && out_of_range && !a.is_retry) *a.out_of_range.data = 1;
    }
  }

 private:
  VC_INLINE int row_index(int r) const { return first_row + threadIdx.x % 32 / 4 + 8 * r; }
  static VC_INLINE int own_column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  VC_INLINE void add_bias(Accumulator& tile, int first_column, int columns) const {
    const T* bias = static_cast<const T*>(job.arguments.bias.data) + first_column;
    VC_EACH(i, kTileColumns / 4) {
      const Real x = own_column(i) < columns ? decode(T{}, __ldg(&bias[own_column(i)].bits)) : 0.0f;
      tile.at(0, i) += x, tile.at(1, i) += x;
    }
  }

  static VC_INLINE void round(Real (&x)[N]) {
    VC_EACH(i, N / 2) {
      const uint32_t word = encode(T{}, x[2 * i], x[2 * i + 1]);
      x[2 * i] = decode(T{}, word), x[2 * i + 1] = decode_high(T{}, word);
    }
  }

  VC_INLINE void reduce(int r, const Real (&logits)[1][N], const Place& place, Real (&weights)[1][N]) {
    if (place.may_hold(row[r].label_column)) {
      const Element label = place.find(row[r].label_column);
      Real logit = 0;
      VC_EACH(i, N) logit = select(label.is(i), logits[0][i], logit);
      if (label.is_any()) {
        job.pass.add_label_logit(state[r], logit);
        if (kStored == kWeights) job.arguments.label_logits.data[row_index(r)] = logit;
      }
    }
    job.pass.absorb(state[r], row[r], logits, place, weights[0]);
    if constexpr (kStored == kWeights) {
      const Real power = (state[r].others.max - shift[r]) * job.pass.rate(), factor = exp2(power);
      out_of_range |= !row[r].skipped && power > kLargestWeight;
      VC_EACH(i, N) weights[0][i] *= factor;
      times_derivative(job.pass, logits, weights);
    }
  }

  // A row that does not count gets zeros.
  VC_INLINE void store(const Real (&x)[2][1][N], int column, uint32_t buffer) const {
    const int lane = threadIdx.x % 32;
    const auto word = [&](int r, int j) {
      return row[r].skipped ? 0 : encode(T{}, x[r][0][2 * j], x[r][0][2 * j + 1]);
    };
    if (lane == 0) wait_for_stores<1>();
    __syncwarp();
    VC_EACH(half, N / 4) {
      const int j = 2 * half, vector = (j + lane / 16) ^ lane % 8;
      store_matrices(buffer + lane % 16 * kSwizzleBytes + 16 * vector, word(0, j), word(1, j), word(0, j + 1),
                     word(1, j + 1));
    }
    publish_tile();
    __syncwarp();
    if (lane == 0) store_tile(buffer, job.stored, first_row, column);
  }

  VC_INLINE void store_wide(const Real (&x)[2][1][N], int column) const {
    const ProductArguments& a = job.arguments;
    VC_EACH(r, 2) {
      if (row_index(r) >= a.shape.rows) continue;
      float* to = static_cast<float*>(a.stored.data) + row_index(r) * a.stored_stride + column;
      VC_EACH(j, N / 2)
        __stcs(reinterpret_cast<float2*>(to + own_column(2 * j)), float2{x[r][0][2 * j], x[r][0][2 * j + 1]});
    }
  }

  const ProductJob<Pass>& job;
  const int first_row;
  const uint32_t staging;
  typename Pass::Row row[2];
  decltype(empty_state(Pass{})) state[2];
  Real shift[2] = {};
  bool out_of_range = false;
};

template <class T, Stored kStored, class Pass>
VC_INLINE void product(const ProductJob<Pass>& job) {
  const ProductArguments& a = job.arguments;
  if (kStored == kWeights && a.is_retry && !*a.out_of_range.data) return;
  run_product<T, PassEpilogue<T, Pass, kStored>>(job, a.shape);
}

}  // namespace vc
