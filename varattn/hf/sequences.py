"""Cuts padded and packed rows into sequences, on the host, after one read from the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.api.packing import boundaries_at, boundaries_of
from varattn.hf.documents import Documents, starts_of


class Rows(NamedTuple):
    """What the cuts depend on. Mask, Pattern and Documents explain each."""

    real: Tensor | None
    cu_seq_lens: Tensor | None
    position_ids: Tensor | None
    groups: Tensor | None
    chunk_origin: Tensor | None
    has_images: Tensor | None
    first_query: Tensor
    batch: int
    queries: int
    keys: int
    chunk: int
    own_keys: bool
    seq_idx: Tensor | None = None
    mask_numbers: Tensor | None = None

    def on_the_host(self) -> "Rows":
        away = {n: x for n, x in self._asdict().items() if isinstance(x, Tensor) and not x.is_cpu}
        if not away:
            return self
        device = next(iter(away.values())).device
        whole = torch.cat(
            [_as_integers(x).flatten().to(device, torch.int64) for x in away.values()]
        ).cpu()
        pieces = zip(away.items(), whole.split([x.numel() for x in away.values()]), strict=True)
        restored: dict[str, Any] = {name: _restored(y, x) for (name, x), y in pieces}
        return self._replace(**restored)


def _as_integers(x: Tensor) -> Tensor:
    """Fractions, as position ids may be, travel as their bits."""
    return x.float().view(torch.int32) if x.is_floating_point() else x


def _restored(integers: Tensor, like: Tensor) -> Tensor:
    values = integers.int().view(torch.float32) if like.is_floating_point() else integers
    return values.view(like.shape).to(like.dtype)


class Sequences(NamedTuple):
    """Over the flattened (B, Q) queries and (B, K) keys."""

    cu_q: Tensor
    cu_k: Tensor
    used_q: Tensor
    used_k: Tensor
    real_q: Tensor  # (B * Q,)
    real_k: Tensor  # (B * K,)
    has_holes: bool  # padding lies among a sequence's used keys


def cut(rows: Rows) -> Sequences:
    batch, queries, keys, first = rows.batch, rows.queries, rows.keys, int(rows.first_query)
    real = torch.ones(batch, keys, dtype=torch.bool) if rows.real is None else rows.real[:, :keys]
    documents = Documents(rows.cu_seq_lens, rows.position_ids, rows.seq_idx, rows.mask_numbers)
    if not rows.own_keys and (
        queries != keys or not starts_of(documents, real, rows.groups)[:, 1:].any()
    ):
        return _every_query(real, queries)

    end, slot = first + queries, torch.arange(keys)
    if first < 0 or end > keys:
        raise ValueError(
            f"the mask has {keys} key slots; it must cover slots {first} to {end}, where the "
            "queries are"
        )
    real = real & (slot < end)  # a static cache has unwritten slots after the queries'
    starts = starts_of(documents, real[:, first:end], rows.groups, first)
    require_no_documents_after_a_prefix(starts, first)
    starts = pad(starts, (0, keys - queries))
    if rows.chunk_origin is not None:
        origin = (slot * starts).cummax(1).values
        origin = torch.where(origin > 0, origin, rows.chunk_origin[:, None])
        starts = starts | ((slot - origin) % rows.chunk == 0)

    follows_real = pad(real[:, :-1], (1, 0))
    has_holes = bool((real & ~follows_real & ~starts & (real.cumsum(1) > 1)).any())
    # Without holes, each run of padding becomes a sequence with no used rows, so no token is moved.
    cu_k = boundaries_at(starts | (slot == end if has_holes else real != follows_real))
    cu_q = cu_k // keys * queries + (cu_k % keys - first).clamp(0, queries)
    real_q, real_k = real[:, first:end].flatten(), real.flatten()
    used = cu_q.diff(), cu_k.diff()
    if not has_holes:
        used = boundaries_of(real_q)[cu_q].diff(), boundaries_of(real_k)[cu_k].diff()
    return Sequences(cu_q, cu_k, *used, real_q, real_k, has_holes)


def require_no_documents_after_a_prefix(starts: Tensor, prefix: int | Tensor) -> None:
    message = (
        "varattn cannot tell which packed document a cached prefix belongs to; "
        "pass one document a row when the cache is not empty"
    )
    if isinstance(prefix, int) and prefix == 0:
        return
    tracing.require(~starts[:, 1:].any() | (prefix == 0), NotImplementedError, message)


def _every_query(real: Tensor, queries: int) -> Sequences:
    """One sequence a row, as in cross-attention, where the padding is the keys' alone."""
    (batch, keys), has_holes = real.shape, bool((real[:, 1:] & ~real[:, :-1]).any())
    row = torch.arange(batch + 1, dtype=torch.int32)
    cu_q, cu_k = row * queries, row * keys
    used_k = cu_k.diff() if has_holes else real.sum(1, dtype=torch.int32)
    real_q = real.new_ones(batch * queries)
    return Sequences(cu_q, cu_k, cu_q.diff(), used_k, real_q, real.flatten(), has_holes)
