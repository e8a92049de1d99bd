// The host side of a pass: choose the traversal, the pack and the launch shape, and launch.
#pragma once

#include <cuda_runtime.h>

#include <mutex>

#include "cuda/columns.cuh"
#include "cuda/merge.cuh"
#include "cuda/rows.cuh"

namespace vc {

struct Grid {
  unsigned blocks, block;

  Grid(unsigned blocks, unsigned block = kBlock) : blocks(blocks), block(block) {}
};

inline Grid column_grid(const vc_layout& layout, int64_t splits, int pack) {
  return {blocks_for(layout.lines * splits * (layout.columns / pack), kColumnBlock), kColumnBlock};
}

// Makes the call's device current while it lives, and keeps the first error.
class Launcher {
 public:
  explicit Launcher(const vc_call& call)
      : stream_(static_cast<cudaStream_t>(call.stream)), device_(call.device) {
    keep(cudaGetDevice(&previous_));
    if (previous_ != device_) keep(cudaSetDevice(device_));
  }

  ~Launcher() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

  int64_t capacity() {
    int multiprocessors = 1, threads = kBlock;
    keep(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device_));
    keep(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device_));
    return int64_t{multiprocessors} * threads;
  }

  // This stream's place in finished_blocks, or -1 if it has none. A graph gets none, since it may be replayed
  // on any stream.
  int counter() {
    static std::mutex lock;
    static unsigned long long owners[kCounters];
    static int taken = 0;
    auto capture = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    keep(cudaStreamIsCapturing(stream_, &capture));
    if (capture != cudaStreamCaptureStatusNone) return -1;
    keep(cudaStreamGetId(stream_, &id));
    const std::lock_guard<std::mutex> locked(lock);
    for (int i = 0; i < taken; ++i) {
      if (owners[i] == id) return i;
    }
    if (taken == kCounters) return -1;
    owners[taken] = id;
    return taken++;
  }

  template <class... Arguments>
  void operator()(void (*kernel)(Arguments...), Grid grid, std::decay_t<Arguments>... arguments) {
    void* addresses[] = {&arguments...};
    if (!error_)
      keep(cudaLaunchKernel(reinterpret_cast<void*>(kernel), grid.blocks, grid.block, addresses, 0, stream_));
  }

  int64_t result() const { return -int64_t{error_}; }

 private:
  void keep(cudaError_t error) { error_ = error_ ? error_ : error; }

  cudaStream_t stream_;
  int device_, previous_ = 0;
  cudaError_t error_ = cudaSuccess;
};

inline Tensors tensors_of(const vc_call& call) {
  Tensors tensors;
  for (int t = 0; t < VC_MAX_TENSORS; ++t) tensors.data[t] = call.tensors[t];
  return tensors;
}

// Whether every tensor can be moved in packs of P. Along rows, a line may start anywhere, if all tensors are
// off by the same number of elements as the lead. Across columns, every pack has to be aligned as it is.
template <class Inputs, class Outputs, int P>
bool can_pack(const vc_layout& layout, const vc_call& call) {
  constexpr int kLead = Inputs::narrowest();
  const bool across = layout.columns > 1;
  if (across && layout.columns % P) return false;
  const vc_strides lead = across ? vc_strides{} : layout.strides[kLead];
  const uintptr_t lead_start =
      across ? 0 : reinterpret_cast<uintptr_t>(call.tensors[kLead]) / Inputs::bytes(kLead);
  for (int t = 0; t < VC_MAX_TENSORS; ++t) {
    if (!call.tensors[t]) continue;
    const int bytes = t < Inputs::kCount ? Inputs::bytes(t) : Outputs::bytes(t - Inputs::kCount);
    const vc_strides& strides = layout.strides[t];
    if ((across ? strides.column : strides.step) != !Inputs::is_uniform(t)) return false;
    if (Inputs::is_uniform(t)) continue;
    uint64_t offsets = reinterpret_cast<uintptr_t>(call.tensors[t]) / bytes - lead_start;
    if (across) offsets |= strides.step;
    for (int dim = 0; dim < layout.ndim; ++dim) offsets |= strides.line[dim] - lead.line[dim];
    if (offsets % least(P, 16 / bytes)) return false;
  }
  return true;
}

