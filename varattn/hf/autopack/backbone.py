"""Runs a backbone as a Packing says, and gives its outputs back padded."""

import contextlib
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
from varattn.hf.forward.batch import NO_TEXT, cache_in
from varattn.hf.forward.call import Call, Proceed, around, output_of
from varattn.hf.mixers.calls import in_rows
from varattn.hf.mixers.rows import Rows, keep_alive
from varattn.hf.rows import spread, take, to_device

_CHANGED = (
    "varattn.autopack computes this model's cache only when it is first used, and cannot now, "
    "because the model has dropout or its weights have changed; call the model with "
    "use_cache=True"
)


def run(call: Call, packing: Packing, proceed: Proceed) -> Any:
    model, rows, recorder = call.model, packing.rows, None
    keeps_a_cache = cache_in(call.given) is not None or (
        packing.may_cache and cache.is_wanted(call)
    )
    changes = {"return_dict": True} | ({} if rows and rows.whole else cache.without(call))
    if keeps_a_cache and rows is None:
        changes |= {cache.ARGUMENT: (recorder := cache.Recorder(model.config)), "use_cache": True}

    inner = call.changed(changes, packing=packing)
    with contextlib.nullcontext() if rows is None else in_rows(model, rows):
        output = proceed(inner) if packing.row is None else _on_one_row(inner, packing, proceed)
    kind, results, packed = type(output), dict(output), output.last_hidden_state
    del output  # so that each packed result is freed once it is padded
    if rows is not None:
        keep_alive(rows, packed)
    if packing.row is None:  # the backbone's last steps have run on the pads' filling too
        packed = take(packed.flatten(0, 1), packing.layout.slots)[None]
        results["last_hidden_state"] = packed
    pools = "pooler_output" in results and packing.row is not None
    for name in results:
        if name != "last_hidden_state" or pools or packing.head_slots is None:
            results[name] = _padded(results, name, packing)
    if pools:
        results["pooler_output"] = models.pooled(model, results["last_hidden_state"])

    if recorder is not None:
        results |= cache.as_a_result(kind, _recorded_cache(call, recorder, packing))
    elif rows is not None and rows.whole:
        _repeat_rows(cache_in(results), rows, packing)
    elif rows is not None and keeps_a_cache:
        make = _by_a_padded_pass(call, packing, rows, packed, proceed)
        results |= cache.as_a_result(kind, cache.deferred(make, cache_in(call.given)))
    if packing.head_slots is not None:
        results["last_hidden_state"] = take(packed, packing.tokens.flatten()[packing.head_slots], 1)
    output = output_of(kind, results)
    return output if call.setting("return_dict") else output.to_tuple()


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


def _recorded_cache(call: Call, recorder: cache.Recorder, packing: Packing) -> Any:
    given, config, tokens = cache_in(call.given), call.model.config, packing.tokens
    if cache.is_asked_for(call):
        own = DynamicCache(config=config) if given is None else given
        return recorder.fill(own, tokens, once=True)
    return cache.deferred(lambda: recorder.fill(DynamicCache(config=config), tokens), given)


def _repeat_rows(filled: Any, rows: Rows, packing: Packing) -> None:
    """The mixers have filled the cache with each distinct row once."""
    if filled is not None and len(rows.paths) < len(packing.tokens):
        places = {path.tobytes(): n for n, path in enumerate(rows.paths.values())}
        order = np.array([places[path.tobytes()] for path in packing.layout.tokens])
        filled.reorder_cache(to_device(order, rows.device))


def _by_a_padded_pass(
    call: Call, packing: Packing, rows: Rows, packed: Tensor, proceed: Proceed
) -> Any:
    """What makes the cache. A mixer's state depends on the pads, so that takes a padded pass."""
    tokens, device = np.flatnonzero(rows.real), packed.device.type
    sample = tokens[:: max(1, len(tokens) // 64)]  # by which to tell that the model is the same
    slots, before = packing.layout.slots[sample], take(packed[0].detach(), sample).float()
    dtype, mixed = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    # The caller may write its next batch into the same tensors.
    copies = {name: x.clone() for name, x in call.given.items() if type(x) is Tensor}
    changes = copies | cache.without(call) | {"use_cache": True, "return_dict": True}
    again = functools.partial(proceed, call.changed(changes, packing=Padded()))
    with_gradients = torch.is_grad_enabled()
    tolerance = 1e-3 if packed.dtype == torch.float32 and not mixed else 5e-2

    def make() -> Any:
        with torch.autocast(device, dtype, mixed), torch.set_grad_enabled(with_gradients):
            output = again()
        now = take(output.last_hidden_state.flatten(0, 1), slots)
        if not (now - before).norm() <= tolerance * before.norm():
            raise NotImplementedError(_CHANGED)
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
