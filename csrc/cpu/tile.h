// What the two passes share: a task's rows, and the tile where a panel of them meets a key block.
//
// A tile is stored keys by rows, so a vector holds one key against kLanes rows. The softmax then
// needs no sum across lanes, and a column of vectors can stop at its own piece of the diagonal.
#pragma once

#include "../dropout.h"
#include "matmul.h"
#include "rows.h"

namespace varattn::VARATTN_ISA {

// The columns of a head in one run of q.k, so that its piece of the panel stays in the nearest cache.
constexpr int kDepth = 128;

VARATTN_INLINE int whole_panels(int rows) { return (rows + kPanel - 1) / kPanel * kPanel; }
VARATTN_INLINE Range shifted(Range range, int by) { return {range.begin + by, range.end + by}; }

// Scratch space for what is known of each row, and for one key block.
struct SharedScratch {
  int *token, *head, *first_key, *end_key, *position;
  float* slope;
  uint32_t* dropout_word;
  float *k, *v;  // (kKeyBlock, pitch)

  SharedScratch(Arena& arena, const Params& p, int rows)
      : token(arena.take<int>(rows)),
        head(arena.take<int>(rows)),
        first_key(arena.take<int>(rows)),
        end_key(arena.take<int>(rows)),
        position(arena.take<int>(rows)),
        slope(arena.take(rows)),
        dropout_word(arena.take<uint32_t>(rows)),
        k(arena.take(kKeyBlock * pitch_for(p.head_size))),
        v(arena.take(kKeyBlock * pitch_for(p.value_size))) {}
};

// A task's rows, numbered from 0. Lanes past the last row repeat it.
struct TaskRows : SharedScratch {
  const Params& p;
  const Task& task;
  const int count;
  const Offset first_stat;  // row 0's place in row_max, log_sum and delta
  const float to_log2;      // turns a difference of logits into an exponent of 2
  const bool paired;        // the products are in bfloat16: see pairs.h
  mutable Prefetcher prefetcher;
  Range seeing = {};  // in a forest, the pack's tokens from the first to the last that sees a key

  // Of the sequence whose keys are being visited: in a forest, each on the path in turn.
  Band band;
  int key_sequence, key_start, gap;

  TaskRows(const SharedScratch& scratch, const Params& params, const Task& given, bool may_pair)
      : SharedScratch(scratch),
        p(params),
        task(given),
        count(task.rows.size()),
        first_stat((Offset(task.kv_head) * p.queries.tokens + query_start()) * p.group +
                   task.rows.begin),
        to_log2(p.scale * kLog2E),
        // Decoding multiplies in float32, and its backward must round a logit as it did.
        paired(may_pair && p.dtype == Dtype::bfloat16 && !decodes(p, own_band(p, task.sequence))) {
    const int start = query_start(), lanes = vectors_for(count) * kLanes;
    int query = task.rows.begin / p.group, member = task.rows.begin % p.group;
    for (int r = 0; r < lanes; ++r) {
      token[r] = start + query;
      head[r] = task.kv_head * p.group + member;
      if (p.slopes) slope[r] = p.slopes[task.sequence * p.slopes_stride + head[r]];
      if (p.drop_below) dropout_word[r] = dropout::row_word(*p.seed, token[r], head[r]);
      if (r + 1 < count && ++member == p.group) member = 0, ++query;
    }
    if (task.path) seeing = shifted(seeing_queries(p, task.sequence), start);
  }

  void visit(Link link, const Band& its_band) {
    band = its_band, key_sequence = link.ancestor, gap = link.gap;
    key_start = boundary(p.keys, key_sequence);
    const int start = query_start(), lanes = vectors_for(count) * kLanes;
    for (int r = 0; r < lanes; ++r) {
      const Range keys = its_band.keys_of_query(token[r] - start);
      first_key[r] = keys.begin;
      end_key[r] = keys.end;
      position[r] = its_band.position(token[r] - start);
    }
  }

  bool sees_a_key(int row) const { return task.path ? seeing.holds(token[row]) : end_key[row] > 0; }

  int query_start() const { return tokens_of(p.queries, task.sequence).begin; }
  Range keys_of(Range rows) const { return {first_key[rows.begin], end_key[rows.end - 1]}; }
  Range seen(Range keys) const { return overlap(keys, keys_of({0, count})); }
  Range packed(int index) const { return shifted(seen(block(index)), -index * kKeyBlock); }
  Range panel(int first) const { return {first, lesser(first + kPanel, count)}; }
  Range block(int index) const {
    return {index * kKeyBlock, lesser((index + 1) * kKeyBlock, band.keys)};
  }

