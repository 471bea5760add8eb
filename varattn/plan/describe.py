"""Turns a user's arguments into a Batch and a Call, or says which is wrong. Reads no GPU memory."""

from typing import Any

import torch
from torch import Tensor

from varattn.backends.call import INDEX_FIELDS, KERNEL_DTYPES, Batch, Call
from varattn.plan import checks

_PACK = ("tokens", "heads", "head size")
_PAGES = ("pages", "page size", "heads", "head size")


def describe_batch(
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = checks.NO_WINDOW,
    backend: str | None = None,
    parents: Tensor | None = None,
    bidirectional: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Batch:
    """Check the arguments of `Plan`."""
    checks.require_indices(
        cu_seqlens, cu_seqlens_k, seqused_q, seqused_k, parents, bidirectional, block_table
    )
    left, right = checks.window(window_size)
    if checks.require_flag("causal", causal):
        right = 0
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; it must be a backend's name or None")
    longest_q = longest_k = checks.hint("max_seqlen", max_seqlen)
    if max_seqlen_k is not None or cu_seqlens_k is not None:
        longest_k = checks.hint("max_seqlen_k", max_seqlen_k)
    cu_k = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    if parents is not None or bidirectional is not None:
        checks.require_fit_for_a_forest(cu_k is not cu_seqlens, bidirectional is not None, right)
    return Batch(
        cu_seqlens, cu_k, seqused_q, seqused_k, parents, bidirectional, block_table, None,
        longest_q, longest_k, left, right, backend, 0,
    )  # fmt: skip


def describe_call(
    batch: Batch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Call:
    """Check the arguments of one layer, apply autocast and draw the dropout seed."""
    cu_q, cu_k, used_q, used_k, parents, bidirectional, block_table, slots = batch[:INDEX_FIELDS]
    longest_q, longest_k, left, right, backend, splits = batch[INDEX_FIELDS:]
    kv_dims = _PACK if block_table is None else _PAGES
    for name, x, dims in (("q", q, _PACK), ("k", k, kv_dims), ("v", v, kv_dims)):
        # A quick look first, as a call costs more than most tensors need.
        plain = type(x) is Tensor and not x.is_nested and x.layout is torch.strided
        if not plain or x.ndim != len(dims):
            checks.require_tensor(name, x, *dims)
    # The batch's own check may be out of date: a tensor can be resized in place.
    own_cu_k = None if cu_k is cu_q else cu_k
    checks.require_indices(cu_q, own_cu_k, used_q, used_k, parents, bidirectional, block_table)
    device = q.device
    for name, x in (("k", k), ("v", v), ("cu_seqlens", cu_q)):
        if x.device != device:
            checks.require_device(name, x, "q", device)
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        q, k, v = autocast(device.type, q, k, v)
    heads, head_size = checks.require_matching(q, k, v)
    if slopes is not None:
        shapes = [(heads,), (cu_q.shape[0] - 1, heads)]
        checks.require_per_head("alibi_slopes", slopes, shapes, device)
    if sinks is not None:
        checks.require_per_head("sinks", sinks, [(heads,)], device)

    checks.require_flag("return_lse", return_lse)
    scale = head_size**-0.5
    if softmax_scale is not None:
        scale = checks.factor("softmax_scale", softmax_scale)
    softcap = checks.factor("softcap", softcap)
    if softcap < 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or 0 for no cap")
    dropout_p = checks.number("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be at least 0 and less than 1")
    seed = draw_seed(device) if dropout_p > 0 else None
    return Call(
        q, k, v, cu_q, cu_k, used_q, used_k, parents, bidirectional, block_table, slots,
        slopes, sinks, seed,
        longest_q, longest_k, left, right, scale, softcap, dropout_p, backend, splits,
    )  # fmt: skip


def autocast(device_type: str, q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Cast to autocast's dtype as SDPA does, which leaves float64 alone.

    A cache is read in place, so there q takes the cache's dtype.
    """
    in_place = k.ndim == 4 and k.dtype == v.dtype and k.dtype in KERNEL_DTYPES
    dtype = k.dtype if in_place else torch.get_autocast_dtype(device_type)
    if dtype == q.dtype == k.dtype == v.dtype:
        return q, k, v
    return [x.to(dtype) if x.dtype in KERNEL_DTYPES else x for x in (q, k, v)]


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, on the device, so checkpointing and CUDA graphs treat it as usual."""
    return torch.randint(2**62, (1,), device=device)
