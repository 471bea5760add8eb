// Cuts the sequences that decode into tasks, and merges each one's splits when its last has ended.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "../splits.h"
#include "task.h"

namespace varattn {

class DecodeSchedule {
 public:
  // It has no tasks in the backward.
  DecodeSchedule(const Params& p, bool backward, int threads) {
    std::vector<int> sequences;
    Offset all_splits = 0;
    for (int b = 0; !backward && b < p.sequences; ++b) {
      if (!decodes(p, own_band(p, b))) continue;
      sequences.push_back(b);
      all_splits += Splits(own_band(p, b), p.most_splits).count;
    }
    // Heads do not interact, so how many a task takes changes no bit.
    int heads = p.k.head_stride < p.k.token_stride ? lesser(p.kv_heads, kDecodeHeads) : 1;
    while (heads > 1 && all_splits * p.kv_heads < 4 * Offset(threads) * heads) heads /= 2;

    Offset floats = 0;
    for (const int b : sequences) {
      const Band band = own_band(p, b);
      const Splits splits(band, p.most_splits);
      for (int h = 0; h < p.kv_heads; h += heads) {
        const Range kv_heads{h, lesser(h + heads, p.kv_heads)};
        for (int i = 0; i < splits.count; ++i) {
          entries_.push_back({{b, kv_heads, splits[i], nullptr}, floats, i, splits.count});
          floats += Offset(kv_heads.size()) * band.queries * p.group * partial_floats(p);
        }
      }
    }
    partials_.reset(new Line[floats / 16]);
    for (Entry& entry : entries_) entry.task.partials = partials_[entry.offset / 16].floats;
    ended_ = std::vector<std::atomic<int>>(entries_.size());
  }

  size_t size() const { return entries_.size(); }

  void run(const Kernel& kernel, const Params& p, size_t index, float* scratch) {
    const Entry& entry = entries_[index];
    const size_t first = index - entry.split;
    kernel.decode(p, entry.task, scratch);
    if (ended_[first].fetch_add(1, std::memory_order_acq_rel) + 1 == entry.splits) {
      kernel.merge(p, entries_[first].task, entry.splits, scratch);
    }
  }

 private:
  struct Entry {
    DecodeTask task;
    Offset offset;  // of its partial results
    int split, splits;
  };
  struct alignas(64) Line {
    float floats[16];
  };

  std::vector<Entry> entries_;
  std::unique_ptr<Line[]> partials_;
  std::vector<std::atomic<int>> ended_;  // counted at each sequence's first split
};

}  // namespace varattn
