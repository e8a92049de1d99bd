// Runs the functions of picks_common.h with one task for each row.
#pragma once

#include "cpu/memory.h"
#include "cpu/tasks.h"
#include "picks_common.h"

namespace vc {

struct OneLane {
  static constexpr int kCount = 1;

  static VC_INLINE int first() { return 0; }
  static VC_INLINE int max(int x) { return x; }
  static VC_INLINE double sum(double x) { return x; }

  template <class T>
  static VC_INLINE float read(const T* from) {
    return load_one(from)[0];
  }

  template <class T>
  static VC_INLINE void write(T* to, float x) {
    store(to, 1, 1, splat(x));
  }
};

template <class T>
void gather_picks(const GatherArguments& a, int threads) {
  const int64_t rows = a.layout.rows;
  in_parallel(threads, rows, rows * a.picks, [&](int64_t row) { gather_row<T, OneLane>(a, row); });
}

template <class T>
void scatter_picks(const ScatterArguments& a, int threads) {
  const int64_t rows = a.layout.rows;
  in_parallel(threads, rows, rows * a.picks, [&](int64_t row) { scatter_row<T, OneLane>(a, row); });
}

}  // namespace vc
