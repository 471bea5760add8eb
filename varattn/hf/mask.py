"""The mask function that transformers calls, and the description that it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from varattn.call import UNBOUNDED
from varattn.hf.closures import Pattern, recognise

# Other models may drop the boundaries, or mix tokens outside attention, with no sign of it here.
MODEL_TYPES = ("llama", "mistral", "qwen2")


@dataclasses.dataclass
class Mask:
    """Which keys each query sees, in a (B, Q, K) grid of slots."""

    batch: int
    queries: int
    keys: int
    device: torch.device
    first_query: int  # the key slot that holds the first query's own token
    pattern: Pattern
    real: Tensor | None = None  # (B, K): false at padding
    cells: Tensor | None = None  # (B, 1, Q, K): a mask that no pattern describes
    memo: Any = None  # the plan that the first layer worked out

    def dense(self) -> Tensor | None:
        """As booleans that broadcast to (B, 1, Q, K), without documents; None if all are true."""
        if self.cells is not None:
            return self.cells
        seen = None if self.real is None else self.real[:, None, None, :]
        left, right = self.pattern.left, self.pattern.right
        if left < self.first_query + self.queries - 1 or right < self.keys - 1 - self.first_query:
            query = torch.arange(self.queries, device=self.device) + self.first_query
            ahead = torch.arange(self.keys, device=self.device) - query.view(1, 1, -1, 1)
            band = (ahead >= -left) & (ahead <= right)
            seen = band if seen is None else seen & band
        return seen

    def to(self, device: torch.device) -> "Mask":
        def move(x: Tensor | None) -> Tensor | None:
            return None if x is None else x.to(device)

        if device == self.device:
            return self
        pattern = dataclasses.replace(self.pattern, documents=move(self.pattern.documents))
        real, cells = move(self.real), move(self.cells)
        return dataclasses.replace(
            self, device=device, pattern=pattern, real=real, cells=cells, memo=None
        )


class Carrier(Tensor):
    """Takes a Mask through a model, which expects a 4-D tensor. It has no elements."""

    mask: Mask
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, mask: Mask) -> "Carrier":
        shape = (mask.batch, 1, mask.queries, mask.keys)
        carrier = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=mask.device)
        carrier.mask = mask
        return carrier

    def __repr__(self) -> str:  # type: ignore[override]
        return f"varattn mask of shape {tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> "Carrier":
        aten, kwargs = torch.ops.aten, kwargs or {}
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return cls(args[0].mask)
        if func.overloadpacket is aten.to:  # in inference mode it arrives whole
            return func.decompose(*args, **kwargs)
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, torch.bool):
            return cls(args[0].mask.to(kwargs.get("device") or args[0].device))
        raise NotImplementedError(
            f"this model computes on its attention mask ({func}), which varattn never builds; "
            'use attn_implementation="sdpa" or "eager"'
        )


def require_known_model(config: Any) -> None:
    model_type = getattr(config, "model_type", None)
    if config is not None and model_type not in MODEL_TYPES:
        raise NotImplementedError(
            f"varattn does not handle the model type {model_type!r}, only "
            f'{", ".join(MODEL_TYPES)}; use attn_implementation="sdpa"'
        )


@torch.compiler.disable
def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Carrier:
    """Never None, which would lose the padding and a static cache's unwritten slots."""
    require_known_model(kwargs.get("config"))
    real = None
    if attention_mask is not None:
        if attention_mask.ndim != 2 or attention_mask.shape[0] != batch_size:
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}; it must be "
                f"({batch_size}, tokens), or 4-D"
            )
        whole = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = whole[:, kv_offset : kv_offset + kv_length].bool()

    pattern, cells = recognise(mask_function), None
    if pattern is None:
        pattern = Pattern()
        kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        cells = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            device=device,
            **kwargs,
        )
    first_query = int(q_offset - kv_offset)
    shape = (batch_size, q_length, kv_length)
    return Carrier(Mask(*shape, torch.device(device), first_query, pattern, real, cells))


def mask_from_keywords(query: Tensor, key: Tensor, causal: bool, window: int | None) -> Mask:
    """The mask of a call that brought none."""
    reach = UNBOUNDED if window is None else window - 1
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    pattern = Pattern(reach, 0 if causal else reach)
    return Mask(batch, queries, keys, query.device, keys - queries, pattern)