// Calls launch(the pack size as a constant).
template <class Inputs, class Outputs, class Launch>
int64_t with_pack(const vc_layout& layout, const vc_call& call, Launch launch) {
  constexpr int P = 16 / Inputs::bytes(Inputs::narrowest());
  if (can_pack<Inputs, Outputs, P>(layout, call)) return launch(std::integral_constant<int, P>{});
  return launch(std::integral_constant<int, 1>{});
}

inline Merge merge_of(const void* states, int64_t parts, const Sink& sink) {
  return {static_cast<const float*>(states), parts, plan_merge(parts, sink.rows), sink};
}

template <class Pass>
int64_t merge(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  Launcher launch(call);
  const Merge job = merge_of(call.tensors[0], layout.length, sink_of(layout, call));
  launch(merge_parts<Pass>, job.blocks(), pass, job);
  return launch.result();
}

template <class Pass>
int64_t reduce(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  using Inputs = typename Pass::Inputs;
  Launcher launch(call);
  // traverse(sink, merge) launches the first kernel, and says whether that does the merge too.
  const auto in_parts = [&](int64_t splits, auto traverse) {
    const Parts parts(layout, call, splits, kFields<typename Pass::State>);
    if (parts.missing_scratch) return parts.missing_scratch;
    const Merge job = merge_of(call.scratch, parts.count, sink_of(layout, call));
    if (!traverse(parts.sink, job) && parts.count > 1) launch(merge_parts<Pass>, job.blocks(), pass, job);
    return launch.result();
  };
  return with_pack<Inputs, Inputs>(layout, call, [&](auto pack) {
    constexpr int P = decltype(pack)::value;
    if constexpr (Pass::kColumns) {
      if (layout.columns > 1) {
        const int64_t splits = plan_reduce_columns(layout, P, kColumnBatch<P>, launch.capacity());
        const Grid grid = column_grid(layout, splits, P);
        return in_parts(splits, [&](const Sink& sink, const Merge&) {
          launch(reduce_columns<Pass, P>, grid, pass, layout, tensors_of(call), splits, sink);
          return false;
        });
      }
    }
    const RowPlan plan =
        plan_reduce_rows(layout, P, kRowBatch<Inputs, P>, kReduceSlice<Inputs>, launch.capacity());
    return in_parts(plan.splits, [&](const Sink& sink, const Merge& job) {
      auto* kernel = reduce_rows<Pass, P, false>;
      int counter = -1;
      if constexpr (P > 1 && !kIsClassRow<typename Pass::Row>) {
        if (job.parts > 1 && job.parts <= kMaxOwnParts && job.blocks() == 1) counter = launch.counter();
        if (counter >= 0) kernel = reduce_rows<Pass, P, true>;
      }
      launch(kernel, plan.blocks(layout), pass, layout, tensors_of(call), plan, sink, job, counter);
      return counter >= 0;
    });
  });
}

template <class Pass>
int64_t map(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  using Inputs = typename Pass::Inputs;
  Launcher launch(call);
  return with_pack<Inputs, typename Pass::Outputs>(layout, call, [&](auto pack) {
    constexpr int P = decltype(pack)::value;
    if constexpr (Pass::kColumns) {
      if (layout.columns > 1) {
        const int64_t splits = plan_map_columns(layout);
        const Grid grid = column_grid(layout, splits, P);
        launch(map_columns<Pass, P>, grid, pass, layout, tensors_of(call), splits);
        return launch.result();
      }
    }
    const RowPlan plan = plan_map_rows(layout, P, kRowBatch<Inputs, P>, kMapSteps<Inputs>, launch.capacity());
    launch(map_rows<Pass, P>, plan.blocks(layout), pass, layout, tensors_of(call), plan);
    return launch.result();
  });
}

}  // namespace vc
