// The forward kernel: each consumer walks the keys for one query tile, with an online softmax.
#include "hopper/block.cuh"
#include "hopper/scores.cuh"

using namespace varattn;

class OnlineSoftmax {
  const Arguments& a;
  float row_max[kLaneRows], row_sum[kLaneRows];  // each lane of a quad holds a part of the sum
  float rescale[kLaneRows];                      // of the terms before the latest step's

 public:
  // A sink is the softmax's first term. A finite maximum keeps -inf minus it from being NaN.
  VARATTN_INLINE OnlineSoftmax(const Arguments& a, const ItemNote& item, int consumer) : a(a) {
    VARATTN_UNROLLED(i, kLaneRows) {
      const QueryRow row(item, consumer, row_in_tile(i));
      const float sink = a.p.sinks ? a.p.sinks[row.head] : -infinity();
      row_max[i] = fmaxf(sink, -3e38f);
      row_sum[i] = leads_quad() ? ptx::exp2((sink - row_max[i]) * a.to_log2) : 0.0f;
    }
  }

  // Turns a step's products into the weights of its values.
  VARATTN_INLINE void add_step(Sums<kStep>& s, StepNote step) {
    apply_softcap(a, s);
    VARATTN_UNROLLED(e, kStep / 2) s.x[e] = logit_of(a, s.x[e]);
    apply_mask<Axis::queries>(a.p, s, step);
    bool huge[kLaneRows];
    VARATTN_UNROLLED(i, kLaneRows) {
      float new_max = row_max[i];
      VARATTN_UNROLLED(j, s.kColumns) new_max = fmaxf(new_max, s(i, j));
      new_max = quad_max(new_max);
      rescale[i] = ptx::exp2((row_max[i] - new_max) * a.to_log2);
      row_max[i] = new_max, row_sum[i] *= rescale[i], huge[i] = is_huge(a, new_max);
    }
    if (in_any_lane(huge[0] | huge[1])) {
      VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, s.kColumns) {
        s(i, j) -= huge[i] ? row_max[i] : 0.0f;
      }
    }
    VARATTN_UNROLLED(i, kLaneRows) {
      const float offset = huge[i] ? 0.0f : row_max[i] * a.to_log2;
      VARATTN_UNROLLED(j, s.kColumns) {
        s(i, j) = ptx::exp2(fmaf(s(i, j), a.to_log2, -offset));
        row_sum[i] += s(i, j);
      }
    }
  }

  VARATTN_INLINE void rescale_sums(Sums<kHeadSize>& out) const {
    VARATTN_UNROLLED(i, kLaneRows) VARATTN_UNROLLED(j, out.kColumns) out(i, j) *= rescale[i];
  }

  // Writes a row's LSE and statistics.
  VARATTN_INLINE RowFinish finish(const ItemNote& item, int consumer, int i) const {
    const Params& p = a.p;
    const QueryRow row(item, consumer, row_in_tile(i));
    const float sum = quad_sum(row_sum[i]), log_sum = __log2f(sum);
    const bool empty = sum == 0 || row.token >= item.live_end;
    if (leads_quad() && row.owned) {
      p.lse[row.lse_index(p)] = empty ? -infinity() : row_max[i] * p.scale + log_sum * kLn2;
      p.row_max[row.statistics_index(p)] = empty ? 0.0f : row_max[i];
      p.log_sum[row.statistics_index(p)] = empty ? infinity() : log_sum;
    }
    return {!empty, __fdividef(1.0f, sum)};
  }
};

// An item's stage holds Q and then the output. A step has one stage for K and another for V.
struct Forward : Rings<kConsumers * RowTile::kBytes, 0, StepTile::kBytes, 0> {
  static constexpr Axis kAxis = Axis::queries;

  static VARATTN_INLINE void load(const Arguments& a, const Item<kAxis>& item, Stage stage,
                                  Steps& steps) {
    stage.fill(kConsumers * kQueryTileBytes, [&] {
      VARATTN_UNROLLED(n, kConsumers) {
        load_query_tile(RowTile{stage.tiles} + n, a.q, item.note, n, stage);
      }
    });
    const auto fill = [&](Stage to, const ptx::TensorMap& map, Range tokens) {
      to.fill(StepTile::kBytes,
              [&] { load_tile(StepTile{to.tiles}, map, item.note.kv_head, tokens, to); });
    };
    // In the order of use, a step's V comes after the next step's K.
    Range before = {0, 0};
    item.for_each_step([&](const Step& step) {
      const Stage keys = steps.claim();
      keys.write(step.note);
      fill(keys, a.k, step.tokens);
      if (!before.empty()) fill(steps.claim(), a.v, before);
      before = step.tokens;
    });
    if (!before.empty()) fill(steps.claim(), a.v, before);
  }

  static VARATTN_INLINE void compute(const Arguments& a, Consumer me, const ItemNote& item,
                                     Stage stage, Steps& steps) {
    const RowTile tile = RowTile{stage.tiles} + me.index;
    OnlineSoftmax softmax(a, item, me.index);
    Sums<kHeadSize> out = {};
    if (item.has_steps) {
      const auto q = resident(tile);
      Sums<kStep> s;

      Stage keys = steps.take();
      begin_products();
      issue_row_products(s, q, {keys.tiles});
      StepNote step = keys.step_note(me.index);
      await_products<0>(s);
      keys.release();
      softmax.add_step(s, step);
      Operand<kStep> weights = s.rounded();

      // Each step's softmax runs beside the product of the step before with its V.
      while (!(step.flags & StepNote::kLast)) {
        keys = steps.take();
        const Stage values = steps.take();
        me.take_turn();
        begin_products(out, weights);
        issue_row_products(s, q, {keys.tiles});
        issue_weighted_sum(out, weights, {values.tiles});
        me.pass_turn();
        step = keys.step_note(me.index);
        await_products<1>(s);
        keys.release();
        softmax.add_step(s, step);
        values.finish_arithmetic_on(s);
        await_products<0>(out, weights);
        values.release();
        weights = s.rounded();
        softmax.rescale_sums(out);
      }

      const Stage values = steps.take();
      begin_products(out, weights);
      issue_weighted_sum(out, weights, {values.tiles});
      await_products<0>(out, weights);
      values.release();
    }
    const RowFinish rows[] = {softmax.finish(item, me.index, 0), softmax.finish(item, me.index, 1)};
    me.wait_for_readers(false);
    tile.write(out, rows);
  }

  static VARATTN_INLINE void store(const Arguments& a, const ItemNote& item, Stage stage) {
    store_query_tiles(a.out, item, stage);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    varattn_hopper_fwd(const __grid_constant__ Arguments a) {
  run_block<Forward>(a);
}
