"""Sorts documents into groups of rows of like length. All of it is on the host."""

from typing import Any, NamedTuple

import numpy as np
import torch

from varattn.backends.forest import Indices
from varattn.hf.rows import Marks


class Group(NamedTuple):
    """The rows that one call of a mixer gets."""

    tokens: Indices  # (R, W): the packed token in each slot, or -1
    rows: Indices  # (R,): which of the documents they are
    columns: slice  # which of their slots
    keys: slice  # the same, or in cross-attention the slots of the source


class Grouping(NamedTuple):
    groups: list[Group]  # the one with the most slots in a row is first
    places: Indices  # for each packed token, where it first is among the groups' slots


def cost_of_a_call(device: torch.device) -> int:
    """In tokens. A call reads the weights and adds to their gradients, and on a GPU it launches."""
    return 64 if device.type == "cpu" else 2048


def grouped(paths: dict[int, Indices], call: float, source: Marks | None = None) -> Grouping:
    """`paths` has the packed token in each slot of each document, or -1.

    A group ends where its pads would cost more than a `call`. `source` (B, S) is for
    cross-attention, and marks each document's keys.
    """
    # Each document's first slot and end, and then those of its source.
    spans: dict[int, tuple[int, ...]] = {
        row: (*_span(path >= 0), *((0, 0) if source is None else _span(source[row])))
        for row, path in paths.items()
    }
    groups: list[list[int]] = []
    box: tuple[int, ...] = (0, 0, 0, 0)  # the span of the last group
    needed = 0
    for row in sorted(spans, key=lambda row: -_size(spans[row])):
        wider = tuple(pick(x) for pick, *x in zip((min, max) * 2, box, spans[row], strict=True))
        needed += _size(spans[row])
        if not groups or (len(groups[-1]) + 1) * _size(wider) - needed > call:
            groups.append([])
            wider, needed = spans[row], _size(spans[row])
        groups[-1].append(row)
        box = spans[groups[-1][0]] = wider  # a group's span is kept under its first row

    found = []
    for rows in groups:
        begin, end, *keys = spans[rows[0]]
        tokens, columns = np.full((len(rows), end - begin), -1), slice(begin, end)
        for line, row in zip(tokens, rows, strict=True):
            line[: len(paths[row][columns])] = paths[row][columns]
        keys_of_it = columns if source is None else slice(*keys)
        found.append(Group(tokens, np.array(rows), columns, keys_of_it))
    return of_groups(sorted(found, key=lambda group: -group.tokens.shape[1]))


def of_groups(groups: list[Group]) -> Grouping:
    slots = np.concatenate([group.tokens.flatten() for group in groups])
    tokens, places = np.unique(slots, return_index=True)
    return Grouping(groups, places[tokens >= 0])


def _span(marks: Marks) -> tuple[int, int]:
    """A source that is all pads keeps them all, as eager attention then sees every one."""
    return int(marks.argmax()), len(marks) - int(marks[::-1].argmax())


def _size(box: Any) -> int:
    return box[1] - box[0] + box[3] - box[2]
