// The backward's second kernel: each consumer walks the query tiles for 64 keys. Its scores are
// transposed, so a row is a key and a column is a query.
//   dV = P' dO    dK = dS' Q
#include "hopper/block.cuh"
#include "hopper/scores.cuh"

using namespace varattn;

// The largest heads do not fit a consumer's registers. Both consumers then take the same keys, and
// each sums half of the columns of dK and dV.
constexpr int kKeyTiles = kItemTokens / kRows;
constexpr int kOwnColumns = kHeadSize * kKeyTiles / kConsumers;
static_assert(kStep == kRows && !kInRegisters);

// The statistics of a step's queries, in shared memory.
struct ColumnStatistics {
  enum Array { kRowMax, kOffset, kDelta, kArrays };
  const Arguments& a;
  Stage stage;

  VARATTN_INLINE void load(int kv_head, Range tokens) const {
    load_statistic(start(kRowMax), a.p.row_max, a.p, kv_head, tokens);
    load_statistic(start(kOffset), a.offset, a.p, kv_head, tokens);
    load_statistic(start(kDelta), a.p.delta, a.p, kv_head, tokens);
    stage.filled().expect_copies();
  }

  // Whether any of the step's queries must be shifted. Each lane looks at two.
  VARATTN_INLINE bool any_shifted() const {
    const Probabilities how = {a};
    const auto row_max = ptx::load_two_floats(start(kRowMax) + lane() * 2 * sizeof(float));
    return in_any_lane(how.needs_shift(row_max.x[0]) | how.needs_shift(row_max.x[1]));
  }

  // Returns P, and leaves in s its product with the softcap's derivative.
  VARATTN_INLINE Operand<kStep> to_probabilities(Sums<kStep>& s, StepNote step,
                                                 bool shifted) const {
    const Probabilities how = {a};
    apply_softcap(a, s);
    if (shifted) {
      VARATTN_UNROLLED(n, kPairs) {
        const ptx::TwoFloats row_max = pair(kRowMax, n);
        VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, 2) {
          how.shift(s(i, 2 * n + j), row_max.x[j]);
        }
      }
    }
    apply_mask<Axis::keys>(a.p, s, step);
    Operand<kStep> probabilities;
    VARATTN_UNROLLED(n, kPairs) {
      const ptx::TwoFloats row_max = kSoftcap ? pair(kRowMax, n) : ptx::TwoFloats{};
      const ptx::TwoFloats offset = pair(kOffset, n);
      VARATTN_UNROLLED(i, kLaneRows) {
        probabilities.pair(i, n) = ptx::pack(how.weigh(s(i, 2 * n), row_max.x[0], offset.x[0]),
                                             how.weigh(s(i, 2 * n + 1), row_max.x[1], offset.x[1]));
      }
    }
    return probabilities;
  }

  // dS, not yet multiplied by the softmax scale.
  VARATTN_INLINE Operand<kStep> gradients(Sums<kStep>& s, Sums<kStep>& dp) const {
    VARATTN_UNROLLED(n, kPairs) {
      const ptx::TwoFloats delta = pair(kDelta, n);
      VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, 2) {
        s(i, 2 * n + j) *= dp(i, 2 * n + j) - delta.x[j];
      }
    }
    return s.rounded();
  }

 private:
  static constexpr int kPairs = Operand<kStep>::kPairs;

  VARATTN_INLINE Shared start(Array array) const {
    return stage.statistics() + array * kStatisticBytes;
  }

  // The values for this lane's columns 2 n and 2 n + 1.
  VARATTN_INLINE ptx::TwoFloats pair(Array array, int n) const {
    return ptx::load_two_floats(start(array) + column_in_row(2 * n) * sizeof(float));
  }
};

