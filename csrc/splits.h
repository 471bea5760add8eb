// How decoding splits a sequence's keys. varattn/backends/decoding.py explains it.
#pragma once

#include "mask.h"

namespace varattn {

constexpr int kSplitUnit = 256;  // keys

// The keys that a sequence's queries see, in runs of whole units. The queries share `allowed` runs
// between them, which bounds the room for their partial results.
struct Splits {
  Range keys;
  int size, count;

  VARATTN_INLINE Splits(const Band& band, int allowed)
      : keys(band.queries ? band.keys_of_rows({0, band.queries * band.group}) : Range{0, 0}) {
    const unsigned most = greater(allowed / greater(band.queries, 1), 1);
    const unsigned units = (greater(keys.size(), 0) + kSplitUnit - 1) / kSplitUnit;
    const unsigned each = greater((units + most - 1) / most, 1);
    size = each * kSplitUnit, count = (units + each - 1) / each;
  }

  VARATTN_INLINE Range operator[](int split) const {
    const int begin = keys.begin + split * size;
    return {begin, begin + lesser(size, keys.end - begin)};
  }
};

}  // namespace varattn
