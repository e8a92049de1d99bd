// total += left.T @ right, in fp32: a chunk's share of the weight's gradient.
//
// The total is too large for any cache, and cuBLAS stops multiplying while it reads and writes a tile of it.
// Here the L2 cache does the adding, while the next tile is formed. Each element gets one term from a launch,
// so the sums have a fixed order.
#pragma once

#include "cuda/product_tiles.cuh"

namespace vc {

struct AccumulateArguments {
  float* total;  // [rows, columns], where the columns are a multiple of 32
  int is_first;  // whether to ignore what it holds
  ProductShape shape;
};

struct AccumulateJob {
  TensorMap left, right;
  AccumulateArguments arguments;
};

// A step adds 128 bytes of one row. A finished tile waits in the spare registers, and the rest in shared
// memory.
class AddToTotal {
  static constexpr int N = 8, kInRegisters = 12, kInMemory = kEpilogueBytes / (32 * N * 4);
  static constexpr int kAllSteps = 128 / N;

 public:
  static constexpr int kSteps = kInRegisters + kInMemory;

  VC_INLINE AddToTotal(const AccumulateJob& job, uint32_t staging) : a(job.arguments), staging(staging) {}

  VC_INLINE void take(Accumulator& sums, const ProductTile& tile) {
    VC_EACH(step, kAllSteps) {
      float x[N];
      VC_EACH(i, N) x[i] = sums.at(step % 2, step / 2 * N + i);
      if (step < kInRegisters) {
        VC_EACH(i, N) held[step][i] = x[i];
      } else if (step < kSteps) {
        VC_EACH(v, N / 4) *place(step, v) = {x[4 * v], x[4 * v + 1], x[4 * v + 2], x[4 * v + 3]};
      } else {
        add(step, tile, x);
      }
    }
  }

  VC_INLINE void work(int step, const ProductTile& tile) const {
    if (step < kInRegisters) return add(step, tile, held[step]);
    const float4 low = *place(step, 0), high = *place(step, 1);
    add(step, tile, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
  }

 private:
  VC_INLINE float4* place(int step, int v) const {
    const int vector = ((step - kInRegisters) * 2 + v) * 32 + threadIdx.x % 32;
    return static_cast<float4*>(__cvta_shared_to_generic(staging + 16 * vector));
  }

  VC_INLINE void add(int step, const ProductTile& tile, const float (&x)[N]) const {
    const int row = tile.first_row + Accumulator::own_row(step % 2);
    if (row >= a.shape.rows || tile.first_column + Accumulator::offset(step / 2 * N) >= a.shape.columns)
      return;
    float* start = a.total + int64_t{row} * a.shape.columns + tile.first_column + Accumulator::own_start();
    VC_EACH(j, N / 2) {
      float* to = start + Accumulator::offset(step / 2 * N + 2 * j);
      if (a.is_first) {
        __stcs(reinterpret_cast<float2*>(to), float2{x[2 * j], x[2 * j + 1]});
      } else {
        add_pair(to, x[2 * j], x[2 * j + 1]);
      }
    }
  }

  const AccumulateArguments& a;
  const uint32_t staging;
  float held[kInRegisters][N];
};

template <class T>
VC_INLINE void accumulate(const AccumulateJob& job) {
  run_product<T, kDepthDownColumns, AddToTotal>(job, job.arguments.shape);
}

}  // namespace vc
