"""Drop-ins for flash-attn 2.8, with its argument names, order and defaults.

`deterministic` changes nothing, as both of its values get a deterministic backward.
`return_attn_probs` gives `(out, lse, None)`.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn.api.attention import varlen_attention
from varattn.plan.checks import NO_WINDOW, require_flag, require_integer, require_tensor

_PACKED_DIMS = ("tokens", "heads", "head size")
_BATCHED_DIMS = ("batch", *_PACKED_DIMS)
_MOST_SPLITS = 128  # flash-attn's limit


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over a pack: q (Tq, H, D), and k and v (Tk, Hkv, D). The LSE is (H, Tq).

    With `block_table`, k and v are (pages, page size, Hkv, D).
    """
    flag("deterministic", deterministic)
    with in_their_own_dtype(q, k, v):
        result = varlen_attention(
            q,
            k,
            v,
            cu_seqlens_q,
            max_seqlen_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_k=max_seqlen_k,
            causal=flag("causal", causal),
            window_size=in_python("window_size", window_size),
            softmax_scale=in_python("softmax_scale", softmax_scale),
            softcap=in_python("softcap", softcap),
            alibi_slopes=alibi_slopes,
            dropout_p=in_python("dropout_p", dropout_p),
            return_lse=flag("return_attn_probs", return_attn_probs),
            block_table=block_table,
        )
    return (*result, None) if return_attn_probs else result


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv (T, 3, H, D)."""
    q, k, v = _unstack("qkv", qkv, 3, _PACKED_DIMS)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on q (Tq, H, D) and kv (Tk, 2, Hkv, D)."""
    k, v = _unstack("kv", kv, 2, _PACKED_DIMS)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch: q (B, Sq, H, D), k and v (B, Sk, Hkv, D). The LSE is (B, H, Sq)."""
    result = flash_attn_varlen_func(
        *as_a_pack(q, k, v),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip
    if not return_attn_probs:
        return result.unflatten(0, q.shape[:2])
    out, lse, _ = result
    return out.unflatten(0, q.shape[:2]), lse_by_row(lse, q), None


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv (B, S, 3, H, D)."""
    q, k, v = _unstack("qkv", qkv, 3, _BATCHED_DIMS)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on q (B, Sq, H, D) and kv (B, Sk, 2, Hkv, D)."""
    k, v = _unstack("kv", kv, 2, _BATCHED_DIMS)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def as_a_pack(
    q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int]:
    """Batches as the first seven arguments of `flash_attn_varlen_func`."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor, *_BATCHED_DIMS)
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if k.shape[0] != batch or v.shape[:2] != k.shape[:2]:
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; "
            "they must have one batch size, and k and v one length"
        )
    rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return q, k, v, rows * queries, rows * keys, queries, keys


def lse_by_row(lse: Tensor, q: Tensor) -> Tensor:
    """From (H, B * S) to (B, H, S), for a q of (B, S, H, D)."""
    return lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def in_python(name: str, value: Any) -> Any:
    """flash-attn takes a tensor or an array wherever it takes a number or a pair of them."""
    if type(value) in (tuple, list):
        return tuple(in_python(name, x) for x in value)
    if not isinstance(value, (Tensor, np.ndarray)):
        return value
    if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which it would not get; detach it")
    values = value.reshape(-1).tolist()
    return values[0] if len(values) == 1 else values


def flag(name: str, value: Any) -> bool:
    """flash-attn reads None as False."""
    return value is not None and require_flag(name, in_python(name, value))


def most_splits(num_splits: Any) -> int:
    splits = require_integer("num_splits", in_python("num_splits", num_splits))
    if not 0 <= splits <= _MOST_SPLITS:
        raise ValueError(f"num_splits is {splits}; it must be from 0 to {_MOST_SPLITS}")
    return splits


def in_their_own_dtype(q: Any, k: Any, v: Any) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast. It refuses a mix of dtypes, which here autocast may settle."""
    tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if tensors and q.dtype == k.dtype == v.dtype and not q.is_meta:
        kind = "cuda" if q.is_cuda else q.device.type  # building a device takes a microsecond
        if torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _unstack(name: str, stacked: Tensor, parts: int, dims: tuple[str, ...]) -> tuple[Tensor, ...]:
    require_tensor(name, stacked, *dims[:-2], str(parts), *dims[-2:])
    if stacked.shape[-3] != parts:
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}; the dimension before the heads must be "
            f"{parts}"
        )
    return stacked.unbind(-3)
