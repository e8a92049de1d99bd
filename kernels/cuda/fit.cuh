// Which packs a call's tensors allow. `All` has the types of the inputs and then of any outputs.
#pragma once

#include "pass.h"

namespace vc {

template <class Inputs, class All>
struct Fit {
  static constexpr int kPack = 16 / Inputs::bytes(Inputs::narrowest());
  static constexpr int kTilePack = 16 / All::bytes(All::narrowest());  // whole vectors of every tensor
  const vc_layout& layout;
  const vc_call& call;

  bool across() const { return layout.columns > 1; }

  // Whether a pack's elements are adjacent in every tensor, and the same in a uniform one.
  bool adjacent() const {
    return (!across() || layout.columns >= kPack) && every(0, [&](int t) {
             return (across() ? layout.strides[t].column : layout.strides[t].step) == !All::is_uniform(t);
           });
  }

  // Whether the lines of the tensors from `first` on are as far from a boundary as those of tensor `lead`.
  bool in_step(int first, int lead) const {
    return offsets_fit(kPack, first, start(lead), layout.strides[lead]);
  }

  // With the output that RowWalk::lead picks.
  bool outputs_in_step() const {
    const int last = All::kCount - 1;
    return in_step(Inputs::kCount, call.tensors[last] ? last : last - 1);
  }

  // Whether every pack is on a boundary, if they are counted from the start of a row, or from the first
  // column.
  bool aligned(int pack) const {
    return (across() ? layout.columns : layout.length) % pack == 0 && offsets_fit(pack, 0, 0, {});
  }

 private:
  template <class Test>
  bool every(int first, Test test) const {
    for (int t = first; t < All::kCount; ++t) {
      if (call.tensors[t] && !test(t)) return false;
    }
    return true;
  }

  uint64_t start(int t) const { return All::in_elements(t, call.tensors[t]); }

  bool offsets_fit(int pack, int first, uint64_t lead_start, const vc_strides& lead) const {
    return every(first, [&](int t) {
      uint64_t offsets = (start(t) - lead_start) | (across() ? layout.strides[t].step : 0);
      for (int dim = 0; dim < layout.ndim; ++dim) offsets |= layout.strides[t].line[dim] - lead.line[dim];
      return All::is_uniform(t) || offsets % least(pack, 16 / All::bytes(t)) == 0;
    });
  }
};

}  // namespace vc
