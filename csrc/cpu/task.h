// The unit of work that the scheduler hands to a kernel, and what a kernel offers in return.
#pragma once

#include <atomic>

#include "../cache.h"
#include "../forest.h"

namespace varattn {

class Interrupt;

constexpr int kPanel = 64;     // rows that go through the micro-kernel together
constexpr int kKeyBlock = 96;  // keys packed at a time, counted from the sequence's start

// A sequence's mask, outside a forest.
VARATTN_INLINE Band own_band(const Params& p, int b) {
  return p.cache.table ? cached_band_of(p, b) : band_of(p, b);
}

// Whether a sequence's forward is made of DecodeTasks, and not of Tasks.
VARATTN_INLINE bool decodes(const Params& p, const Band& band) {
  return 0 < band.queries && band.queries < band.keys && band.queries * p.group <= p.decode_rows;
}

// The key blocks that these rows see.
VARATTN_INLINE Range blocks_of(const Band& band, Range rows) {
  const Range keys = band.keys_of_rows(rows);
  if (keys.empty()) return {0, 0};
  return {keys.begin / kKeyBlock, (keys.end - 1) / kKeyBlock + 1};
}

// Some rows of one sequence under one key head. Row r is token r / group, head r % group.
//
// Tasks of one sequence and head add their dK and dV to each key block in a fixed order, later rows
// first. So the sums do not depend on timing, and nothing is computed twice. In a forest the
// same holds for all the tasks of one tree and head.
struct Task {
  int sequence, kv_head;
  Range rows;
  Range blocks;        // of its own sequence
  int shared_from;     // the task before this one adds to blocks from here on
  int shared_until;    // the task after this one adds to blocks below this
  const std::atomic<int>* progress_before;  // that earlier task has added every block below this
  std::atomic<int>* progress;
  Interrupt* interrupt;

  // In a forest, `progress` counts the pack's keys, and is complemented when the task ends. The
  // three fields before it are not used.
  const Link* path;  // from its own sequence up to the root or the window's end; null outside a forest
  int links;
  int earlier;  // how many tasks of this tree and head come before it
};

// Whether the caller has stopped the pass.
bool interrupted(const Task& task);

// Returns true once the task before this one is past `block`, or false if the pass stops first.
bool wait_for_turn(const Task& task, int block);

// The same in a forest: once every earlier task is past this key of the pack. `ahead` counts back
// to the nearest earlier task that may still matter. It starts at 1, and only grows.
bool wait_for_turn_in_tree(const Params& p, const Task& task, int key, int& ahead);

// All the rows of one sequence, under some key heads, against one split of its keys.
struct DecodeTask {
  int sequence;
  Range kv_heads, keys;
  float* partials;  // (heads, rows, partial_floats)
};

constexpr int kDecodeHeads = 8;  // the most in a task

// A row's partial result: a vector that repeats its maximum, one whose lanes add up to its sum, and
// the output, not yet divided by that. Each starts a cache line.
constexpr int kPartialMax = 0, kPartialSum = 16, kPartialOut = 32;
VARATTN_INLINE int partial_floats(const Params& p) {
  return kPartialOut + (p.value_size + 15) / 16 * 16;
}

// The algorithm, built for one instruction set.
struct Kernel {
  // Floats of scratch space that one thread needs for tasks of at most `rows` rows.
  Offset (*scratch_floats)(const Params&, int rows, bool backward);
  void (*forward)(const Params&, const Task&, float* scratch);
  void (*backward)(const Params&, const Task&, float* scratch);
  void (*decode)(const Params&, const DecodeTask&, float* scratch);
  void (*merge)(const Params&, const DecodeTask& first, int splits, float* scratch);
};

}  // namespace varattn
