"""Cuts a pack into buckets: padded batches of queries and keys, whose scores come a tile at a time.

Sequences of about one length share a bucket. In a forest, each sequence with descendants has one
more, in which its keys meet all of their queries.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from varattn.backends import decoding, dropout
from varattn.backends.boundaries import Sequences
from varattn.backends.call import UNBOUNDED, Call
from varattn.backends.forest import Indices

_TILE = 256  # queries, and keys
_BUCKET_ELEMENTS = 2**20  # sequences share a bucket until a tile's scores or rows reach this size


class _Side:
    """A bucket's queries or keys: n batches of the pack's rows, padded to the longest, L."""

    def __init__(self, rows: Indices, real: Any, call: Call) -> None:
        device = call.q.device
        self.kv_heads, self.dtype = call.kv_heads, call.sum_dtype
        self.length = rows.shape[1]
        self.rows = torch.from_numpy(np.where(real, rows, 0)).to(device)  # (n, L)
        self.padding = torch.from_numpy(~real).to(device)
        self.real = torch.from_numpy(np.flatnonzero(real)).to(device)

    def gather(self, packed: Tensor) -> Tensor:
        """(T, Hkv * G, D) to (n, Hkv, L * G, D), with zeros for padding."""
        return self.cleaned(packed[self.rows], slice(None))

    def cleaned(self, rows: Tensor, some: slice) -> Tensor:
        """`gather`'s result for some of the L, from their rows, which it may overwrite."""
        return self.by_row(rows.to(self.dtype).masked_fill_(self.padding[:, some, None, None], 0))

    def by_row(self, x: Tensor) -> Tensor:
        """(n, L, Hkv * G, D) to (n, Hkv, L * G, D)."""
        return x.unflatten(2, (self.kv_heads, -1)).transpose(1, 2).flatten(2, 3).contiguous()

    def scatter(self, packed: Tensor, padded: Tensor, add: bool = False) -> None:
        """The reverse of `gather`. `packed` may also be (T, Hkv, G)."""
        rows = padded.unflatten(2, (self.length, -1)).transpose(1, 2)
        rows = rows.reshape(-1, *packed.shape[1:])[self.real]
        places = self.rows.flatten()[self.real]
        packed[places] = packed[places] + rows if add else rows.to(packed.dtype)

    def gather_stat(self, stat: Tensor) -> Tensor:
        """(Hkv, T, G) to (n, Hkv, L * G, 1)."""
        return self.gather(stat.transpose(0, 1).flatten(1)[..., None])


class Queries(NamedTuple):
    """Which queries a bucket has. Each array is (n, L)."""

    sequence: Indices
    query: Indices  # its number in that sequence; padding if that is not in use
    gap: Indices  # the key slots from the first of the bucket's keys to that sequence's first


