// The backward's first kernel: each consumer computes delta and dQ for one query tile.
//   delta = dO.O - dLSE    dP = dO V'    dS = P (dP - delta)    dQ = dS K
#include "hopper/block.cuh"
#include "hopper/scores.cuh"

using namespace varattn;

// An item's stage holds Q and then dQ, and each row's maximum and log-sum. A step's stage holds K
// and V. Before the steps, one such stage for each consumer brings its O. dO comes with that if it
// moves on to registers, and otherwise stays behind Q.
constexpr int kItemTiles = (kInRegisters ? 1 : 2) * kConsumers;
constexpr int kPassingTiles = kInRegisters ? 2 : 1;
static_assert(kPassingTiles * RowTile::kBytes <= 2 * StepTile::kBytes);

VARATTN_INLINE RowTile dout_tile(Stage item, Stage passing, int consumer) {
  return kInRegisters ? RowTile{passing.tiles} + 1 : RowTile{item.tiles} + (kConsumers + consumer);
}

VARATTN_INLINE Shared row_max_array(Stage item, int consumer) {
  return item.statistics() + consumer * 2 * kStatisticBytes;
}

// What a consumer knows of each of its rows.
class RowStatistics {
  const Arguments& a;
  float row_max[kLaneRows], offset[kLaneRows], delta[kLaneRows];

  static VARATTN_INLINE void add_dot(float& sum, ptx::Pair x, ptx::Pair y) {
    sum = fmaf(ptx::widen(x), ptx::widen(y), sum);
    sum = fmaf(ptx::widen(x >> 16), ptx::widen(y >> 16), sum);
  }

 public:
  // It also writes delta and the offset, for the dK/dV kernel.
  VARATTN_INLINE RowStatistics(const Arguments& a, const ItemNote& item, int consumer,
                               Shared statistics, RowTile out, RowTile dout)
      : a(a) {
    const Params& p = a.p;
    float dots[kLaneRows] = {};
    VARATTN_UNROLLED(k, kHeadSize / 16) {
      const Chunk x = out.chunk(k), y = dout.chunk(k);
      add_dot(dots[0], x.x, y.x), add_dot(dots[1], x.y, y.y);
      add_dot(dots[0], x.z, y.z), add_dot(dots[1], x.w, y.w);
    }
    VARATTN_UNROLLED(i, kLaneRows) {
      const QueryRow row(item, consumer, row_in_tile(i));
      const Shared mine = statistics + row_in_tile(i) * sizeof(float);
      const float log_sum = ptx::load_float(mine + kStatisticBytes), dot = quad_sum(dots[i]);
      row_max[i] = ptx::load_float(mine);
      offset[i] = Probabilities{a}.offset(row_max[i], log_sum);
      const float dlse = p.dlse && row.owned ? p.dlse[row.lse_index(p)] : 0.0f;
      // A row that sees no key passes nothing on, whatever its dO holds.
      delta[i] = log_sum == infinity() ? 0.0f : (item.seeing.holds(row.token) ? dot : 0.0f) - dlse;
      if (leads_quad() && row.owned) {
        p.delta[row.statistics_index(p)] = delta[i];
        a.offset[row.statistics_index(p)] = offset[i];
      }
    }
  }

  VARATTN_INLINE void to_probabilities(Sums<kStep>& s, StepNote step) const {
    const Probabilities how = {a};
    apply_softcap(a, s);
    if (in_any_lane(how.needs_shift(row_max[0]) | how.needs_shift(row_max[1]))) {
      VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) how.shift(s(i, j), row_max[i]);
    }
    apply_mask<Axis::queries>(a.p, s, step);
    VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) {
      how.weigh(s(i, j), row_max[i], offset[i]);
    }
  }

  // dS, not yet multiplied by the softmax scale.
  VARATTN_INLINE void to_gradients(Sums<kStep>& s, Sums<kStep>& dp) const {
    VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) s(i, j) *= dp(i, j) - delta[i];
  }
};

