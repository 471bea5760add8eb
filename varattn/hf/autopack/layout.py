"""Places a padded batch's tokens in one row, each shared prefix once. All of it is on the host."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from varattn.backends.forest import Indices
from varattn.hf.masks.sequences import Cuts, cuts_of_a_row
from varattn.hf.rows import Marks

# Every query below a shared stretch spends a tile on it, however few its tokens.
LEAST_SHARED = 16


class Layout(NamedTuple):
    slots: Indices  # (N,): the slot of the flattened batch that each packed token is taken from
    tokens: Indices  # (B, T): each slot's packed token, or -1
    cuts: Callable[..., Cuts]  # it may be given (1, N) numbers of images, as a Pattern has them
    shares: bool


class Segment(NamedTuple):
    """Tokens that some rows have in common. They count among the rows' kept tokens."""

    rows: Indices
    begin: int
    end: int


def lay_out(
    kept: Marks,
    real: Marks,
    starts: Marks,
    keys: list[NDArray[Any]] | None,
    pads_reach: bool = False,
) -> Layout:
    """The layout of the `kept` slots. Each array is (B, T).

    Those that are not `real` are hidden as keys, and `starts` marks each document's first. Rows
    share a prefix over which all `keys` agree. With none, they share nothing.
    """
    # Left pads that reach no real token go apart, so that they do not stop their row sharing.
    left_pads = kept & (real.cumsum(1) == 0) & (keys is not None and not pads_reach)
    kept = kept & ~left_pads
    (batch, width), lengths = kept.shape, kept.sum(1)
    columns = np.argsort(~kept, axis=1, kind="stable")  # each row's kept slots come first
    if keys is None:
        segments = [Segment(np.array([row]), 0, n) for row, n in enumerate(lengths) if n]
    else:
        moved = [np.take_along_axis(x, columns, 1) for x in (real, *keys)]
        segments = list(trie(np.stack(moved, axis=2, dtype=np.int64), lengths))

    ordinals = np.full((batch, width), -1)  # the packed token of each row's nth kept slot
    slots, firsts, befores, count = [], [], [], 0
    for rows, begin, end in segments:
        ordinals[rows, begin:end] = np.arange(count, count + end - begin)
        slots.append(rows[0] * width + columns[rows[0], begin:end])
        firsts.append(count)
        befores.append(ordinals[rows[0], begin - 1] if begin else -1)
        count += end - begin
    tokens, apart = np.empty_like(ordinals), np.flatnonzero(left_pads)
    np.put_along_axis(tokens, columns, ordinals, 1)
    tokens.flat[apart] = count + np.arange(len(apart))
    firsts += range(count, count + len(apart))
    befores += [-1] * len(apart)

    taken, shares = np.concatenate([*slots, apart]), count < lengths.sum()
    marks = starts.flatten()[taken]
    marks[firsts] = True
    seen, begun = (torch.from_numpy(x)[None] for x in (real.flatten()[taken], marks))

    def cuts(images: torch.Tensor | None = None) -> Cuts:
        found = cuts_of_a_row(seen, begun, max(befores) >= 0, images)
        if found.parents is not None:  # the segment at firsts[n] follows token befores[n]
            owners = np.searchsorted(found.cu_k.numpy(), [firsts, befores], side="right") - 1
            found.parents.numpy()[owners[0]] = owners[1]
        return found

    return Layout(taken, tokens, cuts, bool(shares))


def trie(keys: Indices, lengths: Indices) -> Iterator[Segment]:
    """The segments of (B, T, fields) rows, in preorder. The loop is over branches, not tokens."""
    batch, width, _ = keys.shape
    keys[np.arange(width) >= lengths[:, None]] = -1  # so that pads do not decide the order
    # Sorted by their bytes, rows that begin alike are neighbours.
    order = keys.reshape(batch, -1).view(f"V{keys[0].nbytes}")[:, 0].argsort(kind="stable")
    keys, lengths = keys[order], lengths[order]
    same = np.logical_and.accumulate((keys[1:] == keys[:-1]).all(2), axis=1).sum(1)
    common = np.minimum(same, lengths[1:])  # of each row with the next

    def branches(first: int, end: int, depth: int) -> list[tuple[int, int, int]]:
        """The runs of these rows that go on together for long enough, the last first."""
        splits = first + 1 + np.flatnonzero(common[first : end - 1] < depth + LEAST_SHARED)
        edges = [first, *splits.tolist(), end]
        return [(edges[n - 1], edges[n], depth) for n in range(len(edges) - 1, 0, -1)]

    waiting = branches(0, batch, 0)
    while waiting:
        first, end, depth = waiting.pop()
        alone = end - first == 1
        reach = int(lengths[first] if alone else common[first : end - 1].min())
        if reach > depth:
            yield Segment(order[first:end], depth, reach)
        if not alone:
            waiting += branches(first, end, reach)
