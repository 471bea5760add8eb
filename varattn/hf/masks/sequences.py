"""Cuts padded and packed rows into sequences, without moving a token.

A sequence's keys are a run of real tokens and the masked ones after it, which `used_k` hides. The
sequences of a document form a chain. A block is a stretch of text or one image. All of its queries,
masked or not, go to its last sequence, so holes break up no tile of queries and two-way attention
reaches across them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.api.packing import boundaries_at, boundaries_of
from varattn.backends.boundaries import raise_if
from varattn.hf.rows import on_the_host
from varattn.plan import table


class Rows(NamedTuple):
    """What the cuts depend on. Mask, Pattern and Documents explain each."""

    real: Tensor | None
    starts: Tensor | None
    chunk_origin: Tensor | None
    images: Tensor | None
    first_query: Tensor
    batch: int
    queries: int
    keys: int
    chunk: int
    packable: bool


class Cuts(NamedTuple):
    """Sequences over the flattened queries and keys. A plain pack has only the boundaries."""

    cu_q: Tensor
    cu_k: Tensor
    used_k: Tensor | None = None
    parents: Tensor | None = None
    bidirectional: Tensor | None = None


def cut(rows: Rows) -> Cuts:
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

    starts = (slot[:queries] == 0) if rows.starts is None else rows.starts
    starts = starts.expand(batch, queries)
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
        return Cuts(cu_q, sequences.cu_k)
    return sequences._replace(cu_q=cu_q)


def _cut_into_a_table(*fields: Any) -> tuple[Tensor, Tensor]:
    cu_q, cu_k, used_k, parents, _ = cut(Rows(**on_the_host(Rows(*fields[:-1])._asdict())))
    return table.filled(_empty_table(*fields)[0], cu_q, cu_k, parents, used_k)


def _empty_table(*fields: Any) -> tuple[Tensor, Tensor]:
    rows = Rows(*fields[:-1])
    return table.empty(rows.batch * rows.keys, fields[-1])


# `cut` for a traced graph, which can read the batch only when it runs. It takes a device too.
cut_when_run = torch.library.custom_op(
    "varattn::cut_rows",
    _cut_into_a_table,
    mutates_args=(),
    schema="(Tensor? real, Tensor? starts, Tensor? chunk_origin, Tensor? images, Tensor first, "
    "SymInt batch, SymInt queries, SymInt keys, SymInt chunk, bool packable, Device device) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
cut_when_run.register_fake(_empty_table)


def cuts_of_a_row(
    real: Tensor, starts: Tensor, as_a_forest: bool = False, images: Tensor | None = None
) -> Cuts:
    """For (1, K) slots on the host. A row with no masked slot needs no chains."""
    if as_a_forest or images is not None or not real.all():
        return chains(real, starts, images, boundaries_at)
    return Cuts(cu := boundaries_at(starts), cu)


def chains(
    real: Tensor, starts: Tensor, images: Tensor | None, boundaries: Callable[[Tensor], Tensor]
) -> Cuts:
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
    return Cuts(
        block_starts[cu_k],
        cu_k,
        boundaries_of(real.flatten())[cu_k].diff(),
        (slot[: len(cu_k) - 1] - 1).masked_fill(at_cuts(starts), -1),
        None if images is None else at_cuts(images >= 0),
    )


def images_are_blocks(rows: Rows, sequences: Cuts, reach: int) -> bool:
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
    if not isinstance(prefix, int) or prefix != 0:
        raise_if(
            starts[:, 1:].any() & (prefix != 0),
            NotImplementedError,
            "varattn cannot tell which packed document a cached prefix belongs to; pass one "
            "document a row when the cache is not empty",
            wait=True,
        )


def _changes(x: Tensor) -> Tensor:
    """Where a (B, K) value differs from the one before it in its row."""
    return pad(x[:, 1:] != x[:, :-1], (1, 0))
