"""Whether a write to one element of a cache would change another."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

Layout = tuple[int, tuple[int, ...], tuple[int, ...], int]  # address, shape, strides, element size


def require_own_memory(k_cache: Tensor, v_cache: Tensor) -> None:
    """The caches may be interleaved in one buffer, but no two elements may lie at one address."""
    if k_cache.is_meta or not (k_cache.numel() and v_cache.numel()):
        return
    if cause := _overlap(
        *((x.data_ptr(), x.shape, x.stride(), x.itemsize) for x in (k_cache, v_cache))
    ):
        raise ValueError(f"{cause}, so an append would overwrite other entries; pass a clone")


@functools.lru_cache(1024)
def _overlap(keys: Layout, values: Layout) -> str | None:
    for name, (_, shape, strides, _) in (("k_cache", keys), ("v_cache", values)):
        span = 1  # of the dimensions with smaller strides
        for stride, size in sorted(x for x in zip(strides, shape, strict=True) if x[1] > 1):
            if stride < span:
                return f"the elements of {name} share memory, as after expand()"
            span += stride * (size - 1)
    if np.shares_memory(_as_an_array(*keys), _as_an_array(*values)):
        return "k_cache and v_cache share memory"
    return None


def _as_an_array(address: int, shape: Any, strides: Any, size: int) -> Any:
    """For NumPy's arithmetic on addresses alone. The memory may be a GPU's, and is never read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": tuple(size * x for x in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
