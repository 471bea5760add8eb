// Which items a block takes from the work list, and which steps each of them has.
// The loader warp runs all of this. The other warps learn what they need from its notes.
#pragma once

#include "hopper/variant.cuh"
#include "hopper/work_list.cuh"

namespace varattn {

// What the consumers and the storer know of an item. Tokens count from the pack's start.
struct ItemNote {
  int kv_head;  // or kNoMoreItems
  int first;
  int end;       // of the sequence's slot, whose tokens must all be written
  int live_end;  // of the tokens in use
  Range seeing;  // the tokens that may see any on the other axis
  int has_steps;
};
constexpr int kNoMoreItems = -1;

// What one consumer knows of a step. The two lengths are those of a Band whose corner is the
// consumer's first row and the step's first column.
struct StepNote {
  enum Flag { kLast = 1, kOnEdge = 2, kAllHidden = 4 };
  int flags, live, other_live, right;
};

struct Step {
  Range tokens;  // its first, and the end of its span
  StepNote note;  // for consumer lane() % 2
};

template <Axis kAxis>
class Item {
  static constexpr bool kByQueries = kAxis == Axis::queries;
  static constexpr int kStepTokens = kByQueries ? kStep : kTileTokens;

 public:
  static constexpr int kConsumerTokens = kByQueries ? kTileTokens : kRows;
  // From one consumer's first token to the next one's. If it is 0, they share their rows.
  static constexpr int kConsumerStride = kItemTokens - kConsumerTokens;

  ItemNote note;

  VARATTN_INLINE Item(const Tiling& tiling, const Tile& tile, int kv_head)
      : p(tiling.p), first_span(tiling, tile) {
    const int start = tile.slot.begin;
    const Range seeing = seeing_tokens(tile);
    note = {kv_head, tile.first, tile.slot.end, start + tile.live,
            {start + seeing.begin, start + seeing.end}, !first_span.now.tokens.empty()};
  }

  // Calls visit(step). A span's steps run from its end, so that under a causal mask the step on the
  // diagonal comes first. They are aligned to its start, because TMA can clip only at an end.
  template <class Visit>
  VARATTN_INLINE void for_each_step(Visit visit) const {
    for (Spans spans = first_span; !spans.now.tokens.empty();) {
      const Span part = spans.now;
      spans.advance();
      const int begin = part.tokens.begin, end = part.tokens.end;
      int first = begin + unsigned(end - begin - 1) / kStepTokens * kStepTokens;
      for (; first >= begin; first -= kStepTokens) {
        const bool last = spans.now.tokens.empty() && first == begin;
        visit(Step{{first, end}, step_note(part, first, last)});
      }
    }
  }

 private:
  const Params& p;
  const Spans first_span;

  VARATTN_INLINE Range seeing_tokens(const Tile& tile) const {
    if (kForest) {
      return kByQueries && tile.live ? seeing_queries(p, tile.sequence) : Range{0, tile.live};
    }
    if (!tile.other_live) return {0, 0};
    constexpr Axis kOther = kByQueries ? Axis::keys : Axis::queries;
    return seen_by_any(p, kOther, tile.other_live, tile.live, 0, {0, tile.other_live});
  }

  VARATTN_INLINE StepNote step_note(Span part, int first, bool last) const {
    const int ahead = lane() % kConsumers * kConsumerStride;
    const int columns = lesser(kStepTokens, part.tokens.end - first);
    const int live = columns - (part.diagonal - first + ahead);
    const Range top = seen_by_any(p, kAxis, live, columns, part.right, {0, 1});
    const Range bottom =
        seen_by_any(p, kAxis, live, columns, part.right, {kConsumerTokens - 1, kConsumerTokens});
    // Keys past a span's end must be masked. Queries there load as zeros, and so add nothing.
    const bool on_edge = bottom.begin > 0 || top.end < (kByQueries ? kStepTokens : columns);
    const bool hidden = bottom.end <= top.begin || note.first + ahead >= note.live_end;
    return {last * StepNote::kLast | on_edge * StepNote::kOnEdge | hidden * StepNote::kAllHidden,
            live, columns, kForest ? part.right : 0};
  }
};

// Calls visit(item) for each item that this block draws.
//
// A block's first ticket is its index, and it draws the others from the list's counter. A ticket
// names one entry under one key head. Past the busy entries, it names 32 under every head, to be
// looked at together: they are still without rows unless the boundaries have changed.
template <Axis kAxis, class Visit>
VARATTN_INLINE void for_each_item(const Params& p, WorkList* list, Visit visit) {
  constexpr unsigned kTogether = 16;  // entries in a row under one head, which share reads
  const Tiling tiling = {p, kAxis, kItemTokens};
  const unsigned entries = tiling.numbers(), heads = p.kv_heads;
  const unsigned busy = (list->busy + kTogether - 1) / kTogether * kTogether;
  const unsigned busy_tickets = busy * heads;
  const unsigned tickets = busy_tickets + (entries + kWarpSize - 1 - busy) / kWarpSize;

  for (unsigned ticket = blockIdx.x; ticket < tickets;) {
    // Each ticket leads to one draw, so the launch's last draw wraps the counter around to 0.
    const unsigned drawn = lane() == 0 ? atomicInc(&list->drawn, tickets - 1) : 0;
    const bool is_busy = ticket < busy_tickets;
    const unsigned index = is_busy ? ticket / kTogether / heads * kTogether + ticket % kTogether
                                   : busy + (ticket - busy_tickets) * kWarpSize + lane();
    const int first_head = is_busy ? ticket / kTogether % heads : 0;
    const int end_head = is_busy ? first_head + 1 : heads;

    WorkList::Entry entry = list->entries()[lesser(index, entries - 1)];
    if (!tiling.is_in(entry.number, entry.sequence)) {
      entry.sequence = tiling.find_sequence(entry.number);
    }
    const bool has_rows = index < entries && tiling.tile(entry.number, entry.sequence).nth >= 0;
    unsigned lanes = __ballot_sync(ptx::kAllLanes, has_rows) & (is_busy ? 1 : ptx::kAllLanes);
    for (; lanes; lanes &= lanes - 1) {
      const int from = __clz(__brev(lanes));
      const int number = __shfl_sync(ptx::kAllLanes, entry.number, from);
      const int sequence = __shfl_sync(ptx::kAllLanes, entry.sequence, from);
      for (int head = first_head; head < end_head; ++head) {
        visit(Item<kAxis>(tiling, tiling.tile(number, sequence), head));
      }
    }
    ticket = gridDim.x + __shfl_sync(ptx::kAllLanes, drawn, 0);
  }
}

}  // namespace varattn
