"""Gives the caller a cache in the padded layout, after a pass over the packed row."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from varattn.backends.forest import Indices
from varattn.hf.rows import spread

# The name under which this release of transformers takes a cache.
ARGUMENT = "cache" if "cache" in BaseModelOutputWithPast.__annotations__ else "past_key_values"


class Recorder(DynamicCache):
    """The cache during the packed pass. It keeps each layer's keys and values as they come."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self._config, self._states = config, dict[int, tuple[Tensor, Tensor]]()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._states[layer_idx] = keys, values
        return keys, values

    def padded(self, tokens: Indices) -> DynamicCache:
        """`tokens` (B, T) has each slot's packed token."""
        with_gradients = torch.is_grad_enabled()

        def fill() -> DynamicCache:
            cache = DynamicCache(config=self._config)
            with torch.set_grad_enabled(with_gradients):
                for layer in sorted(self._states):
                    states = (spread(x[0].transpose(0, 1), tokens) for x in self._states.pop(layer))
                    cache.update(*(x.transpose(1, 2) for x in states), layer)
            return cache

        later = _FilledOnUse.__new__(_FilledOnUse)
        later._fill = fill
        return later


class _FilledOnUse(DynamicCache):
    """Most configs ask for a cache and few scripts read it, so the copy waits until one does."""

    def _filled(self) -> Any:
        if fill := self.__dict__.pop("_fill", None):
            self.__dict__ = fill().__dict__ | self.__dict__
        self.__class__ = DynamicCache
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._filled(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._filled().__reduce_ex__(protocol)
