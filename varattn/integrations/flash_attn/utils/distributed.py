"""A differentiable gather over the first dimension."""

from typing import Any

import torch
from torch import Tensor, distributed

# torch 2.11 has only the second names, which 2.14 deprecates.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, ctx.shape = group, x.shape
        whole = x.new_empty(distributed.get_world_size(group) * len(x), *x.shape[1:])
        _all_gather(whole, x.contiguous(), group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        own = grad.new_empty(ctx.shape)
        _reduce_scatter(own, grad.contiguous(), group=ctx.group)
        return own, None


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    """Every rank's tensor, in the ranks' order. A rank's gradient is summed over all of them."""
    return _AllGather.apply(input_, process_group)
