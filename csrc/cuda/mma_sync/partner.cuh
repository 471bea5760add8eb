// Where a block has two parts, a warp's product over a head is half of the sum. Its partner, the
// warp with the same rows in the other part, has the rest.
#pragma once

#include "mma_sync/fragments.cuh"

namespace varattn {

constexpr int kBoxBytes = kWarpRows * kStep * sizeof(float);

VARATTN_INLINE Shared partners_boxes() {
  __shared__ __align__(16) char boxes[kParts * kWarps * kBoxBytes];
  return __cvta_generic_to_shared(boxes);
}

// Each partner writes its half to a box in shared memory, and reads the other's. Both then have the
// same bits. Until the block's next barrier, a warp may write only to the box that it last read, so
// the two swap boxes at each turn.
template <int Width>
VARATTN_INLINE void add_partners(Sums<Width>& sums, int turn) {
  if constexpr (kParts > 1) {
    constexpr int kChunks = kWarpRows / 16 * (Width / 8);
    static_assert(Width <= kStep, "a box holds one step's scores");
    static_assert((kWarps & (kWarps - 1)) == 0, "partners' numbers differ in one bit");
    const unsigned own = ptx::pinned(threadIdx.x / kWarpSize);
    const auto place = [&](bool partners, int n) {
      const unsigned box = own ^ (partners != turn % 2) * kWarps;
      return partners_boxes() + box * kBoxBytes + (n * kWarpSize + lane()) * sizeof(Chunk);
    };
    VARATTN_UNROLLED(n, kChunks) {
      const auto& x = sums.parts[n / (Width / 8)][n % (Width / 8)];
      ptx::store_shared(place(false, n), Chunk{__float_as_uint(x[0]), __float_as_uint(x[1]),
                                                __float_as_uint(x[2]), __float_as_uint(x[3])});
    }
    ptx::meet_in_pairs(1 + own % kWarps);
    VARATTN_UNROLLED(n, kChunks) {
      auto& x = sums.parts[n / (Width / 8)][n % (Width / 8)];
      const Chunk theirs = ptx::load_shared(place(true, n));
      x[0] += __uint_as_float(theirs.x), x[1] += __uint_as_float(theirs.y);
      x[2] += __uint_as_float(theirs.z), x[3] += __uint_as_float(theirs.w);
    }
  }
}

// `row_products` over the whole head. A step's first has turn 0, and its second turn 1.
template <int Turn, int Width>
VARATTN_INLINE Sums<kStep> head_products(const Operand<Width>& a, StepTile<Width> b) {
  Sums<kStep> sums = row_products(a, b);
  add_partners(sums, Turn);
  return sums;
}

}  // namespace varattn
