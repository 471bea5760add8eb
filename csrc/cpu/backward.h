// The backward pass of one task, in five products:
//   P = exp2((Q K' - max) c - log_sum)    dP = dO V'    dS = P (dP - delta)
//   dV += P' dO    dK += dS' Q    dQ += dS K
#pragma once

#include "walk.h"

namespace varattn::VARATTN_ISA {

struct BackwardScratch {
  SharedScratch shared;
  float *q, *q_panels, *dq, *dout, *dout_panels;
  float *row_max, *log_sum, *delta;
  float *dk, *dv;  // this task's share of one key block
  float *p, *ds, *softcap_derivative;
  float *k_pairs, *ds_pairs;  // paired by keys, as `k` and `ds` are paired the other way
  float* staging;             // one row

  BackwardScratch(Arena& arena, const Params& call, int rows)
      : shared(arena, call, rows),
        q(arena.take(rows * pitch_for(call.head_size))),
        q_panels(arena.take(panel_floats(rows, call.head_size))),
        dq(arena.take(rows * pitch_for(call.head_size))),
        dout(arena.take(rows * pitch_for(call.value_size))),
        dout_panels(arena.take(panel_floats(rows, call.value_size))),
        row_max(arena.take(rows)),
        log_sum(arena.take(rows)),
        delta(arena.take(rows)),
        dk(arena.take(kKeyBlock * pitch_for(call.head_size))),
        dv(arena.take(kKeyBlock * pitch_for(call.value_size))),
        p(arena.take(kKeyBlock * kPanelPitch)),
        ds(arena.take(kKeyBlock * kPanelPitch)),
        softcap_derivative(arena.take(kKeyBlock * kPanelPitch)),
        k_pairs(arena.take(kKeyBlock / 2 * pitch_for(call.head_size))),
        ds_pairs(arena.take(kKeyBlock / 2 * kPanelPitch)),
        staging(arena.take(greater(call.head_size, call.value_size))) {}
};

inline void start_panel(const TaskRows& rows, Range panel, const BackwardScratch& s) {
  const Params& p = rows.p;
  const int q_pitch = pitch_for(p.head_size), v_pitch = pitch_for(p.value_size);
  const int q_at = panel.begin * q_pitch, v_at = panel.begin * v_pitch;
  rows.read(p.q, p.head_size, panel, s.q + q_at);
  rows.read(p.dout, p.value_size, panel, s.dout + v_at);
  for (int r = panel.begin; r < panel.end; ++r) {
    if (rows.sees_a_key(r)) continue;  // the others pass nothing on, whatever they hold
    fill(s.q + r * q_pitch, q_pitch / kLanes, 0);
    fill(s.dout + r * v_pitch, v_pitch / kLanes, 0);
  }
  rows.to_panel(s.q + q_at, panel.size(), p.head_size,
                s.q_panels + panel_floats(panel.begin, p.head_size));
  rows.to_panel(s.dout + v_at, panel.size(), p.value_size,
                s.dout_panels + panel_floats(panel.begin, p.value_size));
  fill(s.dq + q_at, panel.size() * q_pitch / kLanes, 0);

  const Tensor out(p.out, p.dtype, p.value_size);
  for (int r = panel.begin; r < panel.end; ++r) {
    rows.prefetch_after(out, r);
    out.read(rows.token[r], rows.head[r], s.staging);
    const float* const dout = s.dout + r * v_pitch;
    float delta = rows.sees_a_key(r) ? dot_of_rows(s.staging, dout, p.value_size) : 0;
    if (p.dlse) delta -= p.dlse[Offset(rows.head[r]) * p.queries.tokens + rows.token[r]];
    s.row_max[r] = p.row_max[rows.first_stat + r];
    s.log_sum[r] = p.log_sum[rows.first_stat + r];
    s.delta[r] = p.delta[rows.first_stat + r] = s.log_sum[r] == kInfinity ? 0 : delta;
  }
  for (int r = panel.end; r % kLanes; ++r) s.row_max[r] = s.delta[r] = 0, s.log_sum[r] = kInfinity;
  if (!rows.paired) return;
  pair_rows<true>(s.q + q_at, s.q + q_at, q_pitch, {0, panel.size()}, p.head_size);
  pair_rows<true>(s.dout + v_at, s.dout + v_at, v_pitch, {0, panel.size()}, p.value_size);
}

// Turns a column's q.k into P, after dropout, and its dP into dS.
VARATTN_INLINE void differentiate_softmax(const Column column, const BackwardScratch& s) {
  const TaskRows& rows = column.tile.all;
  const auto [begin, end] = column.keys;
  const bool dropout = rows.p.drop_below, capped = rows.p.softcap > 0;
  float *const p = s.p, *const ds = s.ds, *const softcap_derivative = s.softcap_derivative;
  column.make_logits(p, softcap_derivative);

  const Vec row_max = load(s.row_max + column.row), log_sum = load(s.log_sum + column.row);
  const Vec delta = load(s.delta + column.row), to_log2 = splat(rows.to_log2);
  for (int j = begin; j < end; ++j) {
    const Vec weight = exp2(fma(column.get(p, j) - row_max, to_log2, -log_sum));
    Vec kept_weight = weight, dp = column.get(ds, j);
    if (dropout) {
      const Vec kept = column.kept(j);
      kept_weight *= kept;
      dp *= kept;
    }
    const Vec dlogit = weight * (dp - delta);
    column.set(p, j, kept_weight);
    column.set(ds, j, capped ? dlogit * column.get(softcap_derivative, j) : dlogit);
  }
  column.clear_unseen(p);
  column.clear_unseen(ds);
  if (rows.paired) column.pair_keys(ds, s.ds_pairs), column.pair_lanes(ds), column.pair_lanes(p);
}

// Adds a task's share of a block to the earlier tasks' sum. The last to come writes the result.
inline void accumulate_block(const TaskRows& rows, int index, float* share, int size,
                             const Rows& sum, const Rows& result, float factor, float* staging) {
  const Task& task = rows.task;
  const bool first = index < task.shared_from, last = index >= task.shared_until;
  const Tensor partial(sum, Dtype::float32, size), complete(result, rows.p.dtype, size);
  const Range tokens = shifted(rows.block(index), rows.key_start);
  for (int token = tokens.begin; token < tokens.end; ++token, share += pitch_for(size)) {
    if (!first) {
      partial.read(token, task.kv_head, staging);
      for (int d = 0; d < size; d += kLanes) store(share + d, load(share + d) + load(staging + d));
    }
    (last ? complete : partial).write(token, task.kv_head, share, last ? factor : 1);
  }
}

// In a forest the sums start as zeros, and every task adds to them.
inline void add_block(const TaskRows& rows, int index, const float* share, int size,
                      const Rows& sum, float factor, float* staging) {
  const Tensor partial(sum, Dtype::float32, size);
  const Range tokens = shifted(rows.block(index), rows.key_start);
  for (int token = tokens.begin; token < tokens.end; ++token, share += pitch_for(size)) {
    partial.read(token, rows.task.kv_head, staging);
    for (int d = 0; d < size; d += kLanes) {
      store(staging + d, fma(load(share + d), splat(factor), load(staging + d)));
    }
    partial.write(token, rows.task.kv_head, staging, 1);
  }
}

struct BackwardPass {
  const Params& p;
  const TaskRows& rows;
  const BackwardScratch& s;
  const int q_pitch = pitch_for(p.head_size), v_pitch = pitch_for(p.value_size);
  int ahead = 1;  // see wait_for_turn_in_tree

