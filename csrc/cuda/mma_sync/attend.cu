// The forward kernel: a block walks the keys for one tile of rows, with an online softmax.
#include "pipeline.cuh"
#include "scores.cuh"

using namespace varattn;

extern "C" __global__ void __launch_bounds__(kThreads, 1) attend(const Params p) {
  const Tile<Lines::rows> tile(p);
  if (tile.idle) return;
  const Arriving arriving_q(tile.query_rows<kHeadSize>(p.q), tile.first, {0, tile.live});
  Pipeline pipeline(tile.key_rows<kHeadSize>(p.k), tile.key_rows<kValueSize>(p.v), tile.walk);

  // A sink is the softmax's first term. A finite maximum keeps -inf minus it from being NaN.
  const Scoring scoring(p);
  Scoring::Row rows[kLaneLines];
  float top[kLaneLines], total[kLaneLines];  // each lane of a quad has a part of the total
  VARATTN_UNROLLED(i, kLaneLines) {
    rows[i] = scoring.row(tile, tile.line(i), slope_of(p, tile, tile.line(i)));
    const float sink = p.sinks ? p.sinks[tile.head_of(tile.line(i))] : -infinity();
    top[i] = fmaxf(sink, -3e38f);
    total[i] = leads_quad() ? scoring.weight(sink, top[i]) : 0.0f;
  }
  const auto q = arriving_q.through(pipeline.porch_before());

  Sums<kValueSize> out;
  for (int first_key = tile.walk.begin; first_key < tile.walk.end; first_key += kStep) {
    pipeline.advance();
    if (!tile.sees(first_key)) continue;

    Sums<kStep> s = row_products(q, pipeline.a());
    VARATTN_UNROLLED(i, kLaneLines) VARATTN_UNROLLED(j, s.kCells) {
      scoring.to_logit(s(i, j), rows[i], first_key + cell_in_line(j));
    }
    tile.mask(s, first_key);
    VARATTN_UNROLLED(i, kLaneLines) {
      float highest = top[i];
      VARATTN_UNROLLED(j, s.kCells) highest = fmaxf(highest, s(i, j));
      highest = quad_max(highest);
      const float shrink = scoring.weight(top[i], highest);
      top[i] = highest, total[i] *= shrink;
      VARATTN_UNROLLED(j, out.kCells) out(i, j) *= shrink;
      VARATTN_UNROLLED(j, s.kCells) {
        const float weight = scoring.weight(s(i, j), highest);
        total[i] += weight;
        s(i, j) = scoring.kept(rows[i], first_key + cell_in_line(j)) ? weight : 0.0f;
      }
    }
    add_weighted(out, s.rounded(), pipeline.b());
  }

  VARATTN_UNROLLED(i, kLaneLines) {
    const int row = tile.line(i);
    const float sum = quad_sum(total[i]), log_sum = __log2f(sum);
    const bool empty = sum == 0 || row >= tile.live;
    out.finish_line(i, !empty, __fdividef(scoring.kept_scale(), sum));
    if (leads_quad() && row < tile.owned) {
      p.lse[tile.lse_index(p, row)] = empty ? -infinity() : top[i] * p.scale + log_sum * kLn2;
      p.row_max[tile.stat_index(p, row)] = empty ? 0.0f : top[i];
      p.log_sum[tile.stat_index(p, row)] = empty ? infinity() : log_sum;
    }
  }
  store_lines(tile.query_rows<kValueSize>(p.out), tile.first, tile.owned, out,
              pipeline.porch_after());
}
