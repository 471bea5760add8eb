"""A plan's call under a tracer, a transform, a torch mode or a tensor subclass, as an op."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from varattn import internals, ops, tracing
from varattn.backends.call import INDEX_FIELDS, Batch
from varattn.plan.describe import describe_call


class DispatchedVarlenAttention(torch.autograd.Function):
    """Every tensor is an argument of its own, or torch.jit.trace would take it for a constant."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        slopes: Tensor | None,
        cu_q: Tensor,
        cu_k: Tensor | None,
        used_q: Tensor | None,
        used_k: Tensor | None,
        parents: Tensor | None,
        bidirectional: Tensor | None,
        block_table: Tensor | None,
        slots: Tensor | None,
        batch_scalars: tuple[Any, ...],
        numbers: tuple[Any, ...],
    ) -> Tensor | tuple[Tensor, Tensor]:
        cu_k = cu_q if cu_k is None else cu_k
        batch = Batch(
            cu_q, cu_k, used_q, used_k, parents, bidirectional, block_table, slots, *batch_scalars
        )
        call = describe_call(batch, q, k, v, slopes, sinks, *numbers)
        out, lse = ops.run_and_save(ctx, call, None)
        return (out, lse) if numbers[-1] else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return *ops.gradients(ctx, dout, dlse), *[None] * 11


def attend(
    batch: Batch, q: Any, k: Any, v: Any, slopes: Any, sinks: Any, numbers: tuple[Any, ...]
) -> Any:
    """`numbers` are the scale, the softcap, dropout_p and return_lse."""
    tracing.refuse_onnx_export()
    slopes = slopes.detach() if isinstance(slopes, Tensor) else slopes
    if tracing.under_torch_func():
        call = describe_call(batch, q, k, v, slopes, sinks, *numbers)
        out, lse, _ = ops.TransformedVarlenAttention.apply(*call)
        return (out, lse) if numbers[-1] else out
    cu_k = None if batch.cu_k is batch.cu_q else batch.cu_k
    tensors = [q, k, v, sinks, slopes, batch.cu_q, cu_k, *batch[2:INDEX_FIELDS]]
    tensors, numbers = tracing.choose(_unchanged, _for_dynamo)(tensors, numbers)
    return DispatchedVarlenAttention.apply(*tensors, batch[INDEX_FIELDS:], numbers)


def leave_torch_func_to_eager() -> None:
    """Dynamo (torch 2.11) skips `VarlenAttention.apply`, which is what serves `torch.func.grad`."""
    if not tracing.under_torch_func() and "Grad" in internals.active_transforms():
        internals.break_graph("VarlenAttention runs eagerly under torch.func.grad")


def _unchanged(tensors: list[Any], numbers: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    return tensors, numbers


def _for_dynamo(tensors: list[Any], numbers: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """Works around the ways in which Dynamo (torch 2.11 to 2.14) mishandles a Function."""
    distinct: list[Any] = []
    transforms = internals.active_transforms()
    for x in tensors:
        if isinstance(x, Tensor):
            # It gives a tangent of zero where an eager Function raises.
            if forward_ad.unpack_dual(x).tangent is not None:
                ops.refuse_forward_mode()
            # It fails on one under vmap that needs a gradient, where it could break the graph.
            needs_gradient = "Grad" in transforms or (x.requires_grad and torch.is_grad_enabled())
            if needs_gradient and "Vmap" in transforms:
                internals.break_graph("varattn takes gradients under vmap eagerly")
            # It refuses one tensor passed twice, and misses that `grad`'s input needs a gradient.
            if "Grad" in transforms or any(x is earlier for earlier in distinct):
                x = x.view_as(x)
        distinct.append(x)
    # It fails on a dynamic float that two Functions share, unless the graph has used it before.
    return distinct, tuple(x + 0.0 if isinstance(x, float) else x for x in numbers)
