"""Turns a mask and a batch's documents into a Plan, or into a dense mask."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn import tracing
from varattn.api import parallel
from varattn.api.packing import longest
from varattn.hf import telling
from varattn.hf.boundaries import padded_boundaries, with_chunks, with_row_starts
from varattn.hf.closures import Pattern
from varattn.hf.documents import Documents, starts_of, within_documents
from varattn.hf.mask import Mask, PackedRow
from varattn.hf.sequences import (
    Rows,
    Sequences,
    chains,
    cut,
    images_are_blocks,
    require_no_documents_after_a_prefix,
)
from varattn.plan import Plan


class Planned(NamedTuple):
    """What a layer calls, on the flattened (B, Q) queries and each row's first `keys` slots."""

    attend: Callable[..., Tensor]
    keys: int


class Packed(NamedTuple):
    """The arguments of a Planned, before they go to a layer's device."""

    keys: int
    window: tuple[int, int]
    sequences: Sequences
    longest_q: int | Tensor | None
    longest_k: int | Tensor | None
    group: Any = None  # the ranks, if each has one slice of the sequences' tokens

    def on(self, device: torch.device) -> Planned:
        cu_q, cu_k, used_k, parents, bidirectional = self.sequences
        plan = Plan(
            to_device(cu_q, device),
            self.longest_q,
            cu_seqlens_k=to_device(cu_k, device),
            max_seqlen_k=self.longest_k,
            seqused_k=to_device(used_k, device),
            window_size=self.window,
        )
        if parents is not None:
            plan._make_forest(to_device(parents, device), to_device(bidirectional, device))
        if self.group is not None:
            return Planned(functools.partial(parallel.attend, plan, self.group), self.keys)
        return Planned(plan, self.keys)


class Dense(NamedTuple):
    """A mask for the dense path; None when every key is seen."""

    seen: Tensor | None

    def on(self, device: torch.device) -> "Dense":
        return Dense(to_device(self.seen, device))


def to_device(x: Any, device: torch.device) -> Any:
    """A copy from the host that blocked would also wait for the work before it."""
    return None if x is None else x.to(device, non_blocking=device.type == "cuda")


def work_out(mask: Mask, documents: Documents, dense: bool, cut_rows: Callable[..., Any]) -> Any:
    """A Packed, a Dense, or what `cut_rows` gives. Each has `on(device)`.

    `cut_rows(mask, pattern, rows)` is for a batch whose sequences cannot be found without reading
    it. It gives None if only a dense mask is exact.
    """
    pattern, first = mask.pattern, mask.first_query
    if mask.row is not None:
        return _of_a_packed_row(mask, mask.row, None if dense else pattern)
    if dense or pattern is None:
        return dense_mask(mask, documents)
    if pattern.right != 0 and mask.packable and mask.queries != mask.keys:
        # Attention both ways over a cache: eager attention also sees its unwritten slots.
        return dense_mask(mask, documents)
    if tracing.is_mapped_over(mask.real, pattern.groups, pattern.images, *documents.forms):
        return dense_mask(mask, documents)  # each of vmap's examples would need its own plan
    if isinstance(first, int) and first == 0 and pattern.images is None:
        packed = _with_no_read(mask, pattern, documents)
        if packed is not None:
            return packed

    tracing.refuse_onnx_export()
    _refuse_jit_trace()
    rows = Rows(
        mask.real,
        documents.cu_seq_lens,
        documents.position_ids,
        pattern.groups,
        pattern.chunk_origin,
        pattern.images,
        first if isinstance(first, Tensor) else torch.full((), first, device="cpu"),
        *(mask.batch, mask.queries, mask.keys, pattern.chunk, mask.packable),
        documents.seq_idx,
        documents.mask_numbers,
    )
    packed = cut_rows(mask, pattern, rows)
    return dense_mask(mask, documents) if packed is None else packed


def _of_a_packed_row(mask: Mask, row: PackedRow, pattern: Pattern | None) -> Packed:
    """The model has been judged by its config. Its masks show whether that was right."""
    if (
        pattern is None
        or not mask.packable
        or (mask.batch, mask.queries, mask.keys) != (1, row.tokens, row.tokens)
        or (row.shares and pattern.right != 0)
        or 0 < pattern.chunk < row.width
        or (min(pattern.left, pattern.right or row.width) < row.width - 1 and not row.keeps_holes)
    ):
        raise NotImplementedError(row.unfit)
    if pattern.images is not None:
        telling.raise_if((pattern.images >= 0).any(), NotImplementedError, row.unfit)
    return _with_hints(mask.keys, pattern, row.sequences, row.group)


