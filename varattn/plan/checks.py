"""Turns a user's arguments into a Call, or says which is wrong. Reads no device memory."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from varattn.backends.call import KERNEL_DTYPES, UNBOUNDED, Call

NO_WINDOW = (-1, -1)
_DTYPES = (*KERNEL_DTYPES, torch.float64)
_INDEX_DTYPES = (torch.int32, torch.int64)
# The kernels divide by the scale and the cap in float32. This keeps every quotient finite. It is
# an int because torch.compile(dynamic=True) makes a global float an input, and then loses it.
_DIGITS = 15


class Options(NamedTuple):
    """The arguments of `varlen_attention` that the public `VarlenAttention.apply` lacks."""

    cu_seqlens_k: Tensor | None = None
    max_seqlen_k: int | Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    window_size: tuple[int, int] = NO_WINDOW
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    dropout_p: float = 0.0
    return_lse: bool = False
    backend: str | None = None
    extent: Tensor | None = None  # private, as in Call
    real_k: Tensor | None = None


def describe_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None,
    causal: bool,
    softmax_scale: float | None,
    sinks: Tensor | None,
    options: Options,
) -> Call:
    """Check every argument, apply autocast and draw the dropout seed."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.ndim != 3:
            require_tensor(name, x, "tokens", "heads", "head size")
    device = q.device
    q, k, v = _in_one_dtype(q, k, v, device)
    heads, head_size = _check_shapes(q, k, v)
    cu_k = _check_sequences(cu_seqlens, options, device)
    if options.alibi_slopes is not None:
        shapes = [(heads,), (cu_seqlens.shape[0] - 1, heads)]
        _check_per_head("alibi_slopes", options.alibi_slopes, shapes, device)
    if sinks is not None:
        _check_per_head("sinks", sinks, [(heads,)], device)

    # On a GPU a short pack waits on Python, so the usual call skips what checks it can.
    left = right = UNBOUNDED
    if torch.compiler.is_compiling() or options.window_size is not NO_WINDOW:
        left, right = _window(options.window_size)
    if require_flag("causal", causal):
        right = 0
    require_flag("return_lse", options.return_lse)
    scale = head_size**-0.5 if softmax_scale is None else _factor("softmax_scale", softmax_scale)
    softcap = _factor("softcap", options.softcap)
    if softcap < 0:
        raise ValueError(f"softcap is {softcap}; it must be positive, or 0 for no cap")
    dropout_p = _number("dropout_p", options.dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be at least 0 and less than 1")
    if options.backend is not None and not isinstance(options.backend, str):
        raise TypeError(f"backend is {options.backend!r}; it must be a backend's name or None")

    longest_q = longest_k = _hint("max_seqlen", max_seqlen)
    if options.max_seqlen_k is not None or options.cu_seqlens_k is not None:
        longest_k = _hint("max_seqlen_k", options.max_seqlen_k)
    seed = torch.randint(2**62, (1,), device=device) if dropout_p > 0 else None
    return Call(
        q, k, v, cu_seqlens, cu_k, options.seqused_q, options.seqused_k, options.alibi_slopes,
        sinks, seed, options.extent, options.real_k, longest_q, longest_k, left, right, scale,
        softcap, dropout_p, options.backend,
    )  # fmt: skip


def require_tensor(name: str, value: Any, *dims: str) -> None:
    """Raise unless `value` is a tensor, with one dimension for each of `dims` if any are named."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if dims and value.ndim != len(dims):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be ({', '.join(dims)})")


def require_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, refusing what is merely truthy."""
    if value is True or value is False:
        return value
    if isinstance(value, (int, np.bool_)) and value in (False, True):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; it must be True or False")


def require_integer(name: str, value: Any) -> int:
    """Return a Python or NumPy integer as an int."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return operator.index(value)
    raise TypeError(f"{name} is {value!r}; it must be an integer")


def _require_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {device}")


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    if not device == k.device == v.device:
        _require_device("k", k, device)
        _require_device("v", v, device)
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        q, k, v = (x.to(dtype) if x.dtype in KERNEL_DTYPES else x for x in (q, k, v))
    dtype = q.dtype
    if dtype not in _DTYPES:
        raise TypeError(f"q is {q.dtype}; it must be float16, bfloat16, float32 or float64")
    if not dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; they must have one dtype. "
            "Cast them, or call under torch.autocast, which casts all but float64"
        )
    return q, k, v


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int]:
    _, heads, size = q.shape
    keys, kv_heads, key_size = k.shape
    values, value_heads, value_size = v.shape
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}; q's must be a positive multiple of k's"
        )
    if size == 0 or value_size == 0:
        raise ValueError(f"q and v have head sizes {size} and {value_size}; both must be positive")
    if key_size != size:
        raise ValueError(f"k has head size {key_size}; it must be q's, {size}")
    if values != keys or value_heads != kv_heads:
        raise ValueError(
            f"v has shape {tuple(v.shape)}; it must have k's {keys} tokens and {kv_heads} heads"
        )
    return heads, size


def _check_sequences(cu_seqlens: Tensor, options: Options, device: torch.device) -> Tensor:
    """Check the four index tensors and return the keys' boundaries."""
    _check_indices("cu_seqlens", cu_seqlens, None, device)
    if options.seqused_q is not None:
        _check_indices("seqused_q", options.seqused_q, cu_seqlens.shape[0] - 1, device)
    if options.seqused_k is not None:
        _check_indices("seqused_k", options.seqused_k, cu_seqlens.shape[0] - 1, device)
    if options.cu_seqlens_k is None:
        return cu_seqlens
    _check_indices("cu_seqlens_k", options.cu_seqlens_k, cu_seqlens.shape[0], device)
    return options.cu_seqlens_k


def _check_indices(name: str, value: Tensor, entries: int | None, device: torch.device) -> None:
    require_tensor(name, value, "entries")
    if value.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} is {value.dtype}; it must be torch.int32 or torch.int64")
    if entries is not None and value.shape[0] != entries:
        raise ValueError(
            f"{name} has {value.shape[0]} entries; to match cu_seqlens it must have {entries}"
        )
    _require_device(name, value, device)


