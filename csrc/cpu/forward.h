// The forward pass of one task: an online softmax over its key blocks.
#pragma once

#include "walk.h"

namespace varattn::VARATTN_ISA {

struct ForwardScratch {
  SharedScratch shared;
  float* q_panels;
  float* out;  // (rows, pitch), not yet divided by row_sum
  float *row_max, *row_sum;
  float *staging, *scores, *rescale;

  ForwardScratch(Arena& arena, const Params& p, int rows)
      : shared(arena, p, rows),
        q_panels(arena.take(panel_floats(rows, p.head_size))),
        out(arena.take(rows * pitch_for(p.value_size))),
        row_max(arena.take(rows)),
        row_sum(arena.take(rows)),
        staging(arena.take(kLanes * pitch_for(p.head_size))),
        scores(arena.take(kKeyBlock * kPanelPitch)),
        rescale(arena.take(kPanel)) {}
};

inline void start_panel(const TaskRows& rows, Range panel, const ForwardScratch& s) {
  const Params& p = rows.p;
  float* const q_panel = s.q_panels + panel_floats(panel.begin, p.head_size);
  for (int r = panel.begin; r < panel.end; r += kLanes) {
    const Range some{r, lesser(r + kLanes, panel.end)};
    rows.read(p.q, p.head_size, some, s.staging);
    rows.to_panel(s.staging, some.size(), p.head_size, q_panel + r - panel.begin);

    // A sink is the softmax's first term. A finite maximum keeps -inf minus it from being NaN.
    Vec sink = splat(-kInfinity);
    for (int i = 0; p.sinks && i < kLanes; ++i) sink[i] = p.sinks[rows.head[r + i]];
    const Vec row_max = max(splat(kLowest), sink);
    store(s.row_max + r, row_max);
    store(s.row_sum + r, exp2((sink - row_max) * rows.to_log2));
  }
  const int pitch = pitch_for(p.value_size);
  fill(s.out + panel.begin * pitch, panel.size() * pitch / kLanes, 0);
}

// Turns a column's q.k into unnormalised probabilities, and updates its rows' maximum and sum.
VARATTN_INLINE void update_softmax(const Column column, const ForwardScratch& s) {
  const TaskRows& rows = column.tile.all;
  const auto [begin, end] = column.keys;
  const float to_log2 = rows.to_log2;
  float* const scores = s.scores;
  column.make_logits(scores, nullptr);

  const Vec old_max = load(s.row_max + column.row);
  Vec row_max = old_max, sum = {};
  for (int j = begin; j < end; ++j) row_max = max(column.get(scores, j), row_max);
  for (int j = begin; j < end; ++j) {
    const Vec weight = exp2((column.get(scores, j) - row_max) * to_log2);
    column.set(scores, j, weight);
    sum += weight;
  }
  const Vec rescale = exp2((old_max - row_max) * to_log2);
  store(s.rescale + column.lane, rescale);
  store(s.row_max + column.row, row_max);
  store(s.row_sum + column.row, fma(load(s.row_sum + column.row), rescale, sum));

  if (rows.p.drop_below) {
    for (int j = begin; j < end; ++j) column.set(scores, j, column.get(scores, j) * column.kept(j));
  }
  column.clear_unseen(scores);
  if (rows.paired) column.pair_keys(scores, scores);
}

// Writes a row's results. `out` is not yet divided by `row_sum`, and `stat` is its place in the
// statistics.
VARATTN_INLINE void write_row(const Params& p, int token, int head, Offset stat, float* out,
                              float row_max, float row_sum) {
  const bool empty = row_sum == 0;
  const float log_sum = __builtin_log2f(row_sum);
  if (empty) fill(out, vectors_for(p.value_size), 0), row_max = 0;
  Tensor(p.out, p.dtype, p.value_size).write(token, head, out, empty ? 0 : 1 / row_sum);
  p.lse[Offset(head) * p.queries.tokens + token] = row_max * p.scale + log_sum * kLn2;
  p.row_max[stat] = row_max;
  p.log_sum[stat] = empty ? kInfinity : log_sum;
}

inline void finish_panel(const TaskRows& rows, Range panel, const ForwardScratch& s) {
  const Params& p = rows.p;
  const Tensor out(p.out, p.dtype, p.value_size);
  const int pitch = pitch_for(p.value_size);
  for (int r = panel.begin; r < panel.end; ++r) {
    rows.prefetch_after(out, r);
    write_row(p, rows.token[r], rows.head[r], rows.first_stat + r, s.out + r * pitch, s.row_max[r],
              s.row_sum[r]);
  }
}

struct ForwardPass {
  const Params& p;
  const TaskRows& rows;
  const ForwardScratch& s;

  void expect_inputs(Range panel) const {
    rows.expect_rows(Prefetcher::kQ, p.q, p.head_size, panel);
  }

  void expect_result(Range panel) const {
    rows.expect_rows(Prefetcher::kResult, p.out, p.value_size, panel);
  }

  void start(Range panel) const { start_panel(rows, panel, s); }
  void finish(Range panel) const { finish_panel(rows, panel, s); }
  void finish_block(int) const {}

  void start_block(int index) const {
    if (!rows.paired) return;
    pair_columns<true>(rows.k, pitch_for(p.head_size), rows.packed(index), {0, p.head_size});
    pair_rows<true>(rows.v, rows.v, pitch_for(p.value_size), rows.packed(index), p.value_size);
  }

  void compute_tile(const Tile& tile) const {
    const int r = tile.first_row;
    tile.dot(rows.k, s.q_panels + panel_floats(r, p.head_size), p.head_size, s.scores);
    for (int lane = 0; lane < tile.rows; lane += kLanes) update_softmax({tile, lane}, s);
    tile.add_to_rows(s.scores, rows.v, p.value_size, s.out + r * pitch_for(p.value_size),
                     s.rescale);
  }
};

inline void forward(const Params& p, const Task& task, float* scratch, bool may_pair) {
  Arena arena(scratch);
  const ForwardScratch s(arena, p, whole_panels(task.rows.size()));
  TaskRows rows(s.shared, p, task, may_pair);
  ForwardPass pass{p, rows, s};
  walk(rows, pass);
}

}  // namespace varattn::VARATTN_ISA