  void read(const Rows& tensor, int size, Range rows, float* to) const {
    const Tensor from(tensor, p.dtype, size);
    const int pitch = pitch_for(size);
    for (int r = rows.begin; r < rows.end; ++r, to += pitch) {
      prefetch_after(from, r);
      from.read(token[r], head[r], to);
    }
  }

  // Turns packed rows into the columns of a panel.
  void to_panel(const float* rows, int count, int size, float* panel) const {
    transpose_rows(rows, count, size, panel);
    if (paired) pair_rows<true>(panel, panel, kPanelPitch, {0, size}, count);
  }

  VARATTN_INLINE void prefetch_after(const Tensor& tensor, int row) const {
    if ((row += kRowsAhead) < count) tensor.prefetch(token[row], head[row]);
  }

  void expect_rows(Prefetcher::Slot slot, const Rows& tensor, int size, Range rows) const {
    const int first_head = task.kv_head * p.group, member = head[rows.begin] - first_head;
    const Tensor of(tensor, p.dtype, size);
    prefetcher.expect(slot, of.stream(token[rows.begin], first_head, member, p.group, rows.size()));
  }

  void expect_keys(Prefetcher::Slot slot, const Tensor& of, Range keys) const {
    prefetcher.expect(slot, of.stream(key_start + keys.begin, task.kv_head, 0, 1, keys.size()));
  }

  void expect_block(Range block_keys) const {
    if (p.cache.table) return;  // a stream cannot follow pages
    expect_keys(Prefetcher::kK, {p.k, p.dtype, p.head_size}, seen(block_keys));
    expect_keys(Prefetcher::kV, {p.v, p.dtype, p.value_size}, seen(block_keys));
  }

  // Packs the keys and values of a block that this task sees, once for its whole group of heads.
  void pack(Range block_keys) const {
    const KeysAndValues source(p, key_sequence);
    const int k_pitch = pitch_for(p.head_size), v_pitch = pitch_for(p.value_size);
    const auto [begin, end] = seen(block_keys);
    for (int j = begin; j < end; ++j) {
      const PageSlot at = source.find(j), ahead = source.find(lesser(j + kRowsAhead, end - 1));
      source.keys(ahead).prefetch(ahead.slot, task.kv_head);
      source.values(ahead).prefetch(ahead.slot, task.kv_head);
      source.keys(at).read(at.slot, task.kv_head, k + (j - block_keys.begin) * k_pitch);
      source.values(at).read(at.slot, task.kv_head, v + (j - block_keys.begin) * v_pitch);
    }
  }
};

// One panel against one key block. Rows count from the panel's start and keys from the block's.
struct Tile {
  const TaskRows& all;
  const int first_row, rows, first_key;
  const Range keys;  // those that some row sees

  Tile(const TaskRows& task_rows, Range panel, Range block)
      : all(task_rows),
        first_row(panel.begin),
        rows(panel.size()),
        first_key(block.begin),
        keys(shifted(overlap(all.keys_of(panel), block), -block.begin)) {}

  Range keys_of(Range some_rows) const {
    return overlap(shifted(all.keys_of(shifted(some_rows, first_row)), -first_key), keys);
  }

  Range rows_of(Range some_keys) const {
    const Range seeing = all.band.rows_of_keys(shifted(some_keys, first_key));
    return overlap(shifted(seeing, -all.task.rows.begin - first_row), {0, rows});
  }

  // scores[j, r] = by_key[j, :] . panel[:, r], for whole vectors in which some row sees key j.
  void dot(const float* by_key, const float* panel, int size, float* scores) const {
    Product product{scores, kPanelPitch, by_key, pitch_for(size), 1, panel, kPanelPitch, all.paired};
    for (int d = 0; d < size; d += kDepth, product.add = true) {
      multiply(product, keys, all.prefetcher, [&](Range strip) {
        const Range seeing = rows_of(strip), depth{d, lesser(d + kDepth, size)};
        return Extent{depth, {seeing.begin / kLanes, vectors_for(seeing.end)}};
      });
    }
  }

  // `dot` from packed rows, summed in the order of decode.h. The backward must round a logit as the
  // forward did, or a huge one would overflow exp2.
  void dot_as_decoded(const float* by_key, const float* by_row, int size, float* scores) const {
    const int pitch = pitch_for(size);
    for (int j = keys.begin; j < keys.end; ++j) {
      fill(scores + j * kPanelPitch, vectors_for(rows), 0);
      for (int r = 0; r < rows; ++r) {
        scores[j * kPanelPitch + r] = dot_of_rows(by_row + r * pitch, by_key + j * pitch, size);
      }
    }
  }

