// The gradient's two products, from the weights that cuda/product.cuh stores in place of the logits.
//
// Unless the entropy or label smoothing has a part in it, the gradient of a row of logits is
//
//     factor * weights + label_gradient * onehot(label)
//
// with two numbers for the row. So the products can read the weights as they are, and no pass over them is
// left. The factor multiplies the hidden states before one product, and the result of the other. The label's
// term is most of the gradient, so it is added apart, in fp32.
//
// A warp takes a row, or 256 columns of one. The depth is a multiple of 8, and all rows are aligned.
#pragma once

#include "cuda/pack.cuh"
#include "transforms.h"

namespace vc {

constexpr int kFoldThreads = 128;
constexpr int kSlabColumns = 256;

// The rows of `hidden` or `weight`, in the operands' type.
struct Operand {
  const void* data;
  int64_t stride;
};

struct FoldArguments {
  const float* shifts;
  const float* label_logits;
  float* factors;
  float* label_gradients;
  int* label_columns;            // -1 where this shard has no label
  Optional<void> scaled_hidden;  // [rows, depth]: factor * hidden, or 0 in a row that does not count
  Operand hidden;
  int rows, depth;
};

template <class Pass>
struct FoldJob {
  FoldArguments arguments;
  alignas(8) Pass pass;
};

struct LabelTermArguments {
  void* total;  // [any, depth]
  const float* factors;
  const float* label_gradients;
  const int* label_columns;
  Optional<const int64_t> order;  // the rows that the columns belong to, if those are sorted
  Operand operand;
  int rows, depth;
  int first_class, classes;  // those of a weight's total
  int total_is_wide;         // whether it is fp32, and not of the operand's type
};

VC_INLINE int64_t warp_index() { return (int64_t{blockIdx.x} * kFoldThreads + threadIdx.x) / 32; }

template <class T>
VC_INLINE Pack<T, 8, kAligned> load_eight(const void* data, int64_t offset) {
  Pack<T, 8, kAligned> pack;
  pack.load(static_cast<const T*>(data) + offset);
  return pack;
}

// A warp's row and a lane's first column, in a grid of slabs. False if there is none.
VC_INLINE bool find_slab(int rows, int depth, int& row, int& column) {
  const int slabs = (depth + kSlabColumns - 1) / kSlabColumns;
  row = warp_index() / slabs, column = warp_index() % slabs * kSlabColumns + threadIdx.x % 32 * 8;
  return row < rows && column < depth;
}

// `Pass` is the gradient of a loss.
template <class T, class Pass>
VC_INLINE void fold(const FoldJob<Pass>& job) {
  const FoldArguments& a = job.arguments;
  int index, column;
  if (!find_slab(a.rows, a.depth, index, column)) return;
  const auto row = job.pass.row(index);
  Real factor[1][1] = {};
  if (!row.skipped) untransformed(job.pass).apply(row, {{a.shifts[index]}}, factor);
  if (column == 0) {
    const bool has_label = !row.skipped && row.label_column >= 0;
    Real gradient[1][1] = {};
    if (has_label) {
      const Real logit[1][1] = {{a.label_logits[index]}};
      job.pass.apply(row, logit, gradient);
      gradient[0][0] = job.pass.at_label(row, gradient[0][0]);
      chain_rule(job.pass, logit, gradient);
    }
    a.factors[index] = factor[0][0], a.label_gradients[index] = gradient[0][0];
    a.label_columns[index] = has_label ? row.label_column : -1;
  }
  if (!a.scaled_hidden.given()) return;
  const auto hidden = load_eight<T>(a.hidden.data, index * a.hidden.stride + column);
  float scaled[8];
  VC_EACH(i, 8) scaled[i] = row.skipped ? 0.0f : hidden.get(i) * factor[0][0];
  store_pack<8, kAligned>(static_cast<T*>(a.scaled_hidden.data) + int64_t{index} * a.depth + column, scaled);
}

// total[row] = factor * total[row] + label_gradient * weight[label]
template <class T, class Total>
VC_INLINE void add_to_hidden_gradient(const LabelTermArguments& a) {
  int row, column;
  if (!find_slab(a.rows, a.depth, row, column)) return;
  const int64_t at = int64_t{row} * a.depth + column;
  const auto total = load_eight<Total>(a.total, at);
  float sum[8];
  VC_EACH(i, 8) sum[i] = total.get(i) * a.factors[row];
  if (const int label = a.label_columns[row]; label >= 0) {
    const auto weight = load_eight<T>(a.operand.data, label * a.operand.stride + column);
    VC_EACH(i, 8) sum[i] = fma(weight.get(i), a.label_gradients[row], sum[i]);
  }
  store_pack<8, kAligned>(static_cast<Total*>(a.total) + at, sum);
}

// total[label] += label_gradient * hidden[row]. The first of the rows that share a label adds them all, in
// order.
template <class T, class Total>
VC_INLINE void add_to_weight_gradient(const LabelTermArguments& a) {
  int first, column;
  if (!find_slab(a.rows, a.depth, first, column)) return;
  const int label = a.label_columns[first];
  if (unsigned(label - a.first_class) >= a.classes || (first > 0 && a.label_columns[first - 1] == label))
    return;
  const auto shares_label = [&](int place) { return place < a.rows && a.label_columns[place] == label; };
  int last = first, step = 1;
  while (shares_label(first + step)) step *= 2;
  while (step /= 2) last += shares_label(last + step) ? step : 0;

  const int64_t at = int64_t{label - a.first_class} * a.depth + column;
  const auto total = load_eight<Total>(a.total, at);
  float sum[8] = {};
#pragma unroll 8
  for (int place = first; place <= last; ++place) {
    const int64_t row = a.order.data[place];
    const auto hidden = load_eight<T>(a.operand.data, row * a.operand.stride + column);
    VC_EACH(i, 8) sum[i] = fma(hidden.get(i), a.label_gradients[row], sum[i]);
  }
  VC_EACH(i, 8) sum[i] += total.get(i);
  store_pack<8, kAligned>(static_cast<Total*>(a.total) + at, sum);
}

template <class T>
VC_INLINE void finish_hidden_gradient(const LabelTermArguments& a) {
  a.total_is_wide ? add_to_hidden_gradient<T, f32>(a) : add_to_hidden_gradient<T, T>(a);
}

template <class T>
VC_INLINE void finish_weight_gradient(const LabelTermArguments& a) {
  a.total_is_wide ? add_to_weight_gradient<T, f32>(a) : add_to_weight_gradient<T, T>(a);
}

}  // namespace vc
