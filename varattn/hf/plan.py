"""Turns a mask and a batch's document boundaries into the arguments of one packed call."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.boundaries import may_read, read_boundaries
from varattn.call import UNBOUNDED
from varattn.hf.mask import Mask
from varattn.packing import boundaries_at, boundaries_of, document_starts, longest


class Documents(NamedTuple):
    """What a batch says of its documents. `cu_seq_lens`, over its flattened tokens, comes first."""

    cu_seq_lens: Tensor | None
    position_ids: Tensor | None
    longest: int | Tensor | None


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


class Dense(NamedTuple):
    """A mask for SDPA; None when every key is seen."""

    seen: Tensor | None


def plan(mask: Mask, documents: Documents) -> Packed | Dense:
    """Worked out by the first layer of a forward pass, and kept on the mask for the others."""
    if mask.memo is not None:
        known, result = mask.memo
        same_ids = known.position_ids is documents.position_ids
        if same_ids and known.cu_seq_lens is documents.cu_seq_lens:
            return result
    result = _work_out(mask, documents)
    mask.memo = (documents, result)
    return result


def _work_out(mask: Mask, documents: Documents) -> Packed | Dense:
    if mask.queries == 1:  # a decoding step: SDPA reads the cache where it lies
        return Dense(mask.dense())
    keys = mask.first_query + mask.queries  # a static cache has unwritten slots after these
    if mask.first_query < 0 or keys > mask.keys:
        raise ValueError(
            f"the mask has {mask.keys} key slots; it must cover slots {mask.first_query} to "
            f"{keys}, where the queries are"
        )
    banded = mask.cells is None and (keys == mask.keys or mask.pattern.right == 0)
    whole = mask.real is None and mask.pattern.documents is None and not mask.first_query
    if banded and whole and documents.cu_seq_lens is not None:
        cu = with_row_starts(documents.cu_seq_lens, mask.batch, mask.queries, mask.device)
        return Packed(keys, cu, cu, documents.longest, documents.longest)

    real = mask.real
    if real is None:
        real = torch.ones(mask.batch, mask.keys, dtype=torch.bool, device=mask.device)
    starts = _starts(mask, documents, real[:, mask.first_query : keys])
    real, starts = torch.cat([real[:, :keys], starts], dim=1).cpu().split([keys, mask.queries], 1)
    if mask.first_query:
        if starts[:, 1:].any():
            raise NotImplementedError(
                "varattn cannot tell which packed document a cached prefix belongs to; "
                "pass one document a row when the cache is not empty"
            )
        starts = pad(starts, (0, mask.first_query))

    packed = _pack(mask, real, starts) if banded else None
    if packed is not None:
        return Packed._make(x.to(mask.device) if isinstance(x, Tensor) else x for x in packed)
    seen = mask.dense()
    if starts[:, 1:].any():
        seen = within_documents(seen, pad(starts.to(mask.device), (0, mask.keys - keys)), keys)
    return Dense(seen)


def with_row_starts(cu_seq_lens: Tensor, batch: int, width: int, device: torch.device) -> Tensor:
    """The boundaries, and one more at each end of each row. A repeat is an empty sequence."""
    if cu_seq_lens.ndim != 1 or cu_seq_lens.is_floating_point() or not len(cu_seq_lens):
        raise ValueError(
            f"cu_seq_lens_q is {cu_seq_lens.dtype} of shape {tuple(cu_seq_lens.shape)}; it must be "
            "one row of integers, over the flattened batch"
        )
    if may_read(cu_seq_lens):
        read_boundaries("cu_seq_lens_q", cu_seq_lens, batch * width)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device) * width
    return torch.cat([cu_seq_lens.to(rows).clamp(0, batch * width), rows]).sort().values


def starts_at(cu_seq_lens: Tensor, batch: int, width: int, device: torch.device) -> Tensor:
    """(B, width): true at each boundary and each row's start."""
    starts = torch.zeros(batch * width + 1, dtype=torch.bool, device=device)
    starts.index_fill_(0, with_row_starts(cu_seq_lens, batch, width, device).long(), True)
    return starts[:-1].view(batch, width)


def within_documents(seen: Tensor | None, starts: Tensor, queries: int) -> Tensor:
    """Narrow a boolean or additive mask by `starts` (B, K). The queries are the first slots."""
    document = starts.cumsum(1)
    together = document[:, None, :queries, None] == document[:, None, None, :]
    if seen is None:
        return together
    return seen & together if seen.dtype == torch.bool else torch.where(together, seen, -torch.inf)


def _starts(mask: Mask, documents: Documents, real: Tensor) -> Tensor:
    """(B, Q): true at each row's start and each document's."""
    ids = documents.position_ids
    if documents.cu_seq_lens is not None:
        starts = starts_at(documents.cu_seq_lens, mask.batch, mask.queries, mask.device)
    elif ids is not None and ids.ndim == 2:  # more dimensions hold an image's axes, not documents
        if ids.shape[0] not in (1, mask.batch) or ids.shape[1] != mask.queries:
            raise ValueError(
                f"position_ids has shape {tuple(ids.shape)}; it must be "
                f"(1 or {mask.batch}, {mask.queries})"
            )
        # Pads hold filler. Give each the id of the real token before it, or else one below all.
        slot = torch.arange(1, mask.queries + 1, device=mask.device)
        ids = pad(ids.to(mask.device).long().expand_as(real), (1, 0), value=-(2**63))
        starts = document_starts(ids.gather(1, (slot * real).cummax(1).values)) & real
    else:
        starts = torch.zeros_like(real)
    if mask.pattern.documents is not None:
        starts[:, 1:] |= mask.pattern.documents.diff(dim=1) != 0
    starts[:, 0] = True
    return starts


def _pack(mask: Mask, real: Tensor, starts: Tensor) -> Packed | None:
    """Sequences from (B, keys) flags on the host; None if only a dense mask is exact."""
    keys, skipped = real.shape[1], mask.first_query
    follows_real = pad(real[:, :-1], (1, 0))
    has_holes = (real & ~follows_real & ~starts & (real.cumsum(1) > 1)).any()
    if has_holes and (mask.pattern.left != UNBOUNDED or mask.pattern.right not in (0, UNBOUNDED)):
        return None  # a window counts slots, holes included

    # Without holes, each run of padding is a sequence of which nothing is used, and nothing moves.
    cu_k = boundaries_at(starts if has_holes else starts | (real != follows_real))
    cu_q = cu_k // keys * mask.queries + (cu_k % keys - skipped).clamp(min=0)
    real_q, real_k = real[:, skipped:].flatten(), real.flatten()
    real_before_q, real_before_k = boundaries_of(real_q)[cu_q], boundaries_of(real_k)[cu_k]
    used_q, used_k = real_before_q.diff(), real_before_k.diff()
    hints = longest(used_q), longest(used_k)
    if has_holes:
        rows = real_q.nonzero().flatten(), real_k.nonzero().flatten()
        return Packed(keys, real_before_q, real_before_k, *hints, None, None, *rows)
    if real.all():
        return Packed(keys, cu_q, cu_k, *hints)
    return Packed(keys, cu_q, cu_k, *hints, used_q, used_k)