  // by_row[r, :] = rescale[r] * by_row[r, :] + sum over j of scores[j, r] * by_key[j, :]
  void add_to_rows(const float* scores, const float* by_key, int size, float* by_row,
                   const float* rescale = nullptr) const {
    const int pitch = pitch_for(size);
    const Product product{by_row, pitch, scores, 1, kPanelPitch,
                          by_key, pitch, all.paired, true, rescale};
    multiply(product, {0, rows}, all.prefetcher,
             [&](Range strip) { return Extent{keys_of(strip), {0, vectors_for(size)}}; });
  }

  // by_key[j, :] += sum over r of scores[j, r] * by_row[r, :]
  void add_to_keys(const float* scores, const float* by_row, int size, float* by_key) const {
    const int pitch = pitch_for(size);
    const Product product{by_key, pitch, scores, kPanelPitch, 1, by_row, pitch, all.paired, true};
    multiply(product, keys, all.prefetcher,
             [&](Range strip) { return Extent{rows_of(strip), {0, vectors_for(size)}}; });
  }
};

// The kLanes rows of a tile that start at `lane`. Its methods take whole tiles.
struct Column {
  const Tile& tile;
  const int lane, row;  // within the panel; within the task
  const Range keys;     // those that some lane sees

  Column(const Tile& of, int first_lane)
      : tile(of),
        lane(first_lane),
        row(tile.first_row + lane),
        keys(tile.keys_of({lane, lane + kLanes})) {}

  VARATTN_INLINE int at(int j) const { return j * kPanelPitch + lane; }
  VARATTN_INLINE Vec get(const float* scores, int j) const { return load(scores + at(j)); }
  VARATTN_INLINE void set(float* scores, int j, Vec x) const { store(scores + at(j), x); }

  // Turns q.k into logits: softcap, ALiBi, then -inf where masked. It also stores the softcap's
  // derivative, unless that pointer is null.
  VARATTN_INLINE void make_logits(float* scores, float* softcap_derivative) const {
    const TaskRows& all = tile.all;
    const Params& p = all.p;
    if (p.softcap > 0) {
      const float inward = p.scale / p.softcap, outward = p.softcap / p.scale;
      for (int j = keys.begin; j < keys.end; ++j) {
        const Vec t = tanh(get(scores, j) * inward);
        set(scores, j, t * outward);
        if (softcap_derivative) set(softcap_derivative, j, fma(-t, t, splat(1)));
      }
    }
    if (p.slopes) {
      const Vec slope = load(all.slope + row);
      const Ints position = load<Ints>(all.position + row) - tile.first_key;
      for (int j = keys.begin; j < keys.end; ++j) {
        const Vec distance = abs(__builtin_convertvector(position - j, Vec));
        set(scores, j, fma(-slope, distance, get(scores, j)));
      }
    }
    // Only keys before the last lane's first, or past the first lane's last, can be masked.
    const Ints first = load<Ints>(all.first_key + row) - tile.first_key;
    const Ints end = load<Ints>(all.end_key + row) - tile.first_key;
    for (int j = keys.begin, stop = lesser(keys.end, first[kLanes - 1]); j < stop; ++j) {
      set(scores, j, j < first ? splat(-kInfinity) : get(scores, j));
    }
    for (int j = greater(keys.begin, end[0]); j < keys.end; ++j) {
      set(scores, j, j >= end ? splat(-kInfinity) : get(scores, j));
    }
  }

  // What dropout multiplies key j's probabilities by.
  VARATTN_INLINE Vec kept(int j) const {
    const Params& p = tile.all.p;
    const uint32_t key_word = dropout::key_word(*p.seed, tile.first_key + j - tile.all.gap);
    const Bits bits = dropout::bits(load<Bits>(tile.all.dropout_word + row), key_word);
    return Ints(bits) >= int32_t(p.drop_below) ? splat(p.kept_scale) : Vec{};
  }

  // The keys that a product may read here, as a strip can straddle two columns.
  VARATTN_INLINE Range near_keys() const {
    return overlap({keys.begin - kStrip, keys.end + kStrip}, tile.keys);
  }

  // For `add_to_rows` and for `add_to_keys`. The second overwrites earlier columns.
  VARATTN_INLINE void pair_keys(const float* scores, float* to) const {
    pair_rows<false>(scores + lane, to + lane, kPanelPitch, near_keys(), kLanes);
  }
  VARATTN_INLINE void pair_lanes(float* scores) const {
    pair_columns<false>(scores, kPanelPitch, near_keys(), {lane, lane + kLanes});
  }

  VARATTN_INLINE void clear_unseen(float* scores) const {
    const Range near = near_keys();
    for (int j = near.begin; j < lesser(keys.begin, near.end); ++j) set(scores, j, Vec{});
    for (int j = greater(keys.end, near.begin); j < near.end; ++j) set(scores, j, Vec{});
  }
};

}  // namespace varattn::VARATTN_ISA
