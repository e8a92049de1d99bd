// How work is cut up on the CPU. The cuts depend on the sizes alone, so the number of threads changes no bit.
#pragma once

#include "cpu/real.h"
#include "pass.h"

namespace vc {

// Each line is read in `splits` parts of at most `split_length` elements.
struct CpuPlan {
  int64_t splits, split_length;
};

// A job, as a traversal sees it.
struct Work {
  const Tensors& tensors;
  const Layout& layout;
  CpuPlan plan;
  int threads;
};

// Calls run(task) for each task. `elements` is the size of the whole job: waking threads for a small one
// costs more than they save.
template <class Run>
void in_parallel(int most_threads, int64_t tasks, int64_t elements, Run run) {
  const int threads = least(least(most_threads, tasks), elements / 32768);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return;
  }
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) run(task);
}

// The state of [begin, end), where leaf(begin, end) gives that of at most `span` items: a pairwise sum.
// It is a loop, since a recursive call would cost a short row as much as its elements do.
template <class Pass, class Leaf>
VC_INLINE typename Pass::State fold(const Pass& pass, int64_t begin, int64_t end, int64_t span, Leaf leaf) {
  typename Pass::State waiting[64];  // one for each 1 in the binary number of leaves so far
  for (int64_t leaves = 1, depth = 0;; ++leaves, begin += span) {
    const bool last = end - begin <= span;
    auto state = leaf(begin, last ? end : begin + span);
    for (int merges = last ? depth : __builtin_ctzll(leaves); merges > 0; --merges) {
      state = pass.merge(waiting[--depth], state);
    }
    if (last) return state;
    waiting[depth++] = state;
  }
}

}  // namespace vc