def _check_per_head(name: str, value: Tensor, shapes: list[Any], device: torch.device) -> None:
    require_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} is {value.dtype}; it must have a floating-point dtype")
    if not any(value.ndim == len(shape) and value.shape == shape for shape in shapes):
        wanted = " or ".join(str(shape) for shape in shapes)
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be {wanted}")
    _require_device(name, value, device)


def _window(value: Any) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"window_size is {value!r}; it must be a pair (left, right)")
    left = require_integer("window_size[0]", value[0])
    right = require_integer("window_size[1]", value[1])
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {value}; each side must be 0 or more, or -1 for no bound")
    return (
        UNBOUNDED if left == -1 else min(left, UNBOUNDED),
        UNBOUNDED if right == -1 else min(right, UNBOUNDED),
    )


def _hint(name: str, value: Any) -> int:
    if value is None:
        return 0
    if type(value) is not int and isinstance(value, Tensor):  # the second test is slow to fail
        if value.numel() != 1 or value.is_floating_point():
            raise TypeError(
                f"{name} is a {value.dtype} tensor of shape {tuple(value.shape)}; "
                "it must hold one integer"
            )
        if not value.is_cpu or torch.compiler.is_compiling():
            return 0  # reading it would stall the device, or break the graph
        value = int(value)
    return min(require_integer(name, value), UNBOUNDED)


def _number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(
        value, (float, int, torch.SymFloat, np.floating, np.integer)
    ):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    return float(value)


def _factor(name: str, value: Any) -> float:
    number = _number(name, value)
    if number != 0 and not 10.0**-_DIGITS <= abs(number) <= 10.0**_DIGITS:
        raise ValueError(
            f"{name} is {number}; it must be 0 or have a magnitude "
            f"from 1e-{_DIGITS} to 1e+{_DIGITS}"
        )
    return number
