"""Turns a mask and a batch's documents into the arguments of one packed call, or a dense mask."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn.api.packing import boundaries_of, longest
from varattn.backends.call import UNBOUNDED
from varattn.hf.closures import Pattern
from varattn.hf.documents import (
    Documents,
    starts_of,
    with_chunks,
    with_row_starts,
    within_documents,
)
from varattn.hf.mask import Mask
from varattn.hf.sequences import Rows, cut, require_no_documents_after_a_prefix


class Packed(NamedTuple):
    """Sequences over the flattened (B, Q) queries and the first `keys` slots of each row."""

    keys: int
    cu_q: Tensor
    cu_k: Tensor
    longest_q: int | Tensor | None
    longest_k: int | Tensor | None
    used_q: Tensor | None = None
    used_k: Tensor | None = None
    # With holes in a document, the sequences are over these rows instead.
    query_rows: Tensor | None = None
    key_rows: Tensor | None = None
    # As in Call, for a plan that torch.compile may not look into.
    extent: Tensor | None = None
    real_k: Tensor | None = None


class Dense(NamedTuple):
    """A mask for the dense path; None when every key is seen."""

    seen: Tensor | None


def plan(mask: Mask, keywords: Documents, device: torch.device, dense: bool) -> Packed | Dense:
    """Worked out by the first layer of a forward pass, and kept on the mask for the others."""
    documents = mask.documents.completed_by(keywords) if mask.packable else Documents()
    if torch.compiler.is_compiling():  # a checkpointed layer may change nothing outside itself
        known = mask.plans.get("ahead")
        return _moved(
            _work_out(mask, documents, dense) if dense or known is None else known, device
        )

    key = (id(documents.cu_seq_lens), id(documents.position_ids), dense)
    if key not in mask.plans:
        mask.plans[key] = documents, _work_out(mask, documents, dense)  # which keeps the ids alive
    if (key, device) not in mask.plans:
        mask.plans[key, device] = _moved(mask.plans[key][1], device)
    return mask.plans[key, device]


def plan_ahead(mask: Mask) -> None:
    """What stands in for the first layer's work under torch.compile."""
    mask.plans["ahead"] = _work_out(mask, mask.documents, False)


def _moved(how: Packed | Dense, device: torch.device) -> Packed | Dense:
    stay = ("extent", "longest_q", "longest_k")
    moved: list[Any] = [
        x.to(device) if isinstance(x, Tensor) and name not in stay else x
        for name, x in zip(how._fields, how, strict=True)
    ]
    return Dense(*moved) if isinstance(how, Dense) else Packed(*moved)


def _work_out(mask: Mask, documents: Documents, dense: bool) -> Packed | Dense:
    pattern, first, tracing = mask.pattern, mask.first_query, torch.compiler.is_compiling()
    if dense or pattern is None or (tracing and pattern.images is not None):
        return dense_mask(mask, documents)
    if mask.pooled == -1 and mask.real is not None:
        return dense_mask(mask, documents)
    if pattern.right != 0 and mask.packable and mask.queries != mask.keys:
        return dense_mask(
            mask, documents
        )  # both ways over a cache, whose unwritten slots eager sees
    if isinstance(first, int) and first == 0 and pattern.images is None:
        packed = _with_no_read(mask, pattern, documents)
        if packed is not None:
            return packed

    rows = Rows(
        mask.real,
        documents.cu_seq_lens,
        documents.position_ids,
        pattern.groups,
        pattern.chunk_origin,
        None if pattern.images is None else (pattern.images >= 0).any(),
        first if isinstance(first, Tensor) else torch.full((), first, device="cpu"),
        *(mask.batch, mask.queries, mask.keys, pattern.chunk, mask.own_keys),
    )
    if tracing:
        table, extent = _cut_unseen(*rows, mask.device)
        real = None if mask.real is None else mask.real.flatten()
        used_q, used_k = table[2, :-1], table[3, :-1]
        return Packed(mask.keys, table[0], table[1], 0, 0, used_q, used_k, None, None, extent, real)
    return _after_one_read(mask, pattern, rows.on_the_host()) or dense_mask(mask, documents)


