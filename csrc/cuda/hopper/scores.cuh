// From q.k to masked logits and probabilities.
//
// Logits stay in the units of q.k. With c = scale * log2(e), a probability is
//   exp2((x - row_max) * c - log_sum) = exp2(x * c - offset),   offset = row_max * c + log_sum.
// The second form is one instruction less for each score, but it rounds the offset, which ruins a
// row whose maximum is huge. Such a row is shifted: its maximum is subtracted first, behind a
// branch, and left out of its offset. A row's bits do not depend on whether others take the branch.
#pragma once

#include "hopper/transfers.cuh"

namespace varattn {

// Below this, rounding the offset changes a probability by under 2^-16 of itself.
VARATTN_INLINE bool is_huge(const Arguments& a, float row_max) {
  return fabsf(row_max * a.to_log2) >= 256.0f;
}

VARATTN_INLINE bool in_any_lane(bool x) { return __any_sync(ptx::kAllLanes, x); }

// Under a softcap, turns each product into its logit's share of the cap, from -1 to 1.
VARATTN_INLINE void apply_softcap(const Arguments& a, Sums<kStep>& s) {
  if constexpr (kSoftcap) VARATTN_UNROLLED(e, kStep / 2) s.x[e] = tanhf(s.x[e] * a.over_cap);
}

// The product is never fused into a sum, so that both passes round it alike.
VARATTN_INLINE float logit_of(const Arguments& a, float x) {
  return kSoftcap ? __fmul_rn(x, a.cap) : x;
}

// One bit for each of a lane's columns that lies before this one.
VARATTN_INLINE unsigned columns_before(unsigned column) {
  const int count = column / 8 * 2 + clamp(column % 8 - column_in_row(0), 0, 2);
  return (1ull << count) - 1;
}

// Sets to -inf what the mask hides. Only a step on the mask's edge pays for it.
template <Axis kAxis>
VARATTN_INLINE void apply_mask(const Params& p, Sums<kStep>& s, StepNote step) {
  if (!(step.flags & StepNote::kOnEdge)) return;
  constexpr int kTokenRows = kAxis == Axis::queries ? kGroup : 1;
  constexpr int kTokenColumns = kGroup / kTokenRows;
  VARATTN_UNROLLED(i, kLaneRows) {
    const int token = unsigned(row_in_tile(i)) / kTokenRows;
    const Range seen =
        seen_by_any(p, kAxis, step.live, step.other_live, step.right, {token, token + 1});
    const unsigned visible = columns_before(seen.end * kTokenColumns) &
                             ~columns_before(lesser(seen.begin, seen.end) * kTokenColumns);
    VARATTN_UNROLLED(j, s.kColumns) {
      if (!(visible & 1u << j)) s(i, j) = -infinity();
    }
  }
}

// How the backward gets a score's probability. Under a softcap it shifts every row, in `weigh`.
struct Probabilities {
  const Arguments& a;

  VARATTN_INLINE float offset(float row_max, float log_sum) const {
    return kSoftcap || is_huge(a, row_max) ? log_sum : fmaf(row_max, a.to_log2, log_sum);
  }

  VARATTN_INLINE bool needs_shift(float row_max) const { return !kSoftcap && is_huge(a, row_max); }

  VARATTN_INLINE void shift(float& x, float row_max) const {
    if (needs_shift(row_max)) x = below(x, row_max);
  }

  // Returns the probability, and leaves in x its product with the softcap's derivative.
  VARATTN_INLINE float weigh(float& x, float row_max, float offset) const {
    const float shifted = kSoftcap ? below(logit_of(a, x), row_max) : x;
    const float probability = ptx::exp2(fmaf(shifted, a.to_log2, -offset));
    x = kSoftcap ? probability * fmaxf(1 - x * x, 0.0f) : probability;  // a masked x is -inf
    return probability;
  }

 private:
  // Another tile shape may round q.k differently, and one ulp of a huge logit would overflow exp2.
  static VARATTN_INLINE float below(float x, float row_max) { return fminf(x - row_max, 0.0f); }
};

}  // namespace varattn
