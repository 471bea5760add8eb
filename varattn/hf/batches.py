"""Notes the batch that a model is given, as many models do not pass its boundaries to attention."""

import dataclasses
import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor

from varattn import tracing
from varattn.hf import support
from varattn.hf.documents import Documents, documents_in, starts_of
from varattn.hf.mask import Mask
from varattn.hf.mode import mode
from varattn.hf.screening import screen


@dataclasses.dataclass
class Batch:
    model: Any
    outer: "Batch | None"  # the batch of the model that called this one
    tokens: Tensor | None = None  # ids or embeddings
    documents: Documents = dataclasses.field(default_factory=Documents)
    filler: Tensor | None = None  # an all-ones attention_mask that we added
    pooled: int | None = None  # a slot that a head may read even if it is a pad
    implied_masks: dict[Any, Mask] = dataclasses.field(default_factory=dict)


class _Running(threading.local):
    def __init__(self) -> None:
        self.batch: Batch | None = None


_running = _Running()


def current(batch: int, queries: int) -> Batch | None:
    """The innermost running model's batch, if it has this shape."""
    noted = _running.batch
    if noted is None or noted.tokens is None:
        return None
    return noted if noted.tokens.shape[0] == batch and noted.tokens.shape[1] == queries else None


def implied_masks() -> dict[Any, Mask]:
    """Where this forward pass keeps the masks of layers that are given none."""
    return {} if _running.batch is None else _running.batch.implied_masks


def watch(model: Any) -> None:
    """Pickled models hold these hooks, so `_enter` and `_leave` keep their names and arguments."""
    if _leave not in model._forward_hooks.values():
        names = tuple(inspect.signature(model.forward).parameters)
        enter = functools.partial(_enter, names, support.has_upstream_code(model))
        model.register_forward_pre_hook(enter, with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


def _enter(
    names: tuple[str, ...],
    upstream: bool,
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if model.config._attn_implementation != support.NAME:
        return args, kwargs
    outer = _running.batch
    while outer is not None and _holds(outer, model):  # an interrupt skipped its `_leave`
        outer = outer.outer
    noted = _running.batch = Batch(model, outer, pooled=None if outer is None else outer.pooled)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    support.refuse_attention_weights(model.config, given.get("output_attentions"))
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    config = model.config.get_text_config()
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not support.is_text(config):
        return args, kwargs

    noted.tokens, noted.documents = tokens, documents_in(given)
    mask = given.get("attention_mask")
    if outer is not None and outer.tokens is tokens:
        noted.documents = noted.documents.completed_by(outer.documents)
        noted.filler = outer.filler if mask is outer.filler else None
    if tokens.shape[1] == 1:
        return args, kwargs
    if "attention_mask" in kwargs:
        kwargs = {**kwargs, "attention_mask": mode().adopt(mask, noted.documents)}
    # An encoder's classifier reads the first slot, and a decoder's the last if it gets no ids.
    if support.pools_rows(model):
        noted.pooled = -1 if tokens.ndim == 3 else 0
    if screen(model, upstream, given, noted.documents, tokens):
        kwargs = {**kwargs, **_lacking(noted, tokens, given, names[len(args) :])}
    return args, kwargs


def _lacking(
    noted: Batch, tokens: Tensor, given: dict[str, Any], names: tuple[str, ...]
) -> dict[str, Tensor]:
    """Arguments that a packed batch is better with. `names` are those that may still be given."""
    if any(given.get(name) is not None for name in ("attention_mask", "cache", "past_key_values")):
        return {}
    cu, ids, _ = noted.documents
    added: dict[str, Tensor] = {}
    images = given.get("pixel_values") is not None
    if cu is None and (ids is None or not images):
        return added
    ones = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    # With no mask, transformers looks for documents itself. That lets later documents see the first
    # one's images, and in eager code waits for the device. An all-ones mask turns it off.
    harmless = not tracing.values_are_known() and tracing.closures_are_readable() and not images
    if "attention_mask" in names and not harmless:
        noted.filler = added["attention_mask"] = ones
    if "position_ids" in names and given.get("position_ids") is None and not images:
        slot = torch.arange(tokens.shape[1], device=tokens.device)
        added["position_ids"] = slot - (slot * starts_of(noted.documents, ones)).cummax(1).values
    return added


def _leave(model: Any, args: Any, output: Any) -> None:
    noted = _running.batch
    while noted is not None and noted.model is not model:
        noted = noted.outer
    if noted is not None:
        _running.batch = noted.outer


def _holds(noted: Batch | None, model: Any) -> bool:
    return noted is not None and (noted.model is model or _holds(noted.outer, model))
