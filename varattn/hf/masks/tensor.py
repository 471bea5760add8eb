"""The tensor that carries a Mask through a model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from varattn import internals, tracing
from varattn.hf.masks.mask import Mask
from varattn.hf.masks.plan import dense_mask

# `save_on_cpu(pin_memory=True)` copies a checkpointed layer's mask into a plain tensor. The layer's
# second run must take the first one's path, so each copy is kept here with its Mask while it lives.
_host_copies: Any = WeakTensorKeyDictionary()


class MaskTensor(Tensor):
    """Takes a Mask through a model, which expects a 4-D tensor. It has no elements."""

    mask: Mask
    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, mask: Mask, device: torch.device) -> "MaskTensor":
        shape = (mask.batch, 1, mask.queries, mask.keys)
        tensor = internals.make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        tensor.mask = mask
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"varattn mask of shape {tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Tensor:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return cls(args[0].mask, args[0].device)
        if func.overloadpacket is aten.to:  # inference mode does not decompose it for us
            return func.decompose(*args, **kwargs)
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, torch.bool):
            return cls(args[0].mask, kwargs.get("device") or args[0].device)
        if func is aten.copy_.default and _is_buffer_for(*args[:2]):
            return _copy_to_host(args[0], args[1].mask)
        raise NotImplementedError(
            f"this model computes on its attention mask ({func}), but varattn builds no mask "
            'tensor; use attn_implementation="eager", or "sdpa" if the model has it'
        )


def described_by(given: Any) -> Mask | None:
    """The description that a layer's mask carries; None for an ordinary tensor."""
    if isinstance(given, MaskTensor):
        return given.mask
    return given if isinstance(given, Mask) else None


def mask_in(given: Any) -> Mask | None:
    """`described_by`, but a copy on the host is recognised too."""
    mask = described_by(given)
    if mask or not (isinstance(given, Tensor) and tracing.values_are_known() and _host_copies):
        return mask
    copies = (pair for pair in list(_host_copies.items()) if _is_buffer_for(given, pair[0]))
    return next((mask for copy, mask in copies if copy.equal(given.to(copy.device))), None)


def _is_buffer_for(buffer: Tensor, mask: Tensor) -> bool:
    return type(buffer) is Tensor and buffer.dtype == torch.bool and buffer.shape == mask.shape


def _copy_to_host(buffer: Tensor, mask: Mask) -> Tensor:
    _host_copies[buffer] = mask
    seen = dense_mask(mask, mask.documents)
    return buffer.fill_(True) if seen is None else buffer.copy_(seen)
