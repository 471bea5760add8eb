// The dropout generator of varattn/dropout.py. A cell is kept when its bits reach Params::drop_below.
#pragma once

#include "params.h"

namespace varattn::dropout {

constexpr unsigned kStep = 0x9E3779B9u;

// Word is unsigned, or a vector of them.
template <class Word>
VARATTN_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

VARATTN_INLINE unsigned row_word(unsigned long long seed, unsigned token, unsigned head) {
  return mix(mix(unsigned(seed) + token) + head * kStep);
}

VARATTN_INLINE unsigned key_word(unsigned long long seed, unsigned key) {
  return mix(unsigned(seed >> 32) + key * kStep);
}

template <class Word>
VARATTN_INLINE Word bits(Word row, unsigned key) {
  return mix(row ^ key) >> 1;
}

}  // namespace varattn::dropout
