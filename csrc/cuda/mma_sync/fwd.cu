// The forward kernel: a block walks the keys for one tile of rows, with an online softmax.
#include "mma_sync/pipeline.cuh"
#include "mma_sync/scores.cuh"

using namespace varattn;

extern "C" __global__ void __launch_bounds__(kThreads, 1) varattn_fwd(const Params p) {
  Tile<Axis::queries> tile(p);
  if (tile.idle) return;
  const PendingLoad pending_q(tile.query_rows<kHeadSize>(p.q), tile.first, {0, tile.live});
  Pipeline pipeline(tile.key_rows<kHeadSize>(p.k), tile.key_rows<kValueSize>(p.v), tile.walk);

  // A sink is the softmax's first term. A finite maximum keeps -inf minus it from being NaN.
  const Scoring scoring(p);
  Scoring::Row rows[kLaneRows];
  float row_max[kLaneRows], row_sum[kLaneRows];  // each lane of a quad holds a part of the sum
  VARATTN_UNROLLED(i, kLaneRows) {
    rows[i] = scoring.row(tile, tile.row(i), slope_of(p, tile, tile.row(i)));
    const float sink = p.sinks ? p.sinks[tile.head_of(tile.row(i))] : -infinity();
    row_max[i] = fmaxf(sink, -3e38f);
    row_sum[i] = leads_quad() ? scoring.weight(sink, row_max[i]) : 0.0f;
  }
  const auto q = pending_q.to_registers(pipeline.staging_buffer());

  Sums<kValueSize> out;
  for (;;) {
    for (int first_key = tile.walk.begin; first_key < tile.walk.end; first_key += kStep) {
      pipeline.advance();
      if (!tile.sees(first_key)) continue;

      const auto key = [&](int j) { return tile.from_own_start(first_key + column_in_row(j)); };
      Sums<kStep> s = row_products(q, pipeline.a());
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
    if (!tile.next_relative(p)) break;
    pipeline.restart(tile.key_rows<kHeadSize>(p.k), tile.key_rows<kValueSize>(p.v), tile.walk);
  }

  VARATTN_UNROLLED(i, kLaneRows) {
    const int row = tile.row(i);
    const float sum = quad_sum(row_sum[i]), log_sum = __log2f(sum);
    const bool empty = sum == 0 || row >= tile.live;
    out.finish_row(i, !empty, __fdividef(scoring.kept_scale(), sum));
    if (leads_quad() && row < tile.owned) {
      p.lse[tile.lse_index(p, row)] = empty ? -infinity() : row_max[i] * p.scale + log_sum * kLn2;
      p.row_max[tile.stat_index(p, row)] = empty ? 0.0f : row_max[i];
      p.log_sum[tile.stat_index(p, row)] = empty ? infinity() : log_sum;
    }
  }
  store_rows(tile.query_rows<kValueSize>(p.out), tile.first, tile.owned, out,
              pipeline.final_staging_buffer());
}
