// The host side of a pass: choose the traversal and its packs, and launch.
#pragma once

#include <utility>

#include "cuda/columns.cuh"
#include "cuda/fit.cuh"
#include "cuda/launcher.cuh"
#include "cuda/rows.cuh"
#include "cuda/tiles.cuh"

namespace vc {

inline Tensors tensors_of(const vc_call& call) {
  Tensors tensors;
  for (int t = 0; t < VC_MAX_TENSORS; ++t) tensors.data[t] = call.tensors[t];
  return tensors;
}

inline Grid column_grid(const vc_layout& layout, int64_t splits, int pack) {
  return {blocks_for(layout.lines * splits * ceil_div(layout.columns, pack), kColumnBlock), kColumnBlock};
}

inline Grid tile_grid(const vc_layout& layout, const TilePlan& plan) {
  return {plan.blocks(layout), plan.threads(), unsigned(plan.bytes)};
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
class Reduction {
 public:
  Reduction(const Pass& pass, const vc_layout& layout, const vc_call& call)
      : pass(pass), layout(layout), call(call), launch(call) {}

  int64_t run() {
    const Fit<Inputs, Inputs> fit{layout, call};
    constexpr int P = fit.kPack;
    const bool adjacent = fit.adjacent(), aligned = fit.aligned(P);
    if constexpr (Pass::kColumns) {
      if (fit.across()) {
        if (!adjacent) return columns<1, kAligned>();
        return aligned ? columns<P, kAligned>() : columns<P, kLoose>();
      }
    }
    if (!adjacent) return rows<1, kAligned>();
    if constexpr (!Inputs::kAnyUniform) {
      if (const auto plan = plan_tiles<Inputs>(layout, call, aligned, sizeof(typename Pass::State))) {
        return aligned ? tiles<P>(*plan) : tiles<1>(*plan);
      }
      if constexpr (Inputs::kCount > 1) {
        if (!fit.in_step(0, Inputs::narrowest())) return rows<P, kLoose>();
      }
    }
    return rows<P, kAligned>();
  }

 private:
  using Inputs = typename Pass::Inputs;

  // traverse(sink, merge) launches the first kernel, and says whether that does the merge too.
  template <class Traverse>
  int64_t in_parts(int64_t splits, Traverse traverse) {
    const Parts parts(layout, call, splits, kFields<typename Pass::State>);
    if (parts.missing_scratch) return parts.missing_scratch;
    const Merge job = merge_of(call.scratch, parts.count, sink_of(layout, call));
    if (!traverse(parts.sink, job) && parts.count > 1) launch(merge_parts<Pass>, job.blocks(), pass, job);
    return launch.result();
  }

  template <int P, Access A, int U = kColumnBatch<P>>
  int64_t columns() {
    if constexpr (P > 1 && U > kShortColumn) {
      if (layout.length <= kShortColumn) return columns<P, A, kShortColumn>();
    }
    const int64_t splits = ColumnReduction<Inputs, P, U, A>::splits(layout, launch.capacity());
    return in_parts(splits, [&](const Sink& sink, const Merge&) {
      launch(reduce_columns<Pass, P, U, A>, column_grid(layout, splits, P), pass, layout, tensors_of(call),
             splits, sink);
      return false;
    });
  }

  template <int P>
  int64_t tiles(const TilePlan& plan) {
    Sink sink = sink_of(layout, call);
    float* sums = nullptr;
    if (kIsClassRow<typename Pass::Row> && call.partial_sums && sink.value && sink.value_type == VC_F32) {
      sums = static_cast<float*>(std::exchange(sink.value, nullptr));
      *call.partial_sums = plan.finishers(layout);
    }
    launch(reduce_tiles<Pass, P>, tile_grid(layout, plan), pass, layout, tensors_of(call), plan, sink, sums);
    return launch.result();
  }

  template <int P, Access A>
  int64_t rows() {
    using Shape = RowReduction<Inputs, P, A>;
    const RowPlan plan = Shape::plan(layout, launch.capacity());
    const Grid grid(blocks_for(plan.threads(layout), Shape::kThreads), Shape::kThreads);
    return in_parts(plan.splits, [&](const Sink& sink, const Merge& job) {
      auto* kernel = reduce_rows<Pass, P, A, false>;
      int counter = -1;
      if constexpr (P > 1 && A == kAligned && !kIsClassRow<typename Pass::Row>) {
        if (job.parts > 1 && job.parts <= kMaxOwnParts && job.threads() <= grid.block)
          counter = launch.counter();
        if (counter >= 0) kernel = reduce_rows<Pass, P, A, true>;
      }
      launch(kernel, grid, pass, layout, tensors_of(call), plan, sink, job, counter);
      return counter >= 0;
    });
  }

  const Pass& pass;
  const vc_layout& layout;
  const vc_call& call;
  Launcher launch;
};

template <class Pass>
int64_t reduce(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  return Reduction<Pass>(pass, layout, call).run();
}

template <class Pass>
int64_t map(const Pass& pass, const vc_layout& layout, const vc_call& call) {
  using Inputs = typename Pass::Inputs;
  using All = Joined<Inputs, typename Pass::Outputs>;
  const Fit<Inputs, All> fit{layout, call};
  constexpr int P = fit.kPack;
  const bool adjacent = fit.adjacent(), aligned = adjacent && fit.aligned(fit.across() ? P : fit.kTilePack);
  Launcher launch(call);
  const auto run = [&](auto* kernel, Grid grid, auto plan) {
    launch(kernel, grid, pass, layout, tensors_of(call), plan);
    return launch.result();
  };
  if constexpr (Pass::kColumns) {
    if (fit.across()) {
      const int64_t splits = plan_map_columns(layout);
      auto* kernel = aligned ? map_columns<Pass, P> : map_columns<Pass, 1>;
      return run(kernel, column_grid(layout, splits, aligned ? P : 1), splits);
    }
  }
  const auto rows = [&](auto* kernel, auto shape) {
    const RowPlan plan = shape.plan(layout, launch.capacity());
    return run(kernel, blocks_for(plan.threads(layout)), plan);
  };
  if (adjacent) {
    if constexpr (!Inputs::kAnyUniform) {
      if (const auto plan = plan_tiles<All>(layout, call, aligned, 0)) {
        return run(aligned ? map_tiles<Pass, fit.kTilePack> : map_tiles<Pass, 1>, tile_grid(layout, *plan),
                   *plan);
      }
    }
    if (fit.in_step(0, Inputs::narrowest())) return rows(map_rows<Pass, P, kAligned>, RowMap<Inputs, P>{});
    if (fit.outputs_in_step()) return rows(map_rows<Pass, P, kLoose>, RowMap<Inputs, P>{});
  }
  return rows(map_rows<Pass, 1, kAligned>, RowMap<Inputs, 1>{});
}

}  // namespace vc
