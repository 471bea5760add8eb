// The order of a task's work, which the two passes share.
#pragma once

#include "tile.h"

namespace varattn::VARATTN_ISA {

// Computes a tile for each key block and each panel that sees it. A panel is read just before its
// first block and written just after its last, so the memory traffic is spread among the products.
// In a forest the ancestors' blocks come first, from the root down.
template <class Pass>
void walk(TaskRows& rows, Pass& pass) {
  const Task& task = rows.task;
  int started = 0, finished = 0;
  const auto start_through = [&](int row) {
    for (; started <= row; started += kPanel) pass.start(rows.panel(started));
  };
  const auto finish_through = [&](int row) {
    for (; finished <= row; finished += kPanel) {
      start_through(finished);  // it may have seen no key
      pass.finish(rows.panel(finished));
    }
  };

  for (int up = greater(task.links, 1) - 1; up >= 0; --up) {
    const bool own = up == 0;
    const Link link = own ? Link::own(task.sequence) : task.path[up];
    const Band band = task.path ? link.band(rows.p) : own_band(rows.p, task.sequence);
    const Range blocks = blocks_of(band, task.rows);
    if (own || !blocks.empty()) rows.visit(link, band);
    for (int index = blocks.begin; index < blocks.end; ++index) {
      if (interrupted(task)) return;
      const Range block = rows.block(index);
      rows.pack(block);
      if (index + 1 < blocks.end) rows.expect_block(rows.block(index + 1));
      pass.start_block(index);
      for (int r = finished; r < rows.count; r += kPanel) {
        const Tile tile(rows, rows.panel(r), block);
        if (tile.keys.empty()) continue;
        const bool last = own && rows.keys_of(rows.panel(r)).end <= block.end;
        if (started <= r) {
          start_through(r);
          if (started < rows.count) pass.expect_inputs(rows.panel(started));
        }
        if (last) pass.expect_result(rows.panel(r));
        pass.compute_tile(tile);
        if (last) finish_through(r);
      }
      pass.finish_block(index);
    }
  }
  finish_through(rows.count - 1);
}

}  // namespace varattn::VARATTN_ISA
