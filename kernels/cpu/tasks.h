// How work is cut up on the CPU. The cuts depend on the sizes alone, so the number of threads changes no bit.
#pragma once

#include "pass.h"

namespace vc {

// Calls run(task) for each task. `elements` is the size of the whole job: waking threads for a small one
// costs more than they save.
template <class Run>
void in_parallel(const vc_call& call, int64_t tasks, int64_t elements, Run run) {
  const int threads = least(least(call.device, tasks), elements / 32768);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return;
  }
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) run(task);
}

// The state of [begin, end), where leaf(begin, end) gives that of at most `span` items: a pairwise sum.
template <class Pass, class Leaf>
typename Pass::State fold(const Pass& pass, int64_t begin, int64_t end, int64_t span, const Leaf& leaf) {
  if (end - begin <= span) return leaf(begin, end);
  const int64_t middle = begin + ceil_div(end - begin, span) / 2 * span;
  const auto left = fold(pass, begin, middle, span, leaf);
  return pass.merge(left, fold(pass, middle, end, span, leaf));
}

}  // namespace vc