  void expect_inputs(Range panel) const {
    rows.expect_rows(Prefetcher::kQ, p.q, p.head_size, panel);
    rows.expect_rows(Prefetcher::kDout, p.dout, p.value_size, panel);
    rows.expect_rows(Prefetcher::kOut, p.out, p.value_size, panel);
  }

  void expect_result(Range panel) const {
    rows.expect_rows(Prefetcher::kResult, p.dq, p.head_size, panel);
  }

  void start(Range panel) const { start_panel(rows, panel, s); }

  void finish(Range panel) const {
    const Tensor dq(p.dq, p.dtype, p.head_size);
    for (int r = panel.begin; r < panel.end; ++r) {
      rows.prefetch_after(dq, r);
      dq.write(rows.token[r], rows.head[r], s.dq + r * q_pitch, p.scale);
    }
  }

  void start_block(int index) const {
    const Range block = rows.block(index);
    fill(s.dk, block.size() * q_pitch / kLanes, 0);
    fill(s.dv, block.size() * v_pitch / kLanes, 0);
    rows.expect_keys(Prefetcher::kDk, {p.dk_sum, Dtype::float32, p.head_size}, block);
    rows.expect_keys(Prefetcher::kDv, {p.dv_sum, Dtype::float32, p.value_size}, block);
    if (!rows.paired) return;
    pair_rows<true>(rows.k, s.k_pairs, q_pitch, rows.packed(index), p.head_size);
    pair_columns<true>(rows.k, q_pitch, rows.packed(index), {0, p.head_size});
    pair_columns<true>(rows.v, v_pitch, rows.packed(index), {0, p.value_size});
  }

  void finish_block(int index) {
    const Task& task = rows.task;
    if (task.path) {
      const int key = rows.key_start + rows.block(index).begin;
      if (!wait_for_turn_in_tree(p, task, key, ahead)) return;
      add_block(rows, index, s.dk, p.head_size, p.dk_sum, p.scale, s.staging);
      add_block(rows, index, s.dv, p.value_size, p.dv_sum, 1, s.staging);
      return task.progress->store(key + 1, std::memory_order_release);
    }
    if (index >= task.shared_from && !wait_for_turn(task, index)) return;
    accumulate_block(rows, index, s.dk, p.head_size, p.dk_sum, p.dk, p.scale, s.staging);
    accumulate_block(rows, index, s.dv, p.value_size, p.dv_sum, p.dv, 1, s.staging);
    task.progress->store(index + 1, std::memory_order_release);
  }

  void compute_tile(const Tile& tile) const {
    const int r = tile.first_row;
    if (decodes(p, rows.band)) tile.dot_as_decoded(rows.k, s.q + r * q_pitch, p.head_size, s.p);
    else tile.dot(rows.k, s.q_panels + panel_floats(r, p.head_size), p.head_size, s.p);
    tile.dot(rows.v, s.dout_panels + panel_floats(r, p.value_size), p.value_size, s.ds);
    for (int lane = 0; lane < tile.rows; lane += kLanes) differentiate_softmax({tile, lane}, s);
    tile.add_to_keys(s.p, s.dout + r * v_pitch, p.value_size, s.dv);
    tile.add_to_keys(s.ds, s.q + r * q_pitch, p.head_size, s.dk);
    tile.add_to_rows(rows.paired ? s.ds_pairs : s.ds, rows.paired ? s.k_pairs : rows.k, p.head_size,
                     s.dq + r * q_pitch);
  }
};

inline void backward(const Params& p, const Task& task, float* scratch, bool may_pair) {
  Arena arena(scratch);
  const BackwardScratch s(arena, p, whole_panels(task.rows.size()));
  TaskRows rows(s.shared, p, task, may_pair);
  BackwardPass pass{p, rows, s};
  walk(rows, pass);
  if (task.path) task.progress->store(~task.progress->load(), std::memory_order_release);
}

}  // namespace varattn::VARATTN_ISA
