// The dropout generator of varattn/backends/dropout.py.
// A score element is kept if its random bits are at least Params::drop_below.
#pragma once

#include "params.h"

namespace varattn::dropout {

constexpr unsigned kStep = 0x9E3779B9u;

// The mix is in two parts. The first distributes over ^, so it is done once a row and once a key
// rather than once an element. Word is unsigned, or a vector of them.
VARATTN_INLINE unsigned begin_mix(unsigned x) { return x ^ x >> 16; }

template <class Word>
VARATTN_INLINE Word end_mix(Word x) {
  x *= 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

VARATTN_INLINE unsigned mix(unsigned x) { return end_mix(begin_mix(x)); }

VARATTN_INLINE unsigned row_word(unsigned long long seed, unsigned token, unsigned head) {
  return begin_mix(mix(mix(unsigned(seed) + token) + head * kStep));
}

VARATTN_INLINE unsigned key_word(unsigned long long seed, unsigned key) {
  return begin_mix(mix(unsigned(seed >> 32) + key * kStep));
}

template <class Word>
VARATTN_INLINE Word bits(Word row, unsigned key) {
  return end_mix(row ^ key) >> 1;
}

}  // namespace varattn::dropout
