// What the two kernels that decode share. varattn/backends/decoding.py explains them.
#pragma once

#include "mma_sync/schedule.cuh"
#include "splits.h"

namespace varattn {

constexpr int kDecodeTiles = (kGroup + 15) / 16;  // of a sequence under one key head

// A sequence's partial results under one key head. Each is a row of the workspace: the output, not
// yet divided by the row's sum, and then the row's maximum and that sum.
class Partials {
 public:
  VARATTN_INLINE Partials(const Params& p, int b, int kv_head, const Band& band)
      : rows(p.partials), first(first_row(p, b)), head(kv_head), live(band.queries * kGroup) {}

  VARATTN_INLINE Matrix<kValueSize, 1, float> of_split(int split) const {
    return {rows, first + split * live, head};
  }

 private:
  const Rows& rows;
  const int first, head, live;

  // From b to b + 1 it rises by at least what b needs, so shapes alone size the workspace.
  static VARATTN_INLINE int first_row(const Params& p, int b) {
    constexpr int kRows = 16 * kDecodeTiles, kQueries = kRows / kGroup;
    if (!kCached) return (boundary(p.keys, b) / kSplitUnit + b) * kRows;
    const int units = (p.keys.tokens + kSplitUnit - 1) / kSplitUnit;
    return b * kGroup * lesser(kQueries * units, greater(p.most_splits, kQueries));
  }
};

}  // namespace varattn
