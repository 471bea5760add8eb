"""Checks of single arguments. Each error names the argument and says what it must be."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import tracing
from varattn.backends.call import KERNEL_DTYPES, UNBOUNDED

Dtypes = tuple[torch.dtype, ...]

NO_WINDOW = (-1, -1)
_DTYPES = (*KERNEL_DTYPES, torch.float64)
_INDEX_DTYPES = (torch.int32, torch.int64)
# The scale and the softcap lie from 1e-15 to 1e15, so that the kernels' float32 quotients of them
# are finite. The limit is an exponent because torch.compile(dynamic=True) fails on a global float.
_DIGITS = 15


def require_tensor(name: str, value: Any, *dims: str) -> None:
    """Raise unless it is a dense tensor, with a dimension for each of `dims` if any are named."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if value.is_nested or value.layout is not torch.strided:
        raise TypeError(
            f"{name} is a nested tensor; pass its values(), with its offsets() as cu_seqlens"
            if value.is_nested
            else f"{name} has the layout {value.layout}; it must be dense, so call to_dense()"
        )
    if type(value) is not Tensor and hasattr(type(value), "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor; it must be a plain tensor. Where the heads are sharded, pass "
            "each tensor's to_local(), and wrap the output with DTensor.from_local"
        )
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


def require_device(name: str, tensor: Tensor, owner: str, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {owner}'s device, {device}")


def require_matching(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int]:
    """Check the dtypes and shapes, and return q's heads and head size."""
    dtype = q.dtype
    if dtype not in _DTYPES:
        raise TypeError(f"q is {q.dtype}; it must be float16, bfloat16, float32 or float64")
    if not dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; they must have one dtype. "
            "Cast them, or call under torch.autocast, which casts all but float64"
        )
    _, heads, size = q.shape
    (kv_heads, key_size), value_size = k.shape[-2:], v.shape[-1]
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}; q's must be a positive multiple of k's"
        )
    if size == 0 or value_size == 0:
        raise ValueError(f"q and v have head sizes {size} and {value_size}; both must be positive")
    if key_size != size:
        raise ValueError(f"k has head size {key_size}; it must be q's, {size}")
    if v.shape[:-1] != k.shape[:-1]:
        keys = f"{k.shape[0]} tokens" if k.ndim == 3 else f"{k.shape[0]} x {k.shape[1]} slots"
        raise ValueError(
            f"v has shape {tuple(v.shape)}; it must have k's {keys} and {kv_heads} heads"
        )
    return heads, size


def require_indices(
    cu_seqlens: Any,
    cu_seqlens_k: Any,
    seqused_q: Any,
    seqused_k: Any,
    parents: Any,
    bidirectional: Any,
    block_table: Any,
) -> None:
    """Check the tensors that describe the sequences, of which only the first must be given."""
    _require_index_vector("cu_seqlens", cu_seqlens)
    if cu_seqlens_k is not None:
        _require_like_cu_seqlens("cu_seqlens_k", cu_seqlens_k, cu_seqlens, 0)
    if seqused_q is not None:
        _require_like_cu_seqlens("seqused_q", seqused_q, cu_seqlens, 1)
    if seqused_k is not None:
        _require_like_cu_seqlens("seqused_k", seqused_k, cu_seqlens, 1)
    if parents is not None:
        _require_like_cu_seqlens("parents", parents, cu_seqlens, 1)
    if bidirectional is not None:
        _require_like_cu_seqlens("bidirectional", bidirectional, cu_seqlens, 1, (torch.bool,))
    if block_table is not None:
        require_tensor("block_table", block_table, "sequences", "pages")
        require_for_each_sequence("block_table", block_table, cu_seqlens.shape[0] - 1)
        require_device("block_table", block_table, "cu_seqlens", cu_seqlens.device)
        if parents is not None or bidirectional is not None:
            raise ValueError(
                "block_table does not combine with parents or bidirectional; to share a prefix, "
                "list the same pages in several rows of block_table"
            )


