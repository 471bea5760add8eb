"""Runs a backbone as a Packing says, and gives its outputs back padded."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from varattn import tracing
from varattn.hf import models
from varattn.hf.autopack import cache, head, inputs
from varattn.hf.autopack.decisions import Packing, Padded
from varattn.hf.forward.batch import CACHE_NAMES, NO_TEXT, cache_in
from varattn.hf.forward.call import Call, Proceed, around
from varattn.hf.mixers.calls import in_rows
from varattn.hf.mixers.rows import keep_alive
from varattn.hf.rows import spread, take, to_device


def run(call: Call, packing: Packing, proceed: Proceed) -> Any:
    model, rows, given = call.model, packing.rows, cache_in(call.given)
    wants_a_cache = given is not None or (packing.may_cache and cache.is_wanted(call))
    changes = {"return_dict": True} | ({} if rows and rows.whole else cache.without(call))
    if wants_a_cache and rows is None:
        changes |= {cache.ARGUMENT: (recorder := cache.Recorder(model.config)), "use_cache": True}

    with contextlib.nullcontext() if rows is None else in_rows(model, rows):
        if packing.row is None:
            output = proceed(call.changed(changes, packing=packing))
        else:
            output = _on_one_row(call.changed(changes, packing=packing), packing, proceed)
    if rows is not None:
        keep_alive(rows, output.last_hidden_state)
    kind, results, packed = type(output), dict(output), output.last_hidden_state
    del output  # so that each packed result is freed once it is padded
    if packing.row is None:  # as the backbone has run on the pads' filling too
        results["last_hidden_state"] = packed = take(packed.flatten(0, 1), packing.layout.slots)[
            None
        ]
    for name in results:
        results[name] = _padded(results, name, packing)
    if "pooler_output" in results and packing.row is not None:
        results["pooler_output"] = models.pooled(model, results["last_hidden_state"])

    if wants_a_cache and rows is None and cache.is_asked_for(call):
        own = DynamicCache(config=model.config) if given is None else given
        results[cache.ARGUMENT] = recorder.fill(own, packing.tokens)
    elif wants_a_cache and rows is None:
        results[cache.ARGUMENT] = cache.deferred(
            lambda: recorder.fill(DynamicCache(config=model.config), packing.tokens), given
        )
    elif rows is not None and rows.whole and len(rows.paths) < len(packing.tokens):
        places = {path.tobytes(): n for n, path in enumerate(rows.paths.values())}
        order = np.array([places[path.tobytes()] for path in packing.layout.tokens])
        if (filled := cache_in(results)) is not None:
            filled.reorder_cache(to_device(order, packed.device))
    elif wants_a_cache and rows is not None and not rows.whole:
        results |= with_cache(kind, _by_a_padded_pass(call, packing, packed, proceed), given)
    results = {name: x for name, x in results.items() if name in _fields(kind)}
    if packing.head_slots is not None:
        results["last_hidden_state"] = take(packed, packing.tokens.flatten()[packing.head_slots], 1)
    return kind(**results) if call.setting("return_dict") else kind(**results).to_tuple()


def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def with_cache(kind: Any, make: Any, given: Any = None) -> dict[str, Any]:
    """A deferred cache, under its name in this kind of output."""
    names = (name for name in CACHE_NAMES if name in _fields(kind))
    return {name: cache.deferred(make, given) for name in list(names)[:1]}


def _on_one_row(call: Call, packing: Packing, proceed: Proceed) -> Any:
    assert packing.row is not None
    ids, arguments = call.batch.tokens, inputs.packed(call, packing)
    call = call.changed(arguments, row=packing.row)
    if tracing.has_left_a_graph():  # which must depend on no size of this batch
        call = call.changed(batch=NO_TEXT)
        tracing.let_vary(packing.row.cuts)
        tracing.let_vary(arguments.values(), len(packing.layout.slots))
    with _embedding_on_padded_ids(packing, ids):
        return tracing.inside_the_graph(proceed, call)


def _by_a_padded_pass(call: Call, packing: Packing, packed: Tensor, proceed: Proceed) -> Any:
    """A mixer's state depends on the pads, so only a padded pass can give that cache."""
    real, device = packing.layout.slots[packing.rows.real], packed.device.type  # type: ignore[union-attr]
    slots = real[:: max(1, len(real) // 64)]
    before = take(packed[0].detach(), packing.layout.tokens.flat[slots]).float()
    how = {"dtype": torch.get_autocast_dtype(device), "enabled": torch.is_autocast_enabled(device)}
    changes = cache.without(call) | {"use_cache": True, "return_dict": True}
    again = functools.partial(proceed, call.changed(changes, packing=Padded()))
    with_gradients = torch.is_grad_enabled()
    tolerance = 1e-3 if packed.dtype == torch.float32 and not how["enabled"] else 5e-2

    def make() -> Any:
        with torch.autocast(device, **how), torch.set_grad_enabled(with_gradients):  # type: ignore[arg-type]
            output = again()
        now = take(output.last_hidden_state.flatten(0, 1), slots)
        if not (now - before).norm() <= tolerance * before.norm():
            raise NotImplementedError(
                "varattn.autopack fills this model's cache when it is first used, but the model has "
                "dropout or has changed since; call the model with use_cache=True"
            )
        return cache_in(output)

    return make


def _padded(results: dict[str, Any], name: str, packing: Packing) -> Any:
    x, length = results[name], len(packing.layout.slots)
    if isinstance(x, (tuple, list)):
        kind, items = type(x), {str(n): item for n, item in enumerate(x)}
        x = results[name] = None
        for n in items:
            items[n] = _padded(items, n, packing)
        return kind(items.values())
    if not isinstance(x, Tensor) or name == "pooler_output":
        return x
    for dim in (0, 1):  # a few models stack several streams of hidden states
        if x.shape[dim : dim + 2] == (1, length) and (dim == 0 or x.ndim > 3):
            padded = spread(x.squeeze(dim), packing.tokens, dim)
            return padded if name == "last_hidden_state" else head.unwatched(x, padded)
    # A router's logits have one axis for all the slots.
    return spread(x, packing.tokens.flatten()) if x.ndim == 2 and len(x) == length else x


def _embedding_on_padded_ids(packing: Packing, ids: Tensor) -> Any:
    """An embedding that is no plain lookup gets the padded ids, and its hooks see them too."""
    if packing.plain_embedding:
        return contextlib.nullcontext()
    slots = packing.layout.slots
    return around(
        models.embedding_of(packing.backbone),
        lambda x: ids.to(x.device) if x.shape[:2] == (1, len(slots)) else None,
        lambda vectors: take(vectors.flatten(0, 1), slots)[None],
    )