def _with_no_read(mask: Mask, pattern: Pattern, documents: Documents) -> Packed | None:
    batch, queries, device = mask.batch, mask.queries, mask.device
    keys = queries if mask.packable else mask.keys
    if keys > mask.keys:
        return None
    if documents.cu_seq_lens is not None:
        cu, most = with_row_starts(documents.cu_seq_lens, batch, queries, device), documents.longest
    elif documents.position_ids is None and pattern.groups is None and mask.real is None:
        row = torch.arange(batch + 1, dtype=torch.int32, device=device)
        cu, most = row * queries, queries
        if not mask.packable:
            return Packed(keys, cu, row * keys, queries, keys)
    else:
        return None

    if mask.real is None:
        cu = with_chunks(cu, pattern.chunk, batch * queries) if pattern.chunk else cu
        return Packed(keys, cu, cu, most, most)
    if pattern.counts_slots or pattern.chunk:
        return None
    real = mask.real[:, :keys].flatten()
    real_first = (~real).to(torch.uint8).argsort(stable=True)
    cu = boundaries_of(real)[cu]
    return Packed(keys, cu, cu, most, most, None, None, real_first, real_first)


def _after_one_read(mask: Mask, pattern: Pattern, rows: Rows) -> Packed | None:
    """None if only a dense mask is exact."""
    pools_a_pad = (
        mask.pooled == 0
        and pattern.right != 0
        and rows.real is not None
        and not rows.real[:, 0].all()
    )
    if rows.has_images or pools_a_pad:
        return None
    if mask.packable:  # so that a cache's unwritten slots are not copied
        rows = rows._replace(keys=min(mask.keys, int(rows.first_query) + mask.queries))
    cu_q, cu_k, used_q, used_k, real_q, real_k, has_holes = cut(rows)
    if not has_holes:
        used = () if real_k.all() else (used_q, used_k)
        return Packed(rows.keys, cu_q, cu_k, longest(used_q), longest(used_k), *used)
    if pattern.counts_slots and min(pattern.left, pattern.right or UNBOUNDED) < rows.keys - 1:
        return None  # a window counts slots, holes included
    cu_q, cu_k = boundaries_of(real_q)[cu_q], boundaries_of(real_k)[cu_k]
    hints = longest(cu_q.diff()), longest(cu_k.diff())
    kept = real_q.nonzero().flatten(), real_k.nonzero().flatten()
    return Packed(rows.keys, cu_q, cu_k, *hints, None, None, *kept)


def _cut_into_table(*fields: Any) -> tuple[Tensor, Tensor]:
    """The sequences at a size that the shapes alone decide, and their true extent on the host."""
    rows = Rows(*fields[:-1]).on_the_host()
    sequences = cut(rows)
    table, _ = _room_for_table(*fields)
    for line, values in zip(table.zero_(), sequences[:4], strict=True):
        line[: len(values)] = values
    hints = map(longest, (sequences.used_q, sequences.used_k))
    return table, torch.tensor([len(sequences.used_q), *hints, sequences.has_holes], device="cpu")


def _room_for_table(*fields: Any) -> tuple[Tensor, Tensor]:
    rows, device = Rows(*fields[:-1]), fields[-1]
    table = torch.empty(4, rows.batch * rows.keys + 1, dtype=torch.int32, device=device)
    return table, torch.empty(4, dtype=torch.int64, device="cpu")


_cut_unseen = torch.library.custom_op(
    "varattn::cut",
    _cut_into_table,
    mutates_args=(),
    schema="(Tensor? real, Tensor? cu_seq_lens, Tensor? position_ids, Tensor? groups, "
    "Tensor? chunk_origin, Tensor? has_images, Tensor first_query, SymInt batch, SymInt queries, "
    "SymInt keys, SymInt chunk, bool own_keys, Device place) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_cut_unseen.register_fake(_room_for_table)


def dense_mask(mask: Mask, documents: Documents) -> Dense:
    if mask.build is None:
        return Dense(None)
    seen, first = mask.build(), mask.first_query
    if documents.cu_seq_lens is None and documents.position_ids is None:
        return Dense(seen)
    real = seen.new_ones(mask.batch, mask.queries)
    if mask.real is not None:
        real = mask.real[:, torch.arange(mask.queries, device=mask.device) + first]
    starts = starts_of(documents, real)
    require_no_documents_after_a_prefix(starts, first)
    return Dense(within_documents(seen, starts))
