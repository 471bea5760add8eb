"""Moves tokens between one packed row and padded rows, by indices that are on the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from varattn.backends.forest import Indices

Marks = NDArray[np.bool_]


def to_device(x: Any, device: torch.device) -> Any:
    """A copy from the host that blocked would also wait for the work before it."""
    x = torch.from_numpy(x) if isinstance(x, np.ndarray) else x
    return None if x is None else x.to(device, non_blocking=device.type == "cuda")


def take(x: Tensor, index: Indices, dim: int = 0) -> Tensor:
    """x at these indices. The gradients of an index that repeats are summed in a fixed order."""
    on_device = to_device(index, x.device)
    # Each of these two has a gradient that uses atomics on the other's device.
    return x.index_select(dim, on_device) if x.is_cpu else x[(slice(None),) * dim + (on_device,)]


def spread(x: Tensor, tokens: Indices, dim: int = 0, pad: float | None = None) -> Tensor:
    """Put the axes of `tokens` in the place of x's axis `dim`. A token of -1 gives a pad."""
    padded = _Spread.apply(x.movedim(dim, 0), tokens.flatten(), pad)
    return padded.movedim(0, dim).contiguous().unflatten(dim, tokens.shape)


class _Spread(torch.autograd.Function):
    """Autograd would copy the padded gradient twice to clear its pads, and logits are large."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Indices, pad: float | None) -> Tensor:
        ctx.tokens, ctx.shape = tokens, x.shape
        return with_pads_filled(take(x, tokens.clip(min=0)), tokens, pad)

    @staticmethod
    def backward(ctx: Any, padded: Tensor) -> tuple[Tensor, None, None]:
        slots = np.flatnonzero(ctx.tokens >= 0)
        index, parts = to_device(ctx.tokens[slots], padded.device), take(padded, slots)
        sums = padded.new_zeros(ctx.shape)
        if padded.is_cpu:  # as in `take`
            return sums.index_add_(0, index, parts), None, None
        return sums.index_put_((index,), parts, accumulate=True), None, None


def with_pads_filled(x: Tensor, tokens: Indices, pad: float | None = None) -> Tensor:
    """Without `pad`, the values rise along the last axis, so a norm or a deviation is not 0."""
    values = x.new_full((), pad or 0)
    if pad is None and x.ndim > 1:
        values = torch.linspace(0.5, 1, x.shape[-1], device=x.device)
    return x.index_put_((to_device(np.flatnonzero(tokens < 0), x.device),), values.to(x.dtype))


def on_the_host(values: dict[str, Any]) -> dict[str, Any]:
    """The same values with every tensor on the CPU, after one wait for their device."""
    away = {name: x for name, x in values.items() if isinstance(x, Tensor) and not x.is_cpu}
    if not away:
        return values
    # Fractions, as position ids may be, travel as their bits.
    whole = [x.float().view(torch.int32) if x.is_floating_point() else x for x in away.values()]
    here = torch.cat([x.flatten().to(whole[0].device, torch.int64) for x in whole]).cpu()
    for (name, x), y in zip(away.items(), here.split([x.numel() for x in whole]), strict=True):
        y = y.int().view(torch.float32) if x.is_floating_point() else y.to(x.dtype)
        values = values | {name: y.view(x.shape)}
    return values


def as_arrays(**values: Any) -> dict[str, Any]:
    """`on_the_host`, with NumPy's arrays for the tensors."""
    host = on_the_host(values)
    tensors = {name: x for name, x in host.items() if isinstance(x, Tensor)}
    wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    return host | {name: x.numpy(force=True) for name, x in wide.items()}
