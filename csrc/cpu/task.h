// The unit of work that the scheduler hands to a kernel, and what a kernel offers in return.
#pragma once

#include <atomic>

#include "../forest.h"

namespace varattn {

class Interrupt;

constexpr int kPanel = 64;     // rows that go through the micro-kernel together
constexpr int kKeyBlock = 96;  // keys packed at a time, counted from the sequence's start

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
  const Link* path;  // from its own sequence up to the root; null outside a forest
  int links;
  int earlier;  // how many tasks of this tree and head come before it
};

// Whether the caller has stopped the pass.
bool interrupted(const Task& task);

// Returns true once the task before this one is past `block`, or false if the pass is stopped first.
bool wait_for_turn(const Task& task, int block);

// The same in a forest: once every earlier task is past this key of the pack. `ahead` counts back
// to the nearest earlier task that may still matter. It starts at 1, and only grows.
bool wait_for_turn_in_tree(const Params& p, const Task& task, int key, int& ahead);

// The algorithm, built for one instruction set.
struct Kernel {
  // Floats of scratch space that one thread needs for tasks of at most `rows` rows.
  Offset (*scratch_floats)(const Params&, int rows, bool backward);
  void (*forward)(const Params&, const Task&, float* scratch);
  void (*backward)(const Params&, const Task&, float* scratch);
};

}  // namespace varattn
