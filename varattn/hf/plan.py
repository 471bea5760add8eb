"""Turns a mask and a batch's documents into a Plan, or into a dense mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn import tracing
from varattn.api.packing import boundaries_of, longest
from varattn.backends.call import UNBOUNDED
from varattn.hf import telling
from varattn.hf.boundaries import with_chunks, with_row_starts
from varattn.hf.closures import Pattern
from varattn.hf.documents import Documents, starts_of, within_documents
from varattn.hf.mask import Mask
from varattn.hf.sequences import Rows, cut, require_no_documents_after_a_prefix
from varattn.plan import Plan


class Planned(NamedTuple):
    """What a layer calls, on the flattened (B, Q) queries and each row's first `keys` slots."""

    attend: Callable[..., Tensor]
    keys: int
    # With holes in a document, it takes only these of the flattened tokens.
    query_rows: Tensor | None = None
    key_rows: Tensor | None = None


class Packed(NamedTuple):
    """The arguments of a Planned, before they go to a layer's device."""

    keys: int
    window: tuple[int, int]
    cu_q: Tensor
    cu_k: Tensor
    longest_q: int | Tensor | None
    longest_k: int | Tensor | None
    used_q: Tensor | None = None
    used_k: Tensor | None = None
    query_rows: Tensor | None = None
    key_rows: Tensor | None = None

    def on(self, device: torch.device) -> Planned:
        plan = Plan(
            self.cu_q.to(device),
            self.longest_q,
            cu_seqlens_k=self.cu_k.to(device),
            max_seqlen_k=self.longest_k,
            seqused_q=to_device(self.used_q, device),
            seqused_k=to_device(self.used_k, device),
            window_size=self.window,
        )
        return Planned(
            plan, self.keys, to_device(self.query_rows, device), to_device(self.key_rows, device)
        )


class Dense(NamedTuple):
    """A mask for the dense path; None when every key is seen."""

    seen: Tensor | None

    def on(self, device: torch.device) -> "Dense":
        return Dense(to_device(self.seen, device))


def to_device(x: Tensor | None, device: torch.device) -> Tensor | None:
    return None if x is None else x.to(device)


def work_out(mask: Mask, documents: Documents, dense: bool, cut_rows: Callable[..., Any]) -> Any:
    """A Packed, a Dense, or what `cut_rows` gives. Each has `on(device)`.

    `cut_rows(mask, pattern, rows)` is for a batch whose sequences cannot be found without reading
    it. It gives None if only a dense mask is exact.
    """
    pattern, first = mask.pattern, mask.first_query
    if dense or pattern is None:
        return dense_mask(mask, documents)
    if mask.pooled == -1 and mask.real is not None:  # the model reads a pad's output
        return dense_mask(mask, documents)
    if pattern.right != 0 and mask.packable and mask.queries != mask.keys:
        # Attention both ways over a cache: eager attention also sees its unwritten slots.
        return dense_mask(mask, documents)
    if tracing.is_mapped_over(mask.real, pattern.groups, *documents.forms):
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
        None if pattern.images is None else (pattern.images >= 0).any(),
        first if isinstance(first, Tensor) else torch.full((), first, device="cpu"),
        *(mask.batch, mask.queries, mask.keys, pattern.chunk, mask.own_keys),
        documents.seq_idx,
        documents.mask_numbers,
    )
    packed = cut_rows(mask, pattern, rows)
    return dense_mask(mask, documents) if packed is None else packed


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
        cu, most = with_row_starts(documents.cu_seq_lens, batch, queries, device), documents.longest
        if Documents(None, *documents.forms[1:]).has_a_form:
            starts_of(documents, mask.real_queries())  # it raises if they disagree
    elif not documents.has_a_form and pattern.groups is None and mask.real is None:
        row = torch.arange(batch + 1, dtype=torch.int32, device=device)
        cu, most = row * queries, queries
        if not mask.packable:
            return Packed(keys, window, cu, row * keys, queries, keys)
    else:
        return None

    if mask.real is None:
        cu = with_chunks(cu, pattern.chunk, batch * queries) if pattern.chunk else cu
        return Packed(keys, window, cu, cu, most, most)
    if pattern.counts_slots or pattern.chunk:
        return None
    # Sorting moves the pads behind the last sequence, and unlike dropping them needs no read.
    real = mask.real[:, :keys].flatten()
    real_first = (~real).to(torch.uint8).argsort(stable=True)
    cu = boundaries_of(real)[cu]
    return Packed(keys, window, cu, cu, most, most, None, None, real_first, real_first)


def cut_on_the_host(mask: Mask, pattern: Pattern, rows: Rows) -> Packed | None:
    """The sequences, after one read from the device. None if only a dense mask is exact."""
    rows, window = rows.on_the_host(), pattern.window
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
        return Packed(rows.keys, window, cu_q, cu_k, longest(used_q), longest(used_k), *used)
    if pattern.counts_slots and min(pattern.left, pattern.right or UNBOUNDED) < rows.keys - 1:
        return None  # a window spans slots, holes included, so the tokens cannot be gathered
    cu_q, cu_k = boundaries_of(real_q)[cu_q], boundaries_of(real_k)[cu_k]
    hints = longest(cu_q.diff()), longest(cu_k.diff())
    kept = real_q.nonzero().flatten(), real_k.nonzero().flatten()
    return Packed(rows.keys, window, cu_q, cu_k, *hints, None, None, *kept)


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
