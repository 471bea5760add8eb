// Decoding: a block is one warp, and takes 16 rows of a sequence against some of its splits.
#include "mma_sync/decoding.cuh"
#include "mma_sync/softmax.cuh"

using namespace varattn;

extern "C" __global__ void __launch_bounds__(kParts * kThreads, 1)
    varattn_decode(const Params p) {
  static_assert(kBlockRows == 16, "the launcher and Partials count on it");
  const int number = blockIdx.x / kDecodeTiles;
  Tile<Axis::queries> tile(p, number / p.kv_heads, number % p.kv_heads,
                           blockIdx.x % kDecodeTiles * kBlockRows);
  const Splits splits(tile.band, p.most_splits);
  int split = blockIdx.y;
  if (!tile.decodes(p) || split >= splits.count) return;
  const PendingLoad pending_q(tile.query_rows<kHeadSize>(p.q), tile.first, {0, tile.live});
  tile.walk = splits[split];
  Pipeline<1> pipeline(tile.keys(p), tile.values(p), tile.walk);

  const Scoring scoring(p);
  Scoring::Row rows[kLaneRows];
  VARATTN_UNROLLED(i, kLaneRows) {
    rows[i] = scoring.row(tile, tile.row(i), slope_of(p, tile, tile.row(i)));
  }
  const auto q = pending_q.to_registers(pipeline.staging_buffer());

  for (const Partials partials(p, tile.sequence, tile.kv_head, tile.band);;) {
    OnlineSoftmax softmax;
    VARATTN_UNROLLED(i, kLaneRows) softmax.start(i, -infinity(), scoring);
    softmax.add_keys(tile, pipeline, q, scoring, rows);

    const auto results = partials.of_split(split);
    store_rows(results, tile.first, tile.live, softmax.out);
    VARATTN_UNROLLED(i, kLaneRows) {
      const float2 stats = {softmax.row_max[i], quad_sum(softmax.row_sum[i])};
      if (is_last_part() && leads_quad() && tile.row(i) < tile.live) {
        *reinterpret_cast<float2*>(results.at(tile.row(i), kValueSize)) = stats;
      }
    }
    if ((split += gridDim.y) >= splits.count) break;
    tile.walk = splits[split];
    pipeline.restart(tile.keys(p), tile.values(p), tile.walk);
  }
}
