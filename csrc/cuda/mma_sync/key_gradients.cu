// The backward's second kernel: dK and dV for one tile of keys, summed over the group of heads.
//   dV = P' dO    dK = dS' Q
// Its lines are keys, so P' and dS' come out of the products ready to be their left sides.
// The grid's second axis splits the rows into parts. Part i sums into head i * Hkv + kv_head.
#include "pipeline.cuh"
#include "scores.cuh"

using namespace varattn;

namespace {

using KeyTile = Tile<Lines::keys>;

// One row's statistics, which one thread brings into shared memory for the whole block.
struct Note {
  Softmax softmax;
  float slope;

  static VARATTN_INLINE Note fetch(const Params& p, const KeyTile& tile, int first_row, int end) {
    const int row = first_row + threadIdx.x;
    if (threadIdx.x >= kStep || row >= end) return {};
    const Offset at = tile.stat_index(p, row);
    return {{p.row_max[at], p.log_sum[at], p.delta[at]}, slope_of(p, tile, row)};
  }

  VARATTN_INLINE void post(Shared notes) const {
    if (threadIdx.x >= kStep) return;
    ptx::store_shared(notes + threadIdx.x * sizeof(Note),
                      Chunk{__float_as_uint(softmax.top), __float_as_uint(softmax.log_sum),
                            __float_as_uint(softmax.delta), __float_as_uint(slope)});
  }

  static VARATTN_INLINE Note read(Shared notes, int cell) {
    const Chunk c = ptx::load_shared(notes + cell * sizeof(Note));
    return {{__uint_as_float(c.x), __uint_as_float(c.y), __uint_as_float(c.z)},
            __uint_as_float(c.w)};
  }
};

VARATTN_INLINE Range part_of(Range rows) {
  const int steps = (greater(rows.size(), 0) + kStep - 1) / kStep;
  const int share = (steps + gridDim.y - 1) / gridDim.y * kStep;
  const int begin = rows.begin + lesser(blockIdx.y * share, steps * kStep);
  return {begin, begin + lesser(share, rows.end - begin)};
}

template <int Width>
VARATTN_INLINE void store_gradient(const Params& p, const KeyTile& tile, const Rows& whole,
                                   const Rows& parts, Sums<Width>& sums, float factor,
                                   Shared porch) {
  VARATTN_UNROLLED(i, kLaneLines) sums.finish_line(i, tile.line(i) < tile.live, factor);
  if (gridDim.y == 1) {
    store_lines(tile.key_rows<Width>(whole), tile.first, tile.owned, sums, porch);
  } else {
    const int head = blockIdx.y * p.kv_heads + tile.kv_head;
    store_lines(Matrix<Width, 1, float>(parts, tile.first_key, head), tile.first, tile.owned, sums);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1) key_gradients(const Params p) {
  const KeyTile tile(p);
  if (tile.idle) return;
  const Range walk = part_of(tile.walk);
  const Arriving arriving_k(tile.key_rows<kHeadSize>(p.k), tile.first, {0, tile.live});
  const Arriving arriving_v(tile.key_rows<kValueSize>(p.v), tile.first, {0, tile.live});
  Pipeline<kGroup, kStep * sizeof(Note)> pipeline(tile.query_rows<kHeadSize>(p.q),
                                                  tile.query_rows<kValueSize>(p.dout), walk);
  Note next_note = Note::fetch(p, tile, walk.begin, walk.end);
  const Scoring scoring(p);
  const auto k = arriving_k.through(pipeline.porch_before());
  const auto v = arriving_v.through(pipeline.porch_before());

  Sums<kHeadSize> dk;
  Sums<kValueSize> dv;
  for (int first_row = walk.begin; first_row < walk.end; first_row += kStep) {
    next_note.post(pipeline.next_notes());
    pipeline.advance();
    next_note = Note::fetch(p, tile, first_row + kStep, walk.end);
    if (!tile.sees(first_row)) continue;

    const auto note = [&](int j) { return Note::read(pipeline.notes(), cell_in_line(j)); };
    const auto row = [&](int j) {
      return scoring.row(tile, first_row + cell_in_line(j), kAlibi ? note(j).slope : 0.0f);
    };
    Sums<kStep> s = row_products(k, pipeline.a()), bend;
    VARATTN_UNROLLED(j, s.kCells) {
      const Scoring::Row its_row = row(j);
      VARATTN_UNROLLED(i, kLaneLines) bend(i, j) = scoring.to_logit(s(i, j), its_row, tile.line(i));
    }
    Sums<kStep> ds = row_products(v, pipeline.b());
    tile.mask(s, first_row);
    VARATTN_UNROLLED(j, s.kCells) {
      const Softmax softmax = note(j).softmax;
      const Scoring::Row its_row = scoring.row(tile, first_row + cell_in_line(j), 0.0f);
      VARATTN_UNROLLED(i, kLaneLines) {
        const bool kept = scoring.kept(its_row, tile.line(i));
        const float probability = scoring.probability(s(i, j), softmax);
        ds(i, j) = scoring.gradient(probability * bend(i, j), ds(i, j), kept, softmax);
        s(i, j) = kept ? probability : 0.0f;
      }
    }
    add_weighted(dv, s.rounded(), pipeline.b());
    add_weighted(dk, ds.rounded(), pipeline.a());
  }

  store_gradient(p, tile, p.dk, p.dk_sum, dk, p.scale, pipeline.porch_after());
  store_gradient(p, tile, p.dv, p.dv_sum, dv, scoring.kept_scale(), pipeline.porch_after());
}
