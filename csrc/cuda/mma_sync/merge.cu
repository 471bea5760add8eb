// Merges the splits of decode.cu in order. A warp takes one head of one sequence, a row at a time,
// and each of its lanes takes four columns.
#include "mma_sync/decoding.cuh"
#include "mma_sync/softmax.cuh"

using namespace varattn;

extern "C" __global__ void __launch_bounds__(kParts * kThreads, 1)
    varattn_merge(const Params p) {
  static_assert(kThreads == kWarpSize && kValueSize <= 4 * kWarpSize, "a warp covers its part");
  const Tile<Axis::queries> tile(p, blockIdx.x / p.kv_heads, blockIdx.x % p.kv_heads, 0);
  const int column = 4 * lane();
  if (!tile.decodes(p) || column >= kValueSize) return;
  const Partials partials(p, tile.sequence, tile.kv_head, tile.band);
  const int splits = Splits(tile.band, p.most_splits).count;
  const Scoring scoring(p);

  for (int row = blockIdx.y; row < tile.owned; row += kGroup) {
    const float sink = p.sinks ? p.sinks[tile.head_of(row)] : -infinity();
    float row_max = fmaxf(sink, kLowest), row_sum = scoring.weight(sink, row_max);
    float4 out = {};
#pragma unroll 8
    for (int split = 0; split < (row < tile.live ? splits : 0); ++split) {
      const float* const partial = partials.of_split(split).at(row, 0);
      const float2 stats = *reinterpret_cast<const float2*>(partial + (kParts - part()) * kValueSize);
      const float4 x = *reinterpret_cast<const float4*>(partial + column);
      const float new_max = fmaxf(row_max, stats.x);
      const float rescale = scoring.weight(row_max, new_max);
      const float weight = scoring.weight(stats.x, new_max);
      const auto added = [&](float sum, float term) { return fmaf(sum, rescale, term * weight); };
      row_max = new_max, row_sum = added(row_sum, stats.y);
      out = {added(out.x, x.x), added(out.y, x.y), added(out.z, x.z), added(out.w, x.w)};
    }

    const bool empty = row_sum == 0 || row >= tile.live;
    const float factor = __fdividef(1.0f, row_sum);
    const uint2 rounded = {ptx::pack(out.x * factor, out.y * factor),
                           ptx::pack(out.z * factor, out.w * factor)};
    void* const to = tile.query_rows<kValueSize>(p.out).at(row, column);
    *static_cast<uint2*>(to) = empty ? uint2{} : rounded;
    if (lane() == 0) store_stats(p, tile, row, empty, row_max, row_sum);
  }
}
