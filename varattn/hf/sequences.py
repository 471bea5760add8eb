"""Cuts padded and packed rows into sequences, without moving a token.

A sequence's keys are a run of real tokens and the masked ones after it, which `used_k` hides. The
sequences of a document form a chain. A block is a stretch of text or one image. All of its queries,
masked or not, go to its last sequence, so holes break up no tile of queries and two-way attention
reaches across them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.api.packing import boundaries_at, boundaries_of
from varattn.hf.documents import Documents, starts_of
from varattn.hf.transfer import on_the_host


class Rows(NamedTuple):
    """What the cuts depend on. Mask, Pattern and Documents explain each."""

    real: Tensor | None
    cu_seq_lens: Tensor | None
    position_ids: Tensor | None
    groups: Tensor | None
    chunk_origin: Tensor | None
    images: Tensor | None
    first_query: Tensor
    batch: int
    queries: int
    keys: int
    chunk: int
    packable: bool
    seq_idx: Tensor | None = None
    mask_numbers: Tensor | None = None

    def on_the_host(self) -> "Rows":
        return Rows(**on_the_host(self._asdict()))


class Sequences(NamedTuple):
    """Over the flattened (B, Q) queries and (B, K) keys. A plain pack has only the boundaries."""

    cu_q: Tensor
    cu_k: Tensor
    used_k: Tensor | None = None
    parents: Tensor | None = None
    bidirectional: Tensor | None = None


def cut(rows: Rows) -> Sequences:
    """For rows that are on the host."""
    batch, queries, keys, first = rows.batch, rows.queries, rows.keys, int(rows.first_query)
    real = torch.ones(batch, keys, dtype=torch.bool) if rows.real is None else rows.real[:, :keys]
    slot, end = torch.arange(keys), first + queries
    if not rows.packable and queries != keys:  # as in cross-attention: no query is among the keys
        sequences = chains(real, (slot == 0).expand_as(real), None, boundaries_at)
        return sequences._replace(cu_q=sequences.cu_q // keys * queries)
    if first < 0 or end > keys:
        raise ValueError(
            f"the mask has {keys} key slots; it must cover slots {first} to {end}, where the "
            "queries are"
        )

    documents = Documents(rows.cu_seq_lens, rows.position_ids, rows.seq_idx, rows.mask_numbers)
    starts = starts_of(documents, real[:, first:end], rows.groups, first)
    require_no_documents_after_a_prefix(starts, first)
    starts = pad(starts, (0, keys - queries))
    if rows.chunk_origin is not None:
        origin = (slot * starts).cummax(1).values
        origin = torch.where(origin > 0, origin, rows.chunk_origin[:, None])
        starts = starts | ((slot - origin) % rows.chunk == 0)
    # A static cache has unwritten slots after the queries'. They become a document with none.
    images = None if rows.images is None else rows.images[:, :keys]
    sequences = chains(real, starts | (slot == end), images, boundaries_at)
    cu_q = sequences.cu_q // keys * queries + (sequences.cu_q % keys - first).clamp(0, queries)
    if rows.real is None and images is None:
        return Sequences(cu_q, sequences.cu_k)
    return sequences._replace(cu_q=cu_q)


def chains(
    real: Tensor, starts: Tensor, images: Tensor | None, boundaries: Callable[[Tensor], Tensor]
) -> Sequences:
    """The sequences of (B, K) slots that are all queries too, on any device.

    `starts` marks the documents, and `images` numbers each slot's image or is negative.
    `boundaries` turns marks into `cu_seqlens`, and may add empty sequences at the end.
    """
    blocks = starts if images is None else starts | _changes(images.clamp(min=-1))
    cu_k = boundaries(blocks | real & _changes(real))
    slot = torch.arange(real.numel() + 1, dtype=torch.int32, device=real.device)

    def at_cuts(marks: Tensor) -> Tensor:
        return pad(marks.flatten(), (0, 1), value=True)[cu_k[:-1]]

    block_starts = (slot * pad(blocks.flatten(), (0, 1), value=True)).cummax(0).values
    return Sequences(
        block_starts[cu_k],
        cu_k,
        boundaries_of(real.flatten())[cu_k].diff(),
        (slot[: len(cu_k) - 1] - 1).masked_fill(at_cuts(starts), -1),
        None if images is None else at_cuts(images >= 0),
    )


def images_are_blocks(rows: Rows, sequences: Sequences, reach: int) -> bool:
    """Whether chains show each image just what its number does. All is on the host.

    They do unless a document has real tokens of one image in a later block, or one more than
    `reach` slots before a query of that image.
    """
    assert rows.images is not None
    assert sequences.parents is not None
    images = rows.images[:, : rows.keys].flatten()
    slot = (images >= 0).nonzero().flatten()
    sequence = torch.searchsorted(sequences.cu_k, slot, right=True) - 1
    document = (sequences.parents < 0).cumsum(0)[sequence]
    block = _changes(images[None])[0].cumsum(0)[slot]
    real = slot >= 0 if rows.real is None else rows.real[:, : rows.keys].flatten()[slot]
    image = (document * (images.max() + 1) + images[slot]).unique(return_inverse=True)[1]

    def least(values: Tensor) -> Tensor:
        """For each slot, the least value in its image."""
        return values.scatter_reduce(0, image, values, "amin", include_self=False)[image]

    too_far = slot - least(torch.where(real, slot, len(images))) > reach
    return not (real & (block > least(block)) | too_far).any()


def require_no_documents_after_a_prefix(starts: Tensor, prefix: int | Tensor) -> None:
    message = (
        "varattn cannot tell which packed document a cached prefix belongs to; "
        "pass one document a row when the cache is not empty"
    )
    if isinstance(prefix, int) and prefix == 0:
        return
    tracing.require(~starts[:, 1:].any() | (prefix == 0), NotImplementedError, message)


def _changes(x: Tensor) -> Tensor:
    """Where a (B, K) value differs from the one before it in its row."""
    return pad(x[:, 1:] != x[:, :-1], (1, 0))
