"""Brings several tensors to the host with one wait for their device."""

from typing import Any

import torch
from torch import Tensor


def on_the_host(values: dict[str, Any]) -> dict[str, Any]:
    """The same values, with every tensor on the CPU."""
    away = {name: x for name, x in values.items() if isinstance(x, Tensor) and not x.is_cpu}
    if not away:
        return values
    device = next(iter(away.values())).device
    whole = torch.cat([_as_integers(x).flatten().to(device, torch.int64) for x in away.values()])
    pieces = zip(away.items(), whole.cpu().split([x.numel() for x in away.values()]), strict=True)
    return values | {name: _restored(y, x) for (name, x), y in pieces}


def _as_integers(x: Tensor) -> Tensor:
    """Fractions, as position ids may be, travel as their bits."""
    return x.float().view(torch.int32) if x.is_floating_point() else x


def _restored(integers: Tensor, like: Tensor) -> Tensor:
    values = integers.int().view(torch.float32) if like.is_floating_point() else integers
    return values.view(like.shape).to(like.dtype)
