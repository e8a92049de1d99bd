// The last step of a reduced loss: from the sums over its rows to their sum or mean.
#pragma once

#include "pass.h"

namespace vc {

// What the sum of the rows' losses is divided by. For a plain sum, that is a denominator of 1.
struct Averaging {
  bool by_row_count;
  Scalar denominator;  // unless by_row_count
};

struct Totals {
  double loss, row_count;
  double faults;  // positive after a fault in the data, and then the others mean nothing
};
static_assert(sizeof(Totals) == 3 * sizeof(double), "vcollect/_backend/requests.py allocates three");

template <class Pass>
constexpr bool kHasTotals = kHasMask<Pass> && Pass::kValues == 1;

VC_INLINE bool wants_totals(const Results& results) {
  return results.totals.given() || results.loss.given() || results.divisor.given();
}

// Writes the results that are about all rows. `loss` and `status` are sums over the rows, so `status` is the
// number of rows that count, or NaN if any has a fault.
VC_INLINE void store_totals(const Averaging& averaging, const Results& results, double loss, double status) {
  const bool faulty = status != status;
  if (results.totals.given()) {
    *reinterpret_cast<Totals*>(results.totals.data) = {loss, faulty ? 0.0 : status, faulty ? 1.0 : 0.0};
  }
  float divisor = averaging.by_row_count ? float(status) : averaging.denominator.get();
  if (faulty || !(divisor > 0 && divisor < kInf)) divisor = kNaN;
  if (status == 0) divisor = 1;  // with no row that counts, the loss is 0 whatever the denominator
  if (results.loss.given()) *results.loss.data = float(loss) / divisor;
  if (results.divisor.given()) *results.divisor.data = divisor;
}

}  // namespace vc