def _with_hints(keys: int, pattern: Pattern, sequences: Sequences, group: Any = None) -> Packed:
    """For sequences that are on the host."""
    known = tracing.values_are_known()
    most_q, most_k = (longest(cu.diff()) if known else None for cu in sequences[:2])
    return Packed(keys, pattern.window, sequences, most_q, most_k, group)


def _refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "torch.jit.trace would fix this batch's padding and documents in varattn's plan for "
            'every later batch; use torch.export or torch.compile, or attn_implementation="sdpa"'
        )


def _with_no_read(mask: Mask, pattern: Pattern, documents: Documents) -> Packed | None:
    batch, queries, device = mask.batch, mask.queries, mask.device
    keys, window = queries if mask.packable else mask.keys, pattern.window
    if keys > mask.keys:
        return None
    if documents.cu_seq_lens is not None:
        most = documents.longest
        if mask.real is not None:
            return _masked_with_no_read(mask, pattern, documents, keys)
        cu = with_row_starts(documents.cu_seq_lens, batch, queries, device)
        if Documents(None, *documents.forms[1:]).has_a_form:
            starts_of(documents, mask.real_queries())  # it raises if they disagree
    elif not documents.has_a_form and pattern.groups is None and mask.real is None:
        row = torch.arange(batch + 1, dtype=torch.int32, device=device)
        cu, most = row * queries, queries
        if not mask.packable:
            return Packed(keys, window, Sequences(cu, row * keys), queries, keys)
    else:
        return None
    cu = with_chunks(cu, pattern.chunk, batch * queries) if pattern.chunk else cu
    return Packed(keys, window, Sequences(cu, cu), most, most)


def _masked_with_no_read(
    mask: Mask, pattern: Pattern, documents: Documents, keys: int
) -> Packed | None:
    """It has as many sequences as there could be, so on the CPU a read is better."""
    if pattern.chunk or _reads_for_free(mask.device):
        return None
    real = mask.real_queries()
    sequences = chains(real, starts_of(documents, real), None, padded_boundaries)
    return Packed(keys, pattern.window, sequences, documents.longest, documents.longest)


def _reads_for_free(device: torch.device) -> bool:
    return device.type == "cpu" and tracing.values_are_known()


def cut_on_the_host(mask: Mask, pattern: Pattern, rows: Rows) -> Packed | None:
    """The sequences, after one read from the device. None if only a dense mask is exact."""
    rows = rows.on_the_host()
    if mask.packable:  # so that a cache's unwritten slots are not copied
        rows = rows._replace(keys=min(mask.keys, int(rows.first_query) + mask.queries))
    has_images = rows.images is not None and bool((rows.images >= 0).any())
    if has_images and (pattern.right != 0 or pattern.chunk):
        return None
    sequences = cut(rows)
    if has_images and not images_are_blocks(rows, sequences, pattern.left_outside_images):
        return None
    return _with_hints(rows.keys, pattern, sequences)


def dense_mask(mask: Mask, documents: Documents) -> Dense:
    if mask.build is None:
        return Dense(None)
    seen, first = mask.build(), mask.first_query
    if not documents.has_a_form:
        return Dense(seen)
    starts = starts_of(documents, mask.real_queries(), prefix=first)
    require_no_documents_after_a_prefix(starts, first)
    if mask.real is None and documents.position_ids is not None:
        _refuse_cuts_among_images(seen, starts, documents.position_ids)
    return Dense(within_documents(seen, starts))


def _refuse_cuts_among_images(seen: Tensor, starts: Tensor, ids: Tensor) -> None:
    """With no mask and no cache, the mask that transformers builds is cut at ties and fractions."""
    if seen.shape[2] != seen.shape[3]:
        return
    steps = ids.to(seen.device).diff(dim=1)
    cut_off = ~seen[:, 0].diagonal(-1, 1, 2) & ~starts[:, 1:] & ((steps == 0) | (steps % 1 != 0))
    telling.raise_if(
        cut_off.any(),
        NotImplementedError,
        "transformers has cut this row wherever its position_ids repeat or are fractions, in a "
        "mask that varattn must use whole; give the batch an attention_mask of ones",
    )
