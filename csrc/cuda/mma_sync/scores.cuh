// From q.k to logits, probabilities and dropout, for one score element.
// Logits stay in the units of q.k, and a row's maximum is subtracted before they are scaled: the
// compiler would fuse x * c - m into an FMA whose rounding overflows exp2 when logits are huge.
#pragma once

#include "dropout.h"
#include "mma_sync/schedule.cuh"

namespace varattn {

template <class AnyTile>
VARATTN_INLINE float slope_of(const Params& p, const AnyTile& tile, int row) {
  if (!kAlibi || row >= tile.band.queries * kGroup) return 0;
  return p.slopes[tile.sequence * p.slopes_stride + tile.head_of(row)];
}

// What the backward knows of a row's softmax.
struct Softmax {
  float row_max, log_sum, delta;
};

// Turns the products of a tile into logits. What a variant does not use costs nothing.
class Scoring {
  const Params& p;
  const float to_log2, over_cap, cap;
  const unsigned long long seed;

 public:
  struct Row {
    int position;
    float slope;
    unsigned dropout_word;
  };

  VARATTN_INLINE explicit Scoring(const Params& p)
      : p(p),
        to_log2(p.scale * kLog2E),
        over_cap(p.scale / p.softcap),
        cap(p.softcap / p.scale),
        seed(kDropout ? *p.seed : 0) {}

  template <class AnyTile>
  VARATTN_INLINE Row row(const AnyTile& tile, int r, float slope) const {
    const int query = tile.query_of(r);
    return {tile.from_own_start(tile.band.position(query)), slope,
            dropout::row_word(seed, tile.first_query + query, tile.head_of(r))};
  }

  // Applies softcap and ALiBi to the product x in place, and returns the softcap's derivative.
  VARATTN_INLINE float to_logit(float& x, Row row, int key) const {
    float softcap_derivative = 1;
    if (kSoftcap) {
      const float t = tanhf(x * over_cap);
      x = t * cap, softcap_derivative = 1 - t * t;
    }
    if (kAlibi) x = fmaf(-row.slope, fabsf(float(row.position - key)), x);
    return softcap_derivative;
  }

  VARATTN_INLINE float weight(float x, float row_max) const {
    return ptx::exp2((x - row_max) * to_log2);
  }

  // Another tile shape may round q.k differently, and one ulp of a huge logit would overflow exp2.
  VARATTN_INLINE float probability(float x, Softmax softmax) const {
    return ptx::exp2(fminf(x - softmax.row_max, 0.0f) * to_log2 - softmax.log_sum);
  }

  VARATTN_INLINE bool kept(Row row, int key) const {
    return !kDropout ||
           dropout::bits(row.dropout_word, dropout::key_word(seed, key)) >= p.drop_below;
  }

  VARATTN_INLINE float kept_scale() const { return kDropout ? p.kept_scale : 1.0f; }

  // dS = P (dP - delta), not yet multiplied by the softmax scale.
  VARATTN_INLINE float gradient(float probability, float dp, bool is_kept, Softmax softmax) const {
    return probability * ((is_kept ? dp * kept_scale() : 0.0f) - softmax.delta);
  }
};

}  // namespace varattn
