// The unit of work that the scheduler hands to a kernel, and what a kernel offers in return.
#pragma once

#include <atomic>

#include "../mask.h"

namespace varattn {

class Interrupt;

constexpr int kPanel = 64;     // rows that go through the micro-kernel together
constexpr int kKeyBlock = 96;  // keys packed at a time, counted from the sequence's start

// Some rows of one sequence under one key head. Row r is token r / group, head r % group.
//
// Tasks of one sequence and head add their dK and dV to each key block in a fixed order, later rows
// first. So the sums do not depend on timing, and nothing is computed twice.
struct Task {
  int sequence, kv_head;
  Range rows;
  Range blocks;        // the key blocks that these rows see
  int shared_from;     // the task before this one adds to blocks from here on
  int shared_until;    // the task after this one adds to blocks below this
  const std::atomic<int>* progress_before;  // that earlier task has added every block below this
  std::atomic<int>* progress;
  Interrupt* interrupt;
};

// Whether the caller has stopped the pass.
bool interrupted(const Task& task);

// Returns true once the task before this one is past `block`, or false if the pass is stopped first.
bool wait_for_turn(const Task& task, int block);

// The algorithm, built for one instruction set.
struct Kernel {
  // Floats of scratch space that one thread needs for tasks of at most `rows` rows.
  Offset (*scratch_floats)(const Params&, int rows, bool backward);
  void (*forward)(const Params&, const Task&, float* scratch);
  void (*backward)(const Params&, const Task&, float* scratch);
};

}  // namespace varattn
