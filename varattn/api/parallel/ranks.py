"""The process group, and the check that its ranks were given one problem."""

import contextlib
import textwrap
from typing import Any

import torch
from torch import Tensor, distributed


def process_group(group: Any) -> Any:
    if isinstance(group, distributed.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a DeviceMesh of {group.ndim} dimensions; pass the one along which a "
                'pack is cut, as mesh["cp"]'
            )
        return group.get_group()
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(
            f"group is {group!r}; it must be a process group that this rank is in, or a "
            "one-dimensional DeviceMesh. After init_process_group, torch.distributed.group.WORLD "
            "has every rank"
        )
    return group


def require_agreement(group: Any, slices: dict[str, Any], shared: dict[str, Any]) -> None:
    """Raise on every rank unless all were given the same arguments.

    Of `slices`, only the kinds are compared. Ranks that agree also pass or fail later checks
    together, so none is left waiting in a collective.
    """
    own = {name: _described(x, with_values=False) for name, x in slices.items()}
    own |= {name: _described(x, with_values=True) for name, x in shared.items()}
    everyone: list[Any] = [None] * group.size()
    # On NCCL the objects travel through the current card, which a script may never have set.
    cards = [x.device.index for x in slices.values() if isinstance(x, Tensor) and x.is_cuda]
    with torch.cuda.device(cards[0]) if cards else contextlib.nullcontext():
        distributed.all_gather_object(everyone, own, group)
    for rank, theirs in enumerate(everyone):
        for name, first in everyone[0].items():
            if theirs[name] != first:
                one, other = (textwrap.shorten(x, 160) for x in (first, theirs[name]))
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {one}, and rank {rank} has {other}. "
                    "Each must get an equal slice of one pack, and the whole pack's boundaries"
                )


def _described(x: Any, with_values: bool) -> str:
    if not isinstance(x, Tensor) or x.is_nested or x.layout is not torch.strided:
        return type(x).__name__ if isinstance(x, Tensor) else repr(x)
    gradient = " with a gradient" if x.requires_grad and torch.is_grad_enabled() else ""
    kind = f"{x.dtype} of shape {tuple(x.shape)} on {x.device.type}{gradient}"
    return f"{kind}, {x.tolist()}" if with_values else kind
