// What Python hands to a kernel: one Job, passed by value.
//
// Python reads the declarations of these structs, and those of each pass's parameters, and fills them in by
// name (vcollect/_backend/native/structs.py). So they hold only data: numbers, pointers, arrays, other such
// structs, and the four kinds of argument below. Each kernel asserts that its compiler lays them out as
// Python does.
#pragma once

#include "base.h"

namespace vc {

constexpr int kMaxDims = 8;
constexpr int kMaxTensors = 5;
#ifdef VC_SCHEDULED
constexpr bool kScheduled = true;
#else
constexpr bool kScheduled = false;
#endif

// A contiguous tensor that a call may leave out.
template <class T>
struct Optional {
  T* data;

  VC_INLINE bool given() const { return data != nullptr; }
};

// One number, which a call gives either as such or as a tensor on the device.
struct Scalar {
  Optional<const float> tensor;
  float number;

  VC_INLINE float get() const { return tensor.given() ? *tensor.data : number; }
};

// The same for a number that an inner loop reads, such as a temperature. Only a kernel that is compiled with
// VC_SCHEDULED takes a tensor for it, so the others keep it as a constant that costs no register.
struct Option {
  Optional<const float> tensor;
  float number;

  VC_INLINE float get() const { return kScheduled && tensor.given() ? *tensor.data : number; }
};

// A tensor with one float for each row (stride 1), or with one for all rows (stride 0).
struct PerRow {
  const float* data;
  int stride;
};

// The addresses of a pass's inputs, and then of a map's outputs.
struct Tensors {
  Optional<void> address[kMaxTensors];
};

// Where a reduction writes. A call names the results that it wants.
struct Results {
  Optional<float> state;       // [rows, fields of the State], which can be merged further
  Optional<void> values;       // [values, rows]
  Optional<float> saved;       // of a loss: [rows, fields of its Saved]
  Optional<float> row_status;  // of a loss: [rows]
  Optional<double> totals;     // of a loss: the fields of Totals, which ranks can add up
  Optional<float> loss;        // of a loss: its sum or mean
  Optional<float> divisor;     // what the sum was divided by, or NaN after a fault in the data
  int value_type;
};

constexpr int kFloat32 = 0;
constexpr int kBfloat16 = 1;
constexpr int kFloat16 = 2;

// What a job may use while it runs.
struct Workspace {
  float* part_states;    // [parts, rows, fields], where a row is read in several parts
  void* partial_totals;  // on the way to the totals of a loss
  unsigned* counters;    // on CUDA; all 0 before a kernel and after it
  int threads;           // on the CPU
};

// How one tensor lies in memory, in elements.
struct Strides {
  int64_t step;            // along the reduced dimension
  int64_t column;          // along the columns
  int64_t line[kMaxDims];  // along each dimension that counts lines
};

// The work is `lines` x `length` x `columns` elements, reduced along `length`. With one column a line is a
// row; with more, the traversal runs across the columns.
//
// Line l and column c belong to row (l * columns + c) % rows. So lines * columns exceeds `rows` only where
// several dimensions are reduced that no single step can cover.
struct Layout {
  int64_t lines, length, columns, rows;
  int64_t ndim, size[kMaxDims];  // the dimensions that count lines, fastest first
  Strides strides[kMaxTensors];
};

// `Plan` is the traversal's own: how the work is cut up.
template <class Pass, class Plan>
struct Job {
  Tensors tensors;
  Results results;
  Workspace workspace;
  Layout layout;
  alignas(8) Plan plan;
  alignas(8) Pass pass;
};

// Where a line starts in each of the first N tensors.
template <int N>
VC_INLINE void locate(const Layout& layout, int64_t line, int64_t (&offset)[N]) {
  VC_EACH(t, N) offset[t] = 0;
  int dim = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (const int last = int(layout.ndim) - 1; dim < last; ++dim) {
    const int64_t rest = line / layout.size[dim], index = line - rest * layout.size[dim];
    VC_EACH(t, N) offset[t] += index * layout.strides[t].line[dim];
    line = rest;
  }
  VC_EACH(t, N) offset[t] += line * layout.strides[t].line[dim];
}

// The row that line * columns + column belongs to.
VC_INLINE int64_t row_of(const Layout& layout, int64_t flat) {
  return flat < layout.rows ? flat : layout.rows == 1 ? 0 : flat % layout.rows;
}

}  // namespace vc
