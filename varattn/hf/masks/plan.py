"""Turns a mask and a batch's documents into a Plan, or into a dense mask.

A pass makes one Plan for each kind of mask, with at most one read from the device. `cu_seq_lens_q`
needs none, unless the batch has images, or an `attention_mask` on a model with chunks. Nor does
`seq_idx`, but a GPU's launches are then sized for as many documents as there are tokens.

Under `fullgraph=True`, a model that could attend to images gets a dense mask. Before torch 2.14, so
do windows, and packed batches that have neither `cu_seq_lens_q` nor a cache. An error that depends
on a tensor's values is there an assertion, which on a GPU ends the process's use of that card.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.api import parallel
from varattn.api.packing import longest
from varattn.backends.boundaries import raise_if
from varattn.hf.forward.documents import Documents, within_documents
from varattn.hf.masks import sequences
from varattn.hf.masks.mask import UNFIT, Mask, PackedRow, Pattern
from varattn.hf.masks.sequences import Cuts, Rows
from varattn.hf.rows import on_the_host, to_device
from varattn.plan import BatchPlan, table
from varattn.plan.cu_seqlens import padded_boundaries, with_chunks
from varattn.plan.describe import describe_batch


class Planned(NamedTuple):
    """What a layer calls, on the flattened (B, Q) queries and each row's first `keys` slots."""

    attend: Callable[..., Tensor]
    keys: int


# For a layer's device: a Planned, or a mask for the dense path, which is None if every key is seen.
OnDevice = Callable[[torch.device], Planned | Tensor | None]


def work_out(mask: Mask, documents: Documents | None, dense: bool) -> OnDevice:
    pattern, first = mask.pattern, mask.first_query
    if mask.row is not None:
        return _of_a_packed_row(mask, mask.row, None if dense else pattern)
    found, starts = None, None if documents is None else documents.starts
    if not dense and pattern is not None:
        # Attention both ways over a cache: eager attention also sees its unwritten slots.
        sees_ahead = pattern.right != 0 and mask.packable and mask.queries != mask.keys
        # Each of vmap's examples would need a plan of its own.
        mapped = tracing.is_mapped_over(mask.real, pattern.groups, pattern.images, starts)
        dense = sees_ahead or mapped
        if not dense and isinstance(first, int) and first == 0 and pattern.images is None:
            found = _with_no_read(mask, pattern, documents)
        if not dense and found is None:
            found = _after_one_read(mask, pattern, with_their_cuts(documents, pattern.groups))
    return functools.partial(to_device, dense_mask(mask, documents)) if found is None else found


def _planner(keys: int, pattern: Pattern, cuts: Cuts, hints: Any = None, group: Any = None) -> Any:
    """Without `hints` the cuts are on the host. With `group`, each rank has one slice of them."""
    if hints is None:
        hints = [longest(cu.diff()) if tracing.values_are_known() else None for cu in cuts[:2]]

    def on(device: torch.device) -> Planned:
        cu_q, cu_k, used_k, parents, bidirectional = (to_device(x, device) for x in cuts)
        of_keys = {"cu_seqlens_k": cu_k, "max_seqlen_k": hints[1], "seqused_k": used_k}
        batch = describe_batch(cu_q, hints[0], **of_keys, window_size=pattern.window)
        if parents is not None:  # unlike Plan's keywords, this lets the keys have own boundaries
            batch = batch._replace(parents=parents, bidirectional=bidirectional)
        plan = BatchPlan(batch)
        attend = plan if group is None else functools.partial(parallel.attend, plan, group)
        return Planned(attend, keys)

    return on


def _of_a_packed_row(mask: Mask, row: PackedRow, pattern: Pattern | None) -> OnDevice:
    """The model has been judged by its config. Its masks show whether that was right."""
    tokens = mask.queries if row.tokens is None else row.tokens
    if (
        pattern is None
        or not mask.packable
        or (mask.batch, mask.queries, mask.keys) != (1, tokens, tokens)
        or (pattern.right != 0 and row.shares)
        or 0 < pattern.chunk < row.width
        or (min(pattern.left, pattern.right or row.width) < row.width - 1 and not row.keeps_holes)
    ):
        raise NotImplementedError(UNFIT)
    if pattern.images is not None:
        raise_if((pattern.images >= 0).any(), NotImplementedError, UNFIT)
    return _planner(mask.keys, pattern, row.cuts, group=row.group)


