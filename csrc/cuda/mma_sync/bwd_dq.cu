// The backward's first kernel: delta and dQ for one tile of rows.
//   delta = dO.O - dLSE    dP = dO V'    dS = P (dP - delta)    dQ = dS K
#include "mma_sync/pipeline.cuh"
#include "mma_sync/scores.cuh"

using namespace varattn;

extern "C" __global__ void __launch_bounds__(kParts * kThreads, 1)
    varattn_bwd_dq(const Params p) {
  Tile<Axis::queries> tile(p);
  if (tile.idle) return;
  // The other rows see no key. They get no gradient, whatever they hold.
  const Range seeing = tile.seeing_rows(p);
  const PendingLoad pending_q(tile.query_rows<kHeadSize>(p.q), tile.first, seeing);
  const PendingLoad pending_dout(tile.query_rows<kValueSize>(p.dout), tile.first, seeing);
  const PendingLoad pending_out(tile.query_rows<kValueSize>(p.out), tile.first, seeing);
  Pipeline pipeline(tile.key_rows<kHeadSize>(p.k), tile.key_rows<kValueSize>(p.v), tile.walk);

  const Scoring scoring(p);
  Scoring::Row rows[kLaneRows];
  Softmax softmax[kLaneRows];
  VARATTN_UNROLLED(i, kLaneRows) {
    const int row = tile.row(i);
    rows[i] = scoring.row(tile, row, slope_of(p, tile, row));
    softmax[i] = {0, infinity(), 0};
    if (row < tile.live) {
      softmax[i] = {p.row_max[tile.stat_index(p, row)], p.log_sum[tile.stat_index(p, row)],
                    p.dlse ? -p.dlse[tile.lse_index(p, row)] : 0.0f};
    }
  }
  const auto q = pending_q.to_registers(pipeline.staging_buffer());
  auto dout = pending_dout.to_registers(pipeline.staging_buffer());
  auto out = pending_out.to_registers(pipeline.staging_buffer());
  VARATTN_UNROLLED(i, kLaneRows) {
    Sums<8> dot;  // the least that partners exchange
    dot(0, 0) = row_dot(dout, out, i);
    add_partners(dot, i);
    const float delta = softmax[i].delta + dot(0, 0);
    softmax[i].delta = softmax[i].log_sum == infinity() ? 0.0f : delta;
    if (is_last_part() && leads_quad() && tile.row(i) < tile.owned) {
      p.delta[tile.stat_index(p, tile.row(i))] = softmax[i].delta;
    }
  }

  Sums<kHeadSize> dq;
  for (;;) {
    for (int first_key = tile.walk.begin; first_key < tile.walk.end; first_key += kStep) {
      pipeline.advance();
      if (!tile.sees(first_key)) continue;

      const auto key = [&](int j) { return tile.from_own_start(first_key + column_in_row(j)); };
      Sums<kStep> s = head_products<0>(q, pipeline.a()), softcap_derivative;
      VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) {
        softcap_derivative(i, j) = scoring.to_logit(s(i, j), rows[i], key(j));
      }
      Sums<kStep> dp = head_products<1>(dout, pipeline.b());
      tile.mask(s, first_key);
      VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) {
        const bool kept = scoring.kept(rows[i], key(j));
        const float probability = scoring.probability(s(i, j), softmax[i]);
        s(i, j) =
            scoring.gradient(probability * softcap_derivative(i, j), dp(i, j), kept, softmax[i]);
      }
      add_weighted(dq, s.rounded(), pipeline.a());
    }
    if (!tile.next_relative(p)) break;
    pipeline.restart(tile.key_rows<kHeadSize>(p.k), tile.key_rows<kValueSize>(p.v), tile.walk);
  }

  VARATTN_UNROLLED(i, kLaneRows) dq.finish_row(i, seeing.holds(tile.row(i)), p.scale);
  store_rows(tile.query_rows<kHeadSize>(p.dq), tile.first, tile.owned, dq,
             pipeline.final_staging_buffer());
}
