// The C interface of every kernel library, the same for the CPU and for CUDA.
//
// A library holds one header of states/, compiled for one choice of input types. It exports the passes that
// the header names, each as
//
//     int64_t vc_<pass>(const vc_layout*, const vc_call*);
//
// and `const char* vc_error(int64_t)`. A pass returns 0 on success and a negative code for vc_error on
// failure. A positive result means that nothing ran: call again with that many floats of scratch.
// A pass never allocates, never waits for a GPU, and leaves the current device as it found it.
//
// Every field is eight bytes wide, so that the caller can pack the structs without knowing about padding.
#pragma once

#include <stdint.h>

enum { VC_MAX_DIMS = 8, VC_MAX_TENSORS = 5, VC_MAX_ROW_DATA = 5, VC_MAX_OPTIONS = 7 };
enum { VC_F32 = 0, VC_BF16 = 1, VC_F16 = 2 };

// How one tensor lies in memory, in elements.
typedef struct {
  int64_t step;               // along the reduced dimension
  int64_t column;             // along the columns
  int64_t line[VC_MAX_DIMS];  // along each dimension that counts lines
} vc_strides;

// The work is `lines` x `length` x `columns` elements, reduced along `length`. With one column a line is a
// row; with more, the traversal runs across the columns.
//
// Line l and column c belong to result (l * columns + c) % rows. So lines * columns exceeds `rows` only where
// several dimensions are reduced that no single step can cover.
typedef struct {
  int64_t lines, length, columns, rows;
  int64_t ndim, size[VC_MAX_DIMS];  // the dimensions that count lines, fastest first
  vc_strides strides[VC_MAX_TENSORS];
} vc_layout;

typedef struct {
  void* stream;    // CUDA stream
  int64_t device;  // CUDA device index, or the number of CPU threads
  float* scratch;
  int64_t scratch_size;
  float* state;          // out, may be null: [rows, state_fields]
  int64_t state_fields;  // all, those of a brief state, or 0 with no state
  void* value;           // out, may be null: [values, rows]
  int64_t value_type;
  // Out, and null unless the values are wanted only for their sums over the rows. A pass may then add rows up
  // itself, and say here that `value` is [values, this many].
  int64_t* partial_sums;
  void* tensors[VC_MAX_TENSORS];          // inputs, then outputs; a null output is not wanted
  const void* row_data[VC_MAX_ROW_DATA];  // contiguous, one entry per row; the pass gives the meaning
  double options[VC_MAX_OPTIONS];         // the pass gives the meaning
} vc_call;