// An item's stage holds K and V, and then dK and dV. A step's holds Q, dO and their statistics.
struct KeyGradients : Rings<2 * kKeyTiles * RowTile::kBytes, 0, 2 * StepTile::kBytes,
                            ColumnStatistics::kArrays * kStatisticBytes> {
  static constexpr Axis kAxis = Axis::keys;

  static VARATTN_INLINE RowTile k_tile(Stage stage, int n) { return RowTile{stage.tiles} + 2 * n; }

  // TMA never writes a query tile's spare rows, and the products sum over them.
  static VARATTN_INLINE void clear_steps() {
    const Shared first = Steps::stage(0).tiles, end = Steps::stage(Steps::kStages).tiles;
    for (Shared at = first + threadIdx.x * 16; at < end; at += kThreads * 16) {
      ptx::store_shared(at, Chunk{});
    }
  }

  static VARATTN_INLINE void load(const Arguments& a, const Item<kAxis>& item, Stage stage,
                                  Steps& steps) {
    const ItemNote& note = item.note;
    stage.fill(2 * kKeyTiles * RowTile::kBytes, [&] {
      VARATTN_UNROLLED(n, kKeyTiles) {
        const Range tokens = {note.first + n * kRows, note.live_end};
        load_tile(k_tile(stage, n), a.k, note.kv_head, tokens, stage);
        load_tile(k_tile(stage, n) + 1, a.v, note.kv_head, tokens, stage);
      }
    });
    item.for_each_step([&](const Step& step) {
      const Stage to = steps.claim();
      to.write(step.note);
      ColumnStatistics{a, to}.load(note.kv_head, step.tokens);
      to.fill(2 * kQueryTileBytes, [&] {
        load_tile(StepTile{to.tiles}, a.q, note.kv_head * kGroup, step.tokens, to);
        load_tile(StepTile{to.tiles} + 1, a.dout, note.kv_head * kGroup, step.tokens, to);
      });
    });
  }

  static VARATTN_INLINE void compute(const Arguments& a, Consumer me, const ItemNote& item,
                                     Stage stage, Steps& steps) {
    const int my_tile = me.index % kKeyTiles, my_column = me.index / kKeyTiles * kOwnColumns;
    const RowTile k = k_tile(stage, my_tile), v = k + 1;
    Sums<kOwnColumns> dk = {}, dv = {};
    for (bool more = item.has_steps; more;) {
      const Stage now = steps.take();
      const StepNote step = now.step_note(me.index);
      me.take_turn();
      if (step.flags & StepNote::kAllHidden) {
        me.pass_turn();
      } else {
        const StepTile q = {now.tiles}, dout = q + 1;
        const ColumnStatistics columns = {a, now};
        Sums<kStep> s, dp;
        begin_products();
        issue_row_products(s, k, q);
        issue_row_products(dp, v, dout);
        me.pass_turn();
        const bool shifted = !kSoftcap && columns.any_shifted();
        await_products<1>(s);
        Operand<kStep> probabilities = columns.to_probabilities(s, step, shifted);
        now.finish_arithmetic_on(probabilities);
        await_products<0>(dp);

        begin_products(dv);
        issue_weighted_sum(dv, probabilities, dout.from_column(my_column));
        Operand<kStep> ds = columns.gradients(s, dp);
        begin_products(dk, ds);
        issue_weighted_sum(dk, ds, q.from_column(my_column));
        await_products<0>(dk, dv, probabilities, ds);
      }
      now.release();
      more = !(step.flags & StepNote::kLast);
    }
    const int first = item.first + my_tile * kRows;
    const bool top = item.seeing.holds(first + row_in_tile(0));
    const bool bottom = item.seeing.holds(first + row_in_tile(1));
    me.wait_for_readers(kKeyTiles == 1);
    k.from_column(my_column).write(dk, {{top, a.p.scale}, {bottom, a.p.scale}});
    v.from_column(my_column).write(dv, {{top, 1.0f}, {bottom, 1.0f}});
  }

  static VARATTN_INLINE void store(const Arguments& a, const ItemNote& item, Stage stage) {
    VARATTN_UNROLLED(n, kKeyTiles) {
      const Range tokens = {item.first + n * kRows, item.end};
      store_tile(a.dk, item.kv_head, tokens, k_tile(stage, n));
      store_tile(a.dv, item.kv_head, tokens, k_tile(stage, n) + 1);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    varattn_hopper_bwd_dkv(const __grid_constant__ Arguments a) {
  if (kQueryRows < kRows) KeyGradients::clear_steps();
  run_block<KeyGradients>(a);
}
