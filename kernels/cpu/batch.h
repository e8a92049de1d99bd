// What the traversals share: a few vectors of each tensor, taken through a pass.
#pragma once

#include "cpu/memory.h"
#include "transforms.h"

namespace vc {

template <class First, class... Rest>
First first_type(Types<First, Rest...>);
template <class Inputs>
using FirstType = decltype(first_type(Inputs{}));

// GCC copies a struct 16 bytes at a time, and a wider load of the copy then has to wait for the cache.
template <class State>
VC_INLINE void assign(State& to, State from) {
  VC_EACH(f, kFields<State>) field(to, f) = field(from, f);
}

// U vectors of `count` lanes in each of N tensors. All in elements: a tensor's first vector starts at
// `offset`, its lanes lie `step` apart and its vectors `stride` apart.
//
// In a dense batch the step is 1, or 0 for a uniform input, and whole vectors may be moved whatever `count`.
template <int N, int U, bool Dense>
struct Batch {
  static constexpr int kSize = U;
  int64_t offset[N], step[N], stride[N];
  int count;
  int64_t column = 0;  // along a row, that of the first element

  VC_INLINE Place place() const { return {column, count, U}; }

  // Asks for the inputs of the batch that lies ahead(input) elements further on, which need not exist.
  template <class Inputs, class Ahead>
  VC_INLINE void prefetch(const Tensors& tensors, Ahead ahead) const {
    VC_EACH(t, Inputs::kCount) {
      if (Inputs::is_uniform(t)) continue;
      const uintptr_t from = reinterpret_cast<uintptr_t>(tensors.address[t].data);
      VC_EACH(u, U) {
        __builtin_prefetch(
            reinterpret_cast<void*>(from + (offset[t] + u * stride[t] + ahead(t)) * Inputs::bytes(t)));
      }
    }
  }

  template <class Inputs, class Padding>
  VC_INLINE void load(const Tensors& tensors, Padding padding, Real (&x)[Inputs::kCount][U]) const {
    Inputs::each([&](auto slot) VC_LAMBDA {
      constexpr int t = decltype(slot)::kIndex;
      const auto* from =
          static_cast<const typename decltype(slot)::Type*>(tensors.address[t].data) + offset[t];
      VC_EACH(u, U) {
        const auto* at = from + u * stride[t];
        x[t][u] =
            Dense && step[t] ? load_dense(at, count, padding(t)) : vc::load(at, step[t], count, padding(t));
      }
    });
  }

  template <class Outputs>
  VC_INLINE void store(const Tensors& tensors, const Real (&y)[Outputs::kCount][U]) const {
    Outputs::each([&](auto slot) VC_LAMBDA {
      constexpr int output = decltype(slot)::kIndex, t = N - Outputs::kCount + output;
      if (!tensors.address[t].given()) return;
      auto* to = static_cast<typename decltype(slot)::Type*>(tensors.address[t].data) + offset[t];
      VC_EACH(u, U) {
        auto* at = to + u * stride[t];
        Dense ? store_dense(at, count, y[output][u]) : vc::store(at, step[t], count, y[output][u]);
      }
    });
  }
};

template <class Pass, class Row, class B>
VC_INLINE void absorb_batch(const Pass& pass, typename Pass::State& state, const Row& row,
                            const Tensors& tensors, const B& batch) {
  using Inputs = typename Pass::Inputs;
  Real x[Inputs::kCount][B::kSize];
  batch.template load<Inputs>(tensors, [&](int input) { return pass.padding(input); }, x);
  pass.absorb(state, row, x, batch.place());
}

template <class Pass, class Row, class B>
VC_INLINE void apply_batch(const Pass& pass, const Row& row, const Tensors& tensors, const B& batch) {
  Real x[Pass::Inputs::kCount][B::kSize], y[Pass::Outputs::kCount][B::kSize];
  if (is_skipped(row)) {
    VC_EACH(t, Pass::Outputs::kCount)
      VC_EACH(u, B::kSize) y[t][u] = Real{};
    return batch.template store<typename Pass::Outputs>(tensors, y);
  }
  batch.template load<typename Pass::Inputs>(tensors, [](int) { return 0.0f; }, x);
  pass.apply(row, x, y);
  map_label(pass, row, batch.place(), y[0]);
  chain_rule(pass, x, y);
  batch.template store<typename Pass::Outputs>(tensors, y);
}

}  // namespace vc