struct QueryGradients : Rings<kItemTiles * RowTile::kBytes, kConsumers * 2 * kStatisticBytes,
                              2 * StepTile::kBytes, 0> {
  static constexpr Axis kAxis = Axis::queries;

  static VARATTN_INLINE void load(const Arguments& a, const Item<kAxis>& item, Stage stage,
                                  Steps& steps) {
    const ItemNote& note = item.note;
    VARATTN_UNROLLED(n, kConsumers) {
      const Shared to = row_max_array(stage, n);
      const Range tokens = {first_query(note, n), note.end};
      load_statistic(to, a.p.row_max, a.p, note.kv_head, tokens);
      load_statistic(to + kStatisticBytes, a.p.log_sum, a.p, note.kv_head, tokens);
    }
    stage.filled().expect_copies();
    stage.fill(kItemTiles * kQueryTileBytes, [&] {
      VARATTN_UNROLLED(n, kConsumers) {
        load_query_tile(RowTile{stage.tiles} + n, a.q, note, n, stage);
        if (!kInRegisters) load_query_tile(dout_tile(stage, {}, n), a.dout, note, n, stage);
      }
    });
    VARATTN_UNROLLED(n, kConsumers) {
      const Stage passing = steps.claim();
      passing.fill(kPassingTiles * kQueryTileBytes, [&] {
        load_query_tile(RowTile{passing.tiles}, a.out, note, n, passing);
        if (kInRegisters) load_query_tile(dout_tile(stage, passing, n), a.dout, note, n, passing);
      });
    }
    item.for_each_step([&](const Step& step) {
      const Stage to = steps.claim();
      to.write(step.note);
      to.fill(2 * StepTile::kBytes, [&] {
        load_tile(StepTile{to.tiles}, a.k, note.kv_head, step.tokens, to);
        load_tile(StepTile{to.tiles} + 1, a.v, note.kv_head, step.tokens, to);
      });
    });
  }

  static VARATTN_INLINE void compute(const Arguments& a, Consumer me, const ItemNote& item,
                                     Stage stage, Steps& steps) {
    const RowTile tile = RowTile{stage.tiles} + me.index;
    if (me.index == 1) steps.take().release();  // the other consumer's O
    const Stage passing = steps.take();
    const RowStatistics rows(a, item, me.index, row_max_array(stage, me.index), {passing.tiles},
                             dout_tile(stage, passing, me.index));
    const auto dout = resident(dout_tile(stage, passing, me.index));
    passing.release();
    if (me.index == 0) steps.take().release();

    Sums<kHeadSize> dq = {};
    if (item.has_steps) {
      const auto q = resident(tile);
      Sums<kStep> s, dp;

      Stage now = steps.take();
      begin_products();
      issue_row_products(s, q, {now.tiles});
      issue_row_products(dp, dout, StepTile{now.tiles} + 1);
      StepNote step = now.step_note(me.index);
      await_products<1>(s);
      rows.to_probabilities(s, step);
      now.finish_arithmetic_on(s);
      await_products<0>(dp);
      rows.to_gradients(s, dp);
      Operand<kStep> ds = s.rounded();

      // Each step's arithmetic runs beside the product of the step before with its K.
      while (!(step.flags & StepNote::kLast)) {
        const Stage before = now;
        now = steps.take();
        me.take_turn();
        begin_products(dq, ds);
        issue_row_products(s, q, {now.tiles});
        issue_row_products(dp, dout, StepTile{now.tiles} + 1);
        issue_weighted_sum(dq, ds, {before.tiles});
        me.pass_turn();
        step = now.step_note(me.index);
        await_products<2>(s);
        rows.to_probabilities(s, step);
        now.finish_arithmetic_on(s);
        await_products<1>(dp);
        rows.to_gradients(s, dp);
        s.pin();
        await_products<0>(dq, ds);
        before.release();
        ds = s.rounded();
      }

      begin_products(dq, ds);
      issue_weighted_sum(dq, ds, {now.tiles});
      await_products<0>(dq, ds);
      now.release();
    }
    const ItemNote again = stage.item_note();  // the loop has no registers to keep it in
    const auto finish = [&](int i) {
      const QueryRow row(again, me.index, row_in_tile(i));
      return RowFinish{again.seeing.holds(row.token), a.p.scale};
    };
    me.wait_for_readers(false);
    tile.write(dq, {finish(0), finish(1)});
  }

  static VARATTN_INLINE void store(const Arguments& a, const ItemNote& item, Stage stage) {
    store_query_tiles(a.dq, item, stage);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    varattn_hopper_bwd_dq(const __grid_constant__ Arguments a) {
  run_block<QueryGradients>(a);
}
