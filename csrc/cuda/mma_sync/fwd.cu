// The forward kernel: a block walks the keys for one tile of rows, with an online softmax.
#include "bad_indices.cuh"
#include "mma_sync/softmax.cuh"

using namespace varattn;

extern "C" __global__ void __launch_bounds__(kParts * kThreads, 1)
    varattn_fwd(const Params p) {
  if (warp() == 0) check_indices<kForest, kCached>(p);
  Tile<Axis::queries> tile(p);
  if (tile.idle || tile.decodes(p)) return;
  const PendingLoad pending_q(tile.query_rows<kHeadSize>(p.q), tile.first, {0, tile.live});
  Pipeline<1> pipeline(tile.keys(p), tile.values(p), tile.walk);

  const Scoring scoring(p);
  Scoring::Row rows[kLaneRows];
  OnlineSoftmax softmax;
  VARATTN_UNROLLED(i, kLaneRows) {
    rows[i] = scoring.row(tile, tile.row(i), slope_of(p, tile, tile.row(i)));
    softmax.start(i, p.sinks ? p.sinks[tile.head_of(tile.row(i))] : -infinity(), scoring);
  }
  const auto q = pending_q.to_registers(pipeline.staging_buffer());

  for (;;) {
    softmax.add_keys(tile, pipeline, q, scoring, rows);
    if (!tile.next_relative(p)) break;
    pipeline.restart(tile.keys(p), tile.values(p), tile.walk);
  }

  VARATTN_UNROLLED(i, kLaneRows) {
    const int row = tile.row(i);
    const float sum = quad_sum(softmax.row_sum[i]);
    const bool empty = sum == 0 || row >= tile.live;
    softmax.out.finish_row(i, !empty, __fdividef(scoring.kept_scale(), sum));
    if (leads_quad() && row < tile.owned) store_stats(p, tile, row, empty, softmax.row_max[i], sum);
  }
  store_rows(tile.query_rows<kValueSize>(p.out), tile.first, tile.owned, softmax.out,
             pipeline.final_staging_buffer());
}
