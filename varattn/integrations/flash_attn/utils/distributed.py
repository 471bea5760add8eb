"""A differentiable gather over the first dimension."""

from typing import Any

import torch
from torch import Tensor, distributed


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, ctx.shape = group, x.shape
        whole = x.new_empty(distributed.get_world_size(group) * len(x), *x.shape[1:])
        distributed.all_gather_into_tensor(whole, x.contiguous(), group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        own = grad.new_empty(ctx.shape)
        distributed.reduce_scatter_tensor(own, grad.contiguous(), group=ctx.group)
        return own, None


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    """Every rank's tensor, in the ranks' order. A rank's gradient is summed over all of them."""
    return _AllGather.apply(input_, process_group)
