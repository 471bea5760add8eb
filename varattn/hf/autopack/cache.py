"""Gives the caller a cache in the padded layout, after a pass over the packed row."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from varattn import tracing
from varattn.backends.forest import Indices
from varattn.hf import models
from varattn.hf.activations import tensors_in
from varattn.hf.forward.batch import CACHE_NAMES, cache_in
from varattn.hf.forward.call import Call, thread
from varattn.hf.rows import spread

# The name under which this release of transformers takes a cache.
ARGUMENT = "cache" if "cache" in BaseModelOutputWithPast.__annotations__ else "past_key_values"


def can_be_filled(call: Call) -> bool:
    """Whether the call's cache, if it has one, is empty and stores each slot as it comes."""
    cache, config = cache_in(call.given), call.model.config.get_text_config()
    if type(cache) is StaticCache and not models.needs_rows(config):
        return not cache.get_seq_length()
    if type(cache) is not DynamicCache:
        return cache is None
    states = tensors_in([vars(layer) for layer in cache.layers])
    return not any(x.ndim > 1 and x.numel() for _, x in states)


def is_asked_for(call: Call) -> bool:
    """By the caller, who will then use it. Most configs ask for one too, but few scripts do."""
    asked = call.callers()[-1].given.get("use_cache") or thread.now.generating is not None
    return is_given(call) or bool(asked and is_wanted(call))


def is_given(call: Call) -> bool:
    """By the caller. Some models make a DynamicCache for their own text model."""
    own, callers = cache_in(call.given), cache_in(call.callers()[-1].given)
    return callers is not None or (own is not None and type(own) is not DynamicCache)


def is_wanted(call: Call) -> bool:
    asked = call.given.get("use_cache")
    by_default = getattr(call.model.config.get_text_config(), "use_cache", False)
    return cache_in(call.given) is not None or bool(by_default if asked is None else asked)


def without(call: Call) -> dict[str, Any]:
    """The changes to a call's arguments with which it keeps no cache."""
    return {"use_cache": False} | {name: None for name in CACHE_NAMES if name in call.given}


def as_a_result(kind: Any, cache: Any) -> dict[str, Any]:
    """The cache under its name in this kind of output, if that has one."""
    fields = [field.name for field in dataclasses.fields(kind)]
    return dict.fromkeys([x for x in CACHE_NAMES if x in fields][:1], cache)


class Recorder(DynamicCache):
    """The cache during the packed pass. It keeps each layer's keys and values as they come."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self._states, self._with_gradients = dict[int, Any](), torch.is_grad_enabled()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._states[layer_idx] = keys, values
        return keys, values

    def fill(self, cache: Any, tokens: Indices, once: bool = False) -> Any:
        """`tokens` (B, T) has each slot's packed token. With `once`, it frees them as it goes."""
        waiting = self._states if once else dict(self._states)
        with torch.set_grad_enabled(self._with_gradients):
            for layer in sorted(waiting):
                states = (spread(x[0].transpose(0, 1), tokens) for x in waiting.pop(layer))
                cache.update(*(x.transpose(1, 2) for x in states), layer)
        return cache


def deferred(make: Callable[[], Any], cache: Any = None) -> Any:
    """A cache that becomes what `make` gives at its first use. A given one changes in place."""
    cache = DynamicCache() if cache is None else cache
    cache.__class__, cache.__dict__ = _Deferred, {"_make": make}
    return cache


def make_if_deferred(cache: Any) -> None:
    """Before a model gets it, as some look at its class."""
    if type(cache) is _Deferred:
        tracing.outside_the_graph(_Deferred._made, cache)


class _Deferred(DynamicCache):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # DataParallel makes another of its type
        return DynamicCache(*args, **kwargs)

    def _made(self) -> Any:
        made = self._make()
        del self._make
        self.__class__, self.__dict__ = type(made), made.__dict__ | self.__dict__
        return self

    def __getattribute__(self, name: str) -> Any:
        # Libraries look through a model's output for anything that is like a tensor.
        if name.startswith("_") or hasattr(Tensor, name):
            return super().__getattribute__(name)
        return getattr(self._made(), name)

    def __len__(self) -> int:
        return len(self._made())

    def __iter__(self) -> Any:
        return iter(self._made())

    def __repr__(self) -> str:
        return "a cache that varattn fills when it is first used"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._made().__reduce_ex__(protocol)