class Bucket:
    """The keys of n sequences, and some queries for each. Tiles are (n, Hkv, queries * G, keys)."""

    def __init__(self, layout: "Layout", members: Indices, queries: Queries) -> None:
        self.call = call = layout.call
        self.group, (sequence, query, gap) = call.group, queries
        k_lengths = layout.k_lengths[members, None]
        key = np.arange(k_lengths.max())
        self.keys = _Side(layout.k_starts[members, None] + key, key < k_lengths, call)
        in_use = query < layout.q_lengths[sequence]
        self.queries = _Side(layout.q_starts[sequence] + query, in_use, call)
        self.q = self.queries.gather(call.q)
        if call.block_table is None:
            self.k, self.v = self.keys.gather(call.k), self.keys.gather(call.v)
        else:
            self._places = _places_in_cache(call, call.block_table, members, self.keys)

        position, self.low, self.high = layout.windows(queries, k_lengths)
        self.row_position, self.row_low, self.row_high, self.row_gap = (
            self._by_token(torch.from_numpy(x).to(call.q.device))
            for x in (position, self.low, self.high, gap)
        )
        if call.slopes is not None:
            slopes = call.slopes.expand(len(layout.q_lengths), -1)[torch.tensor(sequence)]
            self.row_slope = self.queries.by_row(slopes[..., None])

    def tile_of(self, name: str, keys: slice) -> Tensor:
        """Some keys of "k" or "v". A cache is gathered one tile at a time, never whole."""
        if self.call.block_table is None:
            return getattr(self, name)[:, :, keys]
        page, slot = (x[:, keys] for x in self._places)
        return self.keys.cleaned(getattr(self.call, name)[page, slot], keys)

    def _by_token(self, x: Tensor) -> Tensor:
        """(n, L) to (n, 1, L * G, 1)."""
        return x.repeat_interleave(self.group, dim=1)[:, None, :, None]

    def by_head(self, x: Tensor, rows: slice) -> Tensor:
        """(H,) to (1, Hkv, rows, 1)."""
        tokens = (rows.stop - rows.start) // self.group
        return x.reshape(-1, self.keys.kv_heads, self.group).repeat(1, 1, tokens)[..., None]

    def row_tiles(self) -> Iterator[slice]:
        for start in range(0, self.queries.length, _TILE):
            yield slice(start * self.group, min(start + _TILE, self.queries.length) * self.group)

    def key_tiles(self, rows: slice) -> Iterator[slice]:
        low, high = self._ranges(rows)
        stop = int(high.max())
        for start in range(int(low.min()), stop, _TILE):
            yield slice(start, min(start + _TILE, stop))

    def _ranges(self, rows: slice) -> tuple[Indices, Indices]:
        tokens = slice(rows.start // self.group, rows.stop // self.group)
        return self.low[:, tokens], self.high[:, tokens]

    def logits(self, rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        """The tile's logits in the units of q.k, and the softcap's tanh if there is one."""
        call = self.call
        x = self.q[:, :, rows] @ self.tile_of("k", keys).mT
        j = torch.arange(keys.start, keys.stop, device=x.device)
        tanh = None
        if call.softcap:
            tanh = x.mul_(call.scale / call.softcap).tanh_()
            x = tanh * (call.softcap / call.scale)
        if call.slopes is not None:
            x -= self.row_slope[:, :, rows] * (self.row_position[:, :, rows] - j).abs()
        low, high = self._ranges(rows)
        if low.max() > keys.start or high.min() < keys.stop:
            unseen = (j < self.row_low[:, :, rows]) | (j >= self.row_high[:, :, rows])
            x.masked_fill_(unseen, -torch.inf)
        return x, tanh

    def kept(self, rows: slice, keys: slice) -> Tensor | None:
        """0 for a dropped element and 1 / (1 - p) for a kept one; None without dropout."""
        call = self.call
        if call.seed is None:
            return None
        head = self.by_head(torch.arange(call.q.shape[1], device=call.q.device), rows)
        row = self._by_token(self.queries.rows)[:, :, rows]
        key = torch.arange(keys.start, keys.stop, device=call.q.device) - self.row_gap[:, :, rows]
        kept = dropout.kept(call.seed, head, row, key, call.dropout_p)
        return kept.to(call.sum_dtype) / (1 - call.dropout_p)


def _places_in_cache(
    call: Call, block_table: Tensor, members: Indices, keys: _Side
) -> tuple[Tensor, Tensor]:
    """The page and the slot of each of a bucket's (n, L) keys. Padding gets the first of all."""
    row, page_size = torch.from_numpy(members).to(block_table.device)[:, None], call.k.shape[1]
    slot = (
        keys.rows if call.slots is None else call.slots[row, keys.rows].masked_fill(keys.padding, 0)
    )
    return block_table[row, slot // page_size].masked_fill(keys.padding, 0), slot % page_size


class Layout:
    """A call's sequences, as arrays with an entry for each."""

    def __init__(self, call: Call, sequences: Sequences) -> None:
        self.call, self.forest = call, sequences.forest
        self.q_starts, self.q_lengths, self.k_starts, self.k_lengths = sequences.spans()
        if call.block_table is not None:
            self.k_starts = np.zeros_like(self.k_starts)
        self.offsets = self.k_lengths - self.q_lengths  # each first query's position
        self.rights = np.full_like(self.offsets, call.right)
        if self.forest is not None:  # positions count slots, used or not
            self.key_slots = np.diff(sequences.cu_k)
            self.offsets = self.key_slots - np.diff(sequences.cu_q)
        if call.bidirectional is not None:
            self.rights[call.bidirectional.cpu().numpy()] = UNBOUNDED

    def own_buckets(self) -> Iterator[Bucket]:
        """Every query that is in use, against the keys of its own sequence."""
        call, lengths = self.call, (self.q_lengths, self.k_lengths)
        live = np.flatnonzero(self.q_lengths)
        # Two length classes an octave, on each side.
        q_class, k_class = (np.ceil(2 * np.log2(x[live] + 1)) for x in lengths)
        classes = q_class * 64 + k_class
        # A sequence that decodes is alone in its bucket, so that no other shapes its products.
        few = self.q_lengths * call.group <= decoding.most_rows(call)
        classes = np.where((few & (self.q_lengths < self.k_lengths))[live], -1 - live, classes)
        width = max(call.q.shape[2], call.v.shape[-1])
        for alike in (live[classes == one] for one in np.unique(classes)):
            queries, keys = (int(x[alike].max()) for x in lengths)
            elements = call.q.shape[1] * max(queries, keys) * max(min(keys, _TILE), width)
            size = max(1, _BUCKET_ELEMENTS // elements)
            for start in range(0, len(alike), size):
                members = alike[start : start + size]
                index = np.arange(self.q_lengths[members].max())
                sequence, index = np.broadcast_arrays(members[:, None], index)
                yield Bucket(self, members, Queries(sequence, index, np.zeros_like(index)))

    def ancestor_buckets(self) -> Iterator[Bucket]:
        """Each sequence's keys, against those queries of its descendants that see any."""
        if self.forest is None:
            return
        depths = self.forest.over_ancestors(self.key_slots)
        firsts = np.concatenate([[0], self.q_lengths.cumsum()])
        every_sequence = np.repeat(np.arange(len(depths)), self.q_lengths)
        for b, end in enumerate(self.forest.ends):
            if firsts[b + 1] == firsts[end] or not self.k_lengths[b]:
                continue
            sequence = every_sequence[firsts[b + 1] : firsts[end]]
            index = np.arange(firsts[b + 1], firsts[end]) - firsts[sequence]
            queries = Queries(sequence, index, depths[sequence] - depths[b])
            _, low, high = self.windows(queries, self.k_lengths[b])
            if (seeing := low < high).any():
                yield Bucket(self, np.array([b]), Queries(*(x[None, seeing] for x in queries)))

    def windows(self, queries: Queries, keys: Indices) -> tuple[Indices, Indices, Indices]:
        """Each query's position, and the keys [low, high) that it sees. Padding sees none."""
        sequence, index, gap = queries
        position = index + self.offsets[sequence] + gap
        low = np.clip(position - self.call.left, 0, keys)
        high = np.clip(position + self.rights[sequence] + 1, 0, keys)
        return position, low, np.where(index < self.q_lengths[sequence], high, 0)
