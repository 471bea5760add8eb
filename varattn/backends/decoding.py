"""Which sequences decode, and the room that their splits need on a GPU.

A sequence with few queries has too few tiles to fill a chip. So the keys that it sees are split
into runs, each run gives a partial softmax, and those are merged in order. The runs depend on that
sequence alone, so its bits do not depend on its batch. csrc/splits.h has the arithmetic.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from varattn.backends.call import Call

SPLIT_UNIT = 256  # keys
TILE_ROWS = 16
PARTIAL_EXTRAS = 4  # floats after a partial output: its row's maximum and sum, and padding
_MOST_SPLITS = 64  # unless the call names a number
_MOST_ROWS = 128
_PROGRAMS_WANTED, _LEAST_PROGRAMS_A_TILE = 32, 4  # the first is for each multiprocessor


def most_rows(call: Call) -> int:
    """A sequence decodes if its queries times the group size are at most this, which may be 0."""
    if call.is_forest or call.seed is not None or call.group > _MOST_ROWS:
        return 0
    return call.group + -call.group % TILE_ROWS


def most_splits(call: Call) -> int:
    """For a sequence of one query. One of n has an nth as many, and at least 1."""
    return call.splits or _MOST_SPLITS


class Grids(NamedTuple):
    """A GPU's two launches. A program takes every nth split or row, for a second axis of n."""

    rows: int
    splits: tuple[int, int]
    merge: tuple[int, int]
    partials: tuple[int, int]  # the workspace's rows and heads

    def workspace(self, like: Tensor) -> Tensor:
        """`like` has the output's head size."""
        width = like.shape[2] + PARTIAL_EXTRAS
        return like.new_empty(*self.partials, width, dtype=torch.float32)


def grids(call: Call, multiprocessors: int, most_programs: int) -> Grids | None:
    """None if the usual kernel takes every sequence, as in self-attention."""
    queries, sequences, rows = len(call.q), len(call.cu_q) - 1, most_rows(call)
    tiles = sequences * call.kv_heads * (rows // TILE_ROWS)
    cached, splits = call.block_table is not None, most_splits(call)
    if not (queries and 0 < tiles <= most_programs and (cached or call.key_slots > queries)):
        return None
    # These bound the kernels' `first_partial`, and what follows it for the last sequence.
    units, most_queries = -(-call.key_slots // SPLIT_UNIT), rows // call.group
    if cached:
        partials = sequences * call.group * min(most_queries * units, max(splits, most_queries))
    else:
        partials = (call.key_slots // SPLIT_UNIT + sequences + 1) * rows
    programs = max(_PROGRAMS_WANTED * multiprocessors // tiles, _LEAST_PROGRAMS_A_TILE)
    merge = (sequences * call.kv_heads, call.group)
    return Grids(
        rows, (tiles, min(programs, splits, units or 1)), merge, (partials or 1, call.kv_heads)
    )
