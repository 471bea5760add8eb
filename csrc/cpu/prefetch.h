// Fetches the caller's rows ahead of their use, one between each two runs of the micro-kernel.
//
// Rows lie too far apart for the processor to see the next one coming, and asking for many at once
// stalls it. Spread out, their memory latency hides behind the arithmetic.
#pragma once

#include "vec.h"

namespace varattn::VARATTN_ISA {

// Consecutive rows of a tensor, where each token has `group` of them.
struct Stream {
  const char* token;  // the first of the group
  Offset token_bytes, head_bytes;
  int group, member, row_bytes, rows_left;

  VARATTN_INLINE void fetch_row() {
    const char* row = token + member * head_bytes;
    for (int i = 0; i < row_bytes; i += 64) __builtin_prefetch(row + i);
    if (--rows_left && ++member == group) member = 0, token += token_bytes;
  }
};

class Prefetcher {
 public:
  // In the order of their use. A new stream takes the place of what is left of the last.
  enum Slot { kResult, kQ, kDout, kOut, kDk, kDv, kK, kV, kSlots };

  VARATTN_INLINE void expect(Slot slot, const Stream& stream) {
    streams_[slot] = stream;
    first_ = lesser(first_, slot);
  }

  VARATTN_INLINE void step() {
    while (first_ < kSlots && streams_[first_].rows_left <= 0) ++first_;
    if (first_ < kSlots) streams_[first_].fetch_row();
  }

 private:
  Stream streams_[kSlots] = {};
  int first_ = kSlots;  // the slots before it are empty
};

}  // namespace varattn::VARATTN_ISA