def _with_no_read(mask: Mask, pattern: Pattern, documents: Documents | None) -> OnDevice | None:
    batch, queries, device = mask.batch, mask.queries, mask.device
    keys = queries if mask.packable else mask.keys
    if keys > mask.keys:
        return None
    if documents is not None and documents.cu_seq_lens is not None:
        cu, most = documents.cu_seq_lens, documents.longest
        if mask.real is not None:
            # This makes as many sequences as there could be, so on the CPU a read is better.
            if pattern.chunk or _reads_for_free(device):
                return None
            cuts = sequences.chains(mask.real_queries(), documents.starts, None, padded_boundaries)
            return _planner(keys, pattern, cuts, (most, most))
    elif documents is None and pattern.groups is None and mask.real is None:
        row = torch.arange(batch + 1, dtype=torch.int32, device=device)
        cu, most = row * queries, queries
        if not mask.packable:
            return _planner(keys, pattern, Cuts(cu, row * keys), (queries, keys))
    else:
        return None
    cu = with_chunks(cu, pattern.chunk, batch * queries) if pattern.chunk else cu
    return _planner(keys, pattern, Cuts(cu, cu), (most, most))


def _reads_for_free(device: torch.device) -> bool:
    return device.type == "cpu" and tracing.values_are_known()


def with_their_cuts(documents: Documents | None, groups: Tensor | None) -> Tensor | None:
    """The documents' starts, and those of `groups`, which is transformers' own numbering."""
    starts = None if documents is None else documents.starts
    if groups is None or (documents is not None and documents.cu_seq_lens is not None):
        return starts
    cuts = groups.diff(dim=1) != 0
    if documents is not None and (ids := documents.position_ids) is not None:
        # transformers cuts wherever the ids do not rise by one. That suits only ids that count.
        ties = pad(ids.diff(dim=1) == 0, (1, 0)) & ~documents.starts
        cuts = cuts & (~(ties | (ids % 1 != 0)).any(1, keepdim=True) | (ids.diff(dim=1) == 1))
    cuts = pad(cuts, (1, 0), value=True)
    return cuts if starts is None else starts | cuts


def _after_one_read(mask: Mask, pattern: Pattern, starts: Tensor | None) -> OnDevice | None:
    """None if only a dense mask is exact."""
    tracing.refuse_onnx_export()
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "varattn does not support torch.jit.trace, which would record this batch's padding and "
            "document boundaries as constants, and use them for every later batch; use "
            'torch.export or torch.compile, or attn_implementation="sdpa"'
        )
    first = mask.first_query
    first = first if isinstance(first, Tensor) else torch.full((), first, device="cpu")
    sizes = (mask.batch, mask.queries, mask.keys, pattern.chunk, mask.packable)
    rows = Rows(mask.real, starts, pattern.chunk_origin, pattern.images, first, *sizes)
    if not tracing.values_are_known():
        if pattern.images is not None:  # whether chains can describe them is not known yet
            return None
        cuts, extent = sequences.cut_when_run(*rows, mask.device)
        fixed = extent, pattern.window
        return lambda on: Planned(functools.partial(table.attend, cuts.to(on), *fixed), mask.keys)
    rows = Rows(**on_the_host(rows._asdict()))
    if mask.packable:  # so that a cache's unwritten slots are not copied
        rows = rows._replace(keys=min(mask.keys, int(rows.first_query) + mask.queries))
    cuts, reach = sequences.cut(rows), pattern.left_outside_images
    has_images = rows.images is not None and bool((rows.images >= 0).any())
    fit = not has_images or not (pattern.right or pattern.chunk)
    if not fit or (has_images and not sequences.images_are_blocks(rows, cuts, reach)):
        return None
    return _planner(rows.keys, pattern, cuts)


def dense_mask(mask: Mask, documents: Documents | None) -> Tensor | None:
    seen = None if mask.build is None else mask.build()
    if seen is None or documents is None:
        return seen
    starts, ids = documents.starts, documents.position_ids
    sequences.require_no_documents_after_a_prefix(starts, mask.first_query)
    if mask.real is None and ids is not None and seen.shape[2] == seen.shape[3]:
        steps = ids.diff(dim=1)
        is_cut = ~seen[:, 0].diagonal(-1, 1, 2) & ~starts[:, 1:]
        raise_if(
            (is_cut & ((steps == 0) | (steps % 1 != 0))).any(),
            NotImplementedError,
            "transformers has taken repeated or fractional position_ids for the starts of new "
            "documents, and varattn cannot correct its mask; pass an attention_mask of ones",
        )
    return within_documents(seen, starts)
