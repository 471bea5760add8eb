// Products in bfloat16. A lane then holds a pair of numbers, which are neighbours along the axis
// that the product sums over, so one instruction takes two of its steps.
#pragma once

#include "vec.h"

namespace varattn::VARATTN_ISA {

// Only the build that has the instruction, and the one that models it, compile such products.
#if defined(VARATTN_HAS_PAIRS) || defined(VARATTN_MODELS_PAIRS)
constexpr bool kMayPair = true;
#else
constexpr bool kMayPair = false;
#endif

// c + a[1] b[1] + a[0] b[0] in each lane, summed in float32 and in that order.
VARATTN_INLINE Vec fma_of_pairs(Vec a, Vec b, Vec c) {
#if defined(VARATTN_HAS_PAIRS)
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#else  // a model of that instruction, so that any machine can test the rest
  c = fma(Vec(Bits(a) & 0xFFFF0000u), Vec(Bits(b) & 0xFFFF0000u), c);
  return fma(Vec(Bits(a) << 16), Vec(Bits(b) << 16), c);
#endif
}

// The pairs that hold these numbers.
VARATTN_INLINE Range pairs_of(Range range) { return {range.begin / 2, (range.end + 1) / 2}; }

// The functions below narrow float32 to bfloat16, and may do so in place. `kExact` says that the
// numbers came from bfloat16, and need no rounding.
template <bool kExact>
VARATTN_INLINE Bits high_halves(const float* from) {
  return kExact ? load<Bits>(from) : rounded_to_bfloat16(load(from));
}

// Row i of `to` pairs the rows 2i and 2i + 1. A row outside `rows` counts as zeros.
template <bool kExact>
VARATTN_INLINE void pair_rows(const float* from, float* to, int pitch, Range rows, int floats) {
  if (rows.empty()) return;
  for (int i = rows.begin / 2; 2 * i < rows.end; ++i) {
    for (int d = 0; d < floats; d += kLanes) {
      const auto row = [&](int r) {
        return rows.holds(r) ? high_halves<kExact>(from + r * pitch + d) : Bits{};
      };
      store(to + i * pitch + d, row(2 * i) >> 16 | (row(2 * i + 1) & 0xFFFF0000u));
    }
  }
}

// In each of these rows, column i pairs the columns 2i and 2i + 1.
template <bool kExact>
VARATTN_INLINE void pair_columns(float* matrix, int pitch, Range rows, Range columns) {
  for (int r = rows.begin; r < rows.end; ++r) {
    for (int d = columns.begin; d < columns.end; d += kLanes) {
      const Bits wide = high_halves<kExact>(matrix + r * pitch + d);
      store(matrix + r * pitch + d / 2, __builtin_convertvector(wide >> 16, Halves));
    }
  }
}

}  // namespace varattn::VARATTN_ISA
