"""What each way of batching costs, from the examples' lengths alone.

Grouping by length shuffles, and then sorts 50 batches at a time, as Trainer's sampler does.
Best-fit packing fills rows of `max_length` from 1,000 examples at a time, as TRL does, and unfilled
room counts as waste. The bound on the speed-up is a ratio of tokens, so it leaves out the optimizer
and attention's square.
"""

import bisect
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Lengths = NDArray[np.int64]
_GROUPED_BATCHES = 50  # transformers' sampler sorts this many batches at a time
_PACKED_TOGETHER = 1000  # examples; TRL packs each such group by itself


class Cost(NamedTuple):
    slots: int  # tokens processed, padding included
    steps: int


def costs(lengths: Lengths, batch: int, max_length: int) -> dict[str, Cost]:
    """For one pass, in the order given. The lengths are at most `max_length`."""
    steps, rows = -(-len(lengths) // batch), _packed_rows(lengths, max_length)
    return {
        "pad_to_max_length": Cost(len(lengths) * max_length, steps),
        "pad_to_longest": Cost(padded_slots(lengths, batch), steps),
        "length_grouping": Cost(padded_slots(_grouped(lengths, batch), batch), steps),
        "flattening": Cost(int(lengths.sum()), steps),
        "bfd_packing": Cost(rows * max_length, -(-rows // batch)),
    }


def padded_slots(lengths: Lengths, batch: int) -> int:
    starts = np.arange(0, len(lengths), batch)
    return int(np.maximum.reduceat(lengths, starts) @ np.diff(starts, append=len(lengths)))


def _grouped(lengths: Lengths, batch: int) -> Lengths:
    size = batch * min(max(len(lengths) // (4 * batch), 1), _GROUPED_BATCHES)
    shuffled = np.random.RandomState(0).permutation(lengths)
    return np.concatenate([-np.sort(-shuffled[i : i + size]) for i in range(0, len(lengths), size)])


def _packed_rows(lengths: Lengths, width: int) -> int:
    """Best fit decreasing: the longest example first, into the fullest row that has room."""
    rows = 0
    for start in range(0, len(lengths), _PACKED_TOGETHER):
        rooms: list[int] = []
        for length in sorted(lengths[start : start + _PACKED_TOGETHER].tolist(), reverse=True):
            at = bisect.bisect_left(rooms, length)
            bisect.insort(rooms, (rooms.pop(at) if at < len(rooms) else width) - length)
        rows += len(rooms)
    return rows
