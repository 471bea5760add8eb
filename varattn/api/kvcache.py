"""`flash_attn_with_kvcache`, with flash-attn 2.8's argument names, order and defaults."""

from typing import Any

import torch
from torch import Tensor

from varattn.api.cache_rows import CacheRows, write
from varattn.api.flash_attn import flag, in_python, lse_by_row, most_splits
from varattn.api.rotary import rotated
from varattn.backends.boundaries import read_sequences
from varattn.backends.call import UNBOUNDED
from varattn.plan import BatchPlan, checks
from varattn.plan.checks import NO_WINDOW
from varattn.plan.describe import describe_batch, describe_call

_DIMS = ("batch", "tokens", "heads", "head size")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to a cache in place, if they are given, and attend to it. Forward only.

    On a GPU or under `torch.compile`, a query whose position is past the rotary tables gets NaN.

    Args:
        q: (B, Sq, H, D).
        k_cache: (rows, slots, Hkv, D), or with `block_table` (pages, page size, Hkv, D).
        v_cache: The same with Dv.
        k: (B, Sn, Hkv, D). It is written from slot `cache_seqlens` on.
        v: (B, Sn, Hkv, Dv).
        rotary_cos: (positions, n). Rotates 2n elements of each head of q and k. A new key's
            position is its slot. Query i's is `cache_seqlens`, plus i if causal or windowed.
        rotary_sin: The same.
        cache_seqlens: (B,) or one integer: the slots in use before this call, pads included.
        cache_batch_idx: (B,). Each sequence's row of the cache.
        cache_leftpad: (B,). The slot of each sequence's first key.
        block_table: (B, n). Each sequence's pages.
        softmax_scale, causal, window_size, softcap, alibi_slopes: As in `varlen_attention`.
        rotary_interleaved: Pair neighbouring elements, and not the two halves.
        num_splits: The most splits of a decoding sequence's keys; 0 is 64.
        return_softmax_lse: Return `(out, lse)`. The LSE is (B, H, Sq).

    Returns:
        The output, (B, Sq, H, Dv).
    """
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        checks.require_tensor(name, x, *_DIMS)
        checks.require_device(name, x, "q", q.device)
    batch, queries = q.shape[:2]
    if k is not None or v is not None:
        _check_new(batch, k, v, k_cache, v_cache, cache_seqlens)
    splits = most_splits(num_splits)
    with_lse = flag("return_softmax_lse", return_softmax_lse)
    interleaved = flag("rotary_interleaved", rotary_interleaved)

    appended = 0 if k is None else k.shape[1]
    rows = CacheRows(
        k_cache, v_cache, batch, appended, cache_seqlens, cache_batch_idx, cache_leftpad,
        block_table,
    )  # fmt: skip
    cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    described = describe_batch(
        cu_seqlens if queries == 1 else cu_seqlens * queries,
        queries,
        seqused_k=rows.keys,
        causal=flag("causal", causal),
        window_size=in_python("window_size", window_size),
        block_table=rows.table,
    )._replace(slots=rows.slots, splits=splits)
    plan = BatchPlan(described)
    scale, softcap = in_python("softmax_scale", softmax_scale), in_python("softcap", softcap)

    if k is not None:  # the append needs a table whose pages have been checked
        call = describe_call(
            described, q.flatten(0, 1), k_cache, v_cache, alibi_slopes, None, scale, softcap
        )
        if rows.readable:
            read_sequences(call)
    if rotary_cos is not None or rotary_sin is not None:
        in_order = described.left != UNBOUNDED or described.right != UNBOUNDED
        q, k = _rotate(q, k, rotary_cos, rotary_sin, rows, in_order, interleaved)
    replaced = []
    if k is not None and v is not None:
        replaced = rows.append(k, v)
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            # The cache does not tie k and v to the result. This does, so that a backward raises.
            q = q + (k[:0].sum() + v[:0].sum()).to(q.dtype)

    try:
        out, lse = plan(
            q.flatten(0, 1), k_cache, v_cache,
            softmax_scale=scale, softcap=softcap, alibi_slopes=alibi_slopes, return_lse=True,
        )  # fmt: skip
    except Exception:  # such as a backend's refusal
        write(replaced)
        raise
    out = out.unflatten(0, (batch, queries))
    return (out, lse_by_row(lse, q)) if with_lse else out


def _check_new(
    batch: int, k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Any
) -> None:
    if k is None or v is None or cache_seqlens is None:
        missing = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ValueError(f"{missing} is None; appending needs all of k, v and cache_seqlens")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        checks.require_tensor(name, new, *_DIMS)
        checks.require_device(name, new, "q", cache.device)
        if new.dtype != cache.dtype:
            raise TypeError(f"{name} is {new.dtype}; it must be {name}_cache's {cache.dtype}")
        if new.shape != (wanted := (batch, k.shape[1], *cache.shape[2:])):
            raise ValueError(f"{name} has shape {tuple(new.shape)}; it must be {wanted}")


def _rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Any,
    sin: Any,
    rows: CacheRows,
    in_order: bool,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Unless they are `in_order`, all queries take the first one's position."""
    if k is None:
        raise ValueError("rotary_cos and rotary_sin rotate q and the new keys; pass k and v too")
    for name, x in (("rotary_cos", cos), ("rotary_sin", sin)):
        checks.require_tensor(name, x, "positions", "pairs")
        checks.require_device(name, x, "q", q.device)
        if not x.is_floating_point():
            raise TypeError(f"{name} is {x.dtype}; it must have a floating-point dtype")
    if sin.shape != cos.shape or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"they must have one, with at most {q.shape[3] // 2} pairs"
        )
    queries, keys = q.shape[1] if in_order else 1, k.shape[1]
    needed = rows.longest + max(queries - keys, 0) if rows.readable else rows.room
    if len(cos) < needed:
        raise ValueError(
            f"rotary_cos has {len(cos)} positions; it must have {needed}"
            + ("" if rows.readable else ", enough for a full cache")
        )
    wanted = rows.positions(max(queries, keys))
    positions = wanted.clamp(0, len(cos) - 1)
    cos, sin = cos[positions], sin[positions]
    if queries > keys:  # a query may then lie past the table's end, where it must not look right
        cos = cos.masked_fill((positions != wanted)[..., None], torch.nan)
    return (
        rotated(q, cos[:, :queries], sin[:, :queries], interleaved),
        rotated(k, cos[:, :keys], sin[:, :keys], interleaved),
    )
