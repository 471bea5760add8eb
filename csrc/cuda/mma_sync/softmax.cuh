// The online softmax of a warp's rows, which the forward and decoding share.
#pragma once

#include "mma_sync/pipeline.cuh"
#include "mma_sync/scores.cuh"

namespace varattn {

// A maximum starts here. Being finite keeps -inf minus it from being NaN.
constexpr float kLowest = -3e38f;

struct OnlineSoftmax {
  Sums<kValueSize> out;
  float row_max[kLaneRows], row_sum[kLaneRows];  // each lane of a quad holds a part of the sum

  // A sink is the first term of row i. It is -inf where there is none.
  VARATTN_INLINE void start(int i, float sink, const Scoring& scoring) {
    row_max[i] = fmaxf(sink, kLowest);
    row_sum[i] = leads_quad() ? scoring.weight(sink, row_max[i]) : 0.0f;
  }

  // Takes in the keys of the tile's walk, which the pipeline must have started on.
  VARATTN_INLINE void add_keys(const Tile<Axis::queries>& tile, Pipeline<1>& pipeline,
                               const Operand<kHeadSize>& q, const Scoring& scoring,
                               const Scoring::Row (&rows)[kLaneRows]) {
    for (int first_key = tile.walk.begin; first_key < tile.walk.end; first_key += kStep) {
      pipeline.advance();
      if (!tile.sees(first_key)) continue;

      const auto key = [&](int j) { return tile.from_own_start(first_key + column_in_row(j)); };
      Sums<kStep> s = head_products<0>(q, pipeline.a());
      VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) {
        scoring.to_logit(s(i, j), rows[i], key(j));
      }
      tile.mask(s, first_key);
      VARATTN_UNROLLED(i, kLaneRows) {
        float new_max = row_max[i];
        VARATTN_UNROLLED(j, s.kColumns) new_max = fmaxf(new_max, s(i, j));
        new_max = quad_max(new_max);
        const float rescale = scoring.weight(row_max[i], new_max);
        row_max[i] = new_max, row_sum[i] *= rescale;
        VARATTN_UNROLLED(j, out.kColumns) out(i, j) *= rescale;
        VARATTN_UNROLLED(j, s.kColumns) {
          const float weight = scoring.weight(s(i, j), new_max);
          row_sum[i] += weight;
          s(i, j) = scoring.kept(rows[i], key(j)) ? weight : 0.0f;
        }
      }
      add_weighted(out, s.rounded(), pipeline.b());
    }
  }
};

VARATTN_INLINE void store_stats(const Params& p, const Tile<Axis::queries>& tile, int row,
                                bool empty, float row_max, float row_sum) {
  if (!is_last_part()) return;
  const float log_sum = __log2f(row_sum);
  p.lse[tile.lse_index(p, row)] = empty ? -infinity() : row_max * p.scale + log_sum * kLn2;
  p.row_max[tile.stat_index(p, row)] = empty ? 0.0f : row_max;
  p.log_sum[tile.stat_index(p, row)] = empty ? infinity() : log_sum;
}

}  // namespace varattn
