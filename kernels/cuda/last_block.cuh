// Lets the last block of a group to finish carry on with the work of all, which saves a second launch.
//
// Each block writes its part, and counts itself off. No block waits for another. The last one reads the parts
// in a fixed order, so the result does not depend on which block that is.
#pragma once

#include "base.h"

namespace vc {

// One thread of each of `blocks` blocks calls it. The last one gets true, sees what the others wrote before
// their calls, and leaves the counter at 0 for the next kernel.
VC_INLINE bool is_last_to_arrive(unsigned* counter, unsigned blocks) {
  unsigned before;
  asm volatile("atom.release.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(blocks - 1)
               : "memory");
  if (before != blocks - 1) return false;
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  return true;
}

// The same for all the threads of a block.
VC_INLINE bool is_last_block(unsigned* counter, unsigned blocks) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && is_last_to_arrive(counter, blocks));
}

}  // namespace vc
