// The backward's second kernel: dK and dV for one tile of keys, summed over the group of heads.
//   dV = P' dO    dK = dS' Q
// It works on the transposed score matrix, with a key in each row and a query in each column, so
// P' and dS' come out of the products ready to be the left operands of the next.
// The grid's second axis splits the queries. Split i writes head i * Hkv + kv_head of a workspace.
#include "mma_sync/pipeline.cuh"
#include "mma_sync/scores.cuh"

using namespace varattn;

namespace {

using KeyTile = Tile<Axis::keys>;

// One query's softmax statistics, which one thread brings into shared memory for the whole block.
struct RowStats {
  Softmax softmax;
  float slope;

  static VARATTN_INLINE RowStats fetch(const Params& p, const KeyTile& tile, int first_row,
                                       int end) {
    const int row = first_row + thread();
    if (thread() >= kStep || row >= end) return {};
    const Offset at = tile.stat_index(p, row);
    return {{p.row_max[at], p.log_sum[at], p.delta[at]}, slope_of(p, tile, row)};
  }

  VARATTN_INLINE void store_to_shared(Shared stats) const {
    if (thread() >= kStep) return;
    ptx::store_shared(stats + thread() * sizeof(RowStats),
                      Chunk{__float_as_uint(softmax.row_max), __float_as_uint(softmax.log_sum),
                            __float_as_uint(softmax.delta), __float_as_uint(slope)});
  }

  static VARATTN_INLINE RowStats read(Shared stats, int column) {
    const Chunk c = ptx::load_shared(stats + column * sizeof(RowStats));
    return {{__uint_as_float(c.x), __uint_as_float(c.y), __uint_as_float(c.z)},
            __uint_as_float(c.w)};
  }
};

VARATTN_INLINE Range split_of(Range rows) {
  const int steps = (greater(rows.size(), 0) + kStep - 1) / kStep;
  const int share = (steps + gridDim.y - 1) / gridDim.y * kStep;
  const int begin = rows.begin + lesser(blockIdx.y * share, steps * kStep);
  return {begin, begin + lesser(share, rows.end - begin)};
}

template <int Width>
VARATTN_INLINE void store_gradient(const Params& p, const KeyTile& tile, const Rows& whole,
                                   const Rows& workspace, Sums<Width>& sums, float factor,
                                   Shared staging) {
  VARATTN_UNROLLED(i, kLaneRows) sums.finish_row(i, tile.row(i) < tile.live, factor);
  if (gridDim.y == 1) {
    store_rows(tile.key_rows<Width>(whole), tile.first, tile.owned, sums, staging);
  } else {
    const int head = blockIdx.y * p.kv_heads + tile.kv_head;
    store_rows(Matrix<Width, 1, float>(workspace, tile.first_key, head), tile.first, tile.owned,
               sums);
  }
}

template <bool kDk, bool kDv>
VARATTN_INLINE void compute_gradients(const Params& p) {
  KeyTile tile(p);
  if (tile.idle) return;
  Range walk = split_of(tile.walk);
  const PendingLoad pending_k(tile.key_rows<kHeadSize>(p.k), tile.first, {0, tile.live});
  const PendingLoad pending_v(tile.key_rows<kValueSize>(p.v), tile.first, {0, kDk * tile.live});
  Pipeline<kGroup, kStep * sizeof(RowStats)> pipeline(tile.query_rows<kHeadSize>(p.q),
                                                      tile.query_rows<kValueSize>(p.dout), walk);
  RowStats fetched = RowStats::fetch(p, tile, walk.begin, walk.end);
  const Scoring scoring(p);
  const auto k = pending_k.to_registers(pipeline.staging_buffer());
  const auto v = pending_v.to_registers(pipeline.staging_buffer());

  Sums<kHeadSize> dk;
  Sums<kValueSize> dv;
  for (;;) {
    for (int first_row = walk.begin; first_row < walk.end; first_row += kStep) {
      fetched.store_to_shared(pipeline.next_stats());
      pipeline.advance();
      fetched = RowStats::fetch(p, tile, first_row + kStep, walk.end);
      if (!tile.sees(first_row)) continue;

      const auto key = [&](int i) { return tile.from_own_start(tile.row(i)); };
      const auto stats_of = [&](int j) {
        return RowStats::read(pipeline.stats(), column_in_row(j));
      };
      const auto row = [&](int j) {
        return scoring.row(tile, first_row + column_in_row(j), kAlibi ? stats_of(j).slope : 0.0f);
      };
      Sums<kStep> s = head_products<0>(k, pipeline.a()), softcap_derivative;
      VARATTN_UNROLLED(j, s.kColumns) {
        const Scoring::Row its_row = row(j);
        VARATTN_UNROLLED(i, kLaneRows) {
          softcap_derivative(i, j) = scoring.to_logit(s(i, j), its_row, key(i));
        }
      }
      Sums<kStep> ds = kDk ? head_products<1>(v, pipeline.b()) : Sums<kStep>{};
      tile.mask(s, first_row);
      VARATTN_UNROLLED(j, s.kColumns) {
        const Softmax softmax = stats_of(j).softmax;
        const Scoring::Row its_row = scoring.row(tile, first_row + column_in_row(j), 0.0f);
        VARATTN_UNROLLED(i, kLaneRows) {
          const bool kept = scoring.kept(its_row, key(i));
          const float probability = scoring.probability(s(i, j), softmax);
          ds(i, j) =
              scoring.gradient(probability * softcap_derivative(i, j), ds(i, j), kept, softmax);
          s(i, j) = kept ? probability : 0.0f;
        }
      }
      if (kDv) add_weighted(dv, s.rounded(), pipeline.b());
      if (kDk) add_weighted(dk, ds.rounded(), pipeline.a());
    }
    if (!tile.next_relative(p)) break;
    walk = split_of(tile.walk);
    pipeline.restart(tile.query_rows<kHeadSize>(p.q), tile.query_rows<kValueSize>(p.dout), walk);
    fetched = RowStats::fetch(p, tile, walk.begin, walk.end);
  }

  const auto staging = [&] { return pipeline.final_staging_buffer(); };
  if (kDk) store_gradient(p, tile, p.dk, p.dk_sum, dk, p.scale, staging());
  if (kDv) store_gradient(p, tile, p.dv, p.dv_sum, dv, scoring.kept_scale(), staging());
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kParts * kThreads, 1)
    varattn_bwd_dkv(const Params p) {
  if (kParts == 1) return compute_gradients<true, true>(p);
  // With the partners' exchange, a warp has too few registers for both sums at once.
  compute_gradients<false, true>(p);
  __syncthreads();
  compute_gradients<true, false>(p);
}