def require_for_each_sequence(name: str, value: Tensor, sequences: int) -> None:
    """Raise unless it holds integers, and has an entry or a row for each sequence."""
    _require_dtype(name, value, _INDEX_DTYPES)
    if value.shape[0] != sequences:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; its first dimension must be the number of "
            f"sequences, {sequences}"
        )


def require_fit_for_a_forest(own_key_boundaries: bool, bidirectional: bool, right: int) -> None:
    if own_key_boundaries:
        raise ValueError(
            "parents and bidirectional need queries and keys that share their boundaries; leave "
            "out cu_seqlens_k"
        )
    if bidirectional and 0 < right < UNBOUNDED:
        raise ValueError(
            "bidirectional makes exceptions to a causal mask, but this window's right side is "
            f"{right}; pass causal=True, or leave out bidirectional"
        )


def _require_index_vector(name: str, value: Any, dtypes: Dtypes = _INDEX_DTYPES) -> None:
    if (
        type(value) is not Tensor
        or value.ndim != 1
        or value.is_nested
        or value.layout is not torch.strided
    ):
        require_tensor(name, value, "entries")
    if value.dtype not in dtypes:
        _require_dtype(name, value, dtypes)


def _require_dtype(name: str, value: Tensor, dtypes: Dtypes) -> None:
    if value.dtype not in dtypes:
        wanted = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} is {value.dtype}; it must be {wanted}")


def _require_like_cu_seqlens(
    name: str, value: Any, cu_seqlens: Tensor, fewer: int, dtypes: Dtypes = _INDEX_DTYPES
) -> None:
    _require_index_vector(name, value, dtypes)
    entries = cu_seqlens.shape[0] - fewer
    if value.shape[0] != entries:
        raise ValueError(
            f"{name} has {value.shape[0]} entries; to match cu_seqlens it must have {entries}"
        )
    require_device(name, value, "cu_seqlens", cu_seqlens.device)


def require_per_head(name: str, value: Tensor, shapes: list[Any], device: torch.device) -> None:
    require_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} is {value.dtype}; it must have a floating-point dtype")
    if not any(value.ndim == len(shape) and value.shape == shape for shape in shapes):
        wanted = " or ".join(str(shape) for shape in shapes)
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be {wanted}")
    require_device(name, value, "q", device)


def window(value: Any) -> tuple[int, int]:
    """The two sides, with UNBOUNDED in place of -1."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"window_size is {value!r}; it must be a pair (left, right)")
    left, right = value
    if type(left) is type(right) is int and left == -1 and right == -1:
        return UNBOUNDED, UNBOUNDED
    left, right = require_integer("window_size[0]", left), require_integer("window_size[1]", right)
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {value}; each side must be 0 or more, or -1 for no bound")
    return (
        UNBOUNDED if left == -1 else min(left, UNBOUNDED),
        UNBOUNDED if right == -1 else min(right, UNBOUNDED),
    )


def hint(name: str, value: Any) -> int:
    """A longest length, or 0 if it is unknown."""
    if value is None:
        return 0
    if type(value) is int:
        return min(value, UNBOUNDED)
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_floating_point():
            raise TypeError(
                f"{name} is a {value.dtype} tensor of shape {tuple(value.shape)}; "
                "it must hold one integer"
            )
        if not value.is_cpu or not tracing.values_are_known(value):
            return 0  # reading it would stall the device, or break the graph
        value = int(value)
    return min(require_integer(name, value), UNBOUNDED)


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(
        value, (float, int, torch.SymFloat, np.floating, np.integer)
    ):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    return float(value)


def factor(name: str, value: Any) -> float:
    """A number that the kernels may divide by, or 0."""
    if type(value) is not float:
        value = number(name, value)
    if value != 0 and not 10.0**-_DIGITS <= abs(value) <= 10.0**_DIGITS:
        raise ValueError(
            f"{name} is {value}; it must be 0 or have a magnitude from 1e-{_DIGITS} to 1e+{_DIGITS}"
        )
    return value
