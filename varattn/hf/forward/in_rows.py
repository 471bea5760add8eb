"""The stage that gives a packed batch's documents as rows to the modules that need rows."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import tracing
from varattn.hf import MIXES, models
from varattn.hf.autopack import cache
from varattn.hf.autopack import stage as autopack
from varattn.hf.autopack.decisions import Packing
from varattn.hf.forward import pooling, refusals
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS, NO_TEXT, cache_in
from varattn.hf.forward.call import Call, Proceed, output_of
from varattn.hf.forward.documents import NUMBERS
from varattn.hf.mixers import table
from varattn.hf.mixers.calls import in_rows
from varattn.hf.mixers.rows import Rows, keep_alive, running
from varattn.hf.rows import as_arrays, spread

_TRACED = (
    "some of its layers need each document in a row of its own, and under fullgraph=True the "
    "number of rows cannot vary"
)


def run(call: Call, proceed: Proceed) -> Any:
    model, forms = call.model, call.batch.forms
    has_text = call.batch is not NO_TEXT and call.batch.tokens.shape[1] > 1
    if not (has_text and call.forward.plain and models.packs_by_layer(model.config)):
        return autopack.run(call, proceed)
    if not models.needs_rows(model.config):
        had_rows = MIXES in model.__dict__ and tracing.values_are_known()
        return autopack.run(
            call, functools.partial(_noted, proceed=proceed) if had_rows else proceed
        )
    if tracing.values_are_known() or (set(forms) - {NUMBERS} and tracing.can_leave_the_graph()):
        return tracing.outside_the_graph(_run, call, proceed)
    refusals.refuse_if(call.batch.packed, _TRACED)  # most masks are only padding
    return autopack.run(call, proceed)


def _run(call: Call, proceed: Proceed) -> Any:
    model, packed = call.model, call.batch.packed
    if not models.is_stack(model):
        return autopack.run(call, proceed)
    if pooling.is_packed(call, "some of its layers need each document in a row of its own"):
        if cache.is_given(call):
            refusals.refuse_if(
                packed, "its cache has one state for each row, and not for each document"
            )
        if not models.is_checked(model.config):
            return _as_padded_rows(call, proceed)
        return autopack.run(call, functools.partial(_around_mixers, proceed=proceed))
    # A mixer with no kernel for boundaries refuses even those of one document.
    call = call.changed({name: None for name in BOUNDARY_KEYWORDS if name in call.given})
    return autopack.run(call, functools.partial(_noted, proceed=proceed))


def _noted(call: Call, proceed: Proceed) -> Any:
    """A pass with no rows. Inside autopack's own pass, this has nothing to do."""
    if isinstance(call.packing, Packing):
        return proceed(call)
    with running(table.mixers_in(call.model, attention_too=True), call.batch.real.shape, None):
        return tracing.inside_the_graph(proceed, call)


def _around_mixers(call: Call, proceed: Proceed) -> Any:
    """The backbone runs on the batch as it came, and each mixer on rows."""
    if isinstance(call.packing, Packing):
        return proceed(call)
    real, mixers = call.batch.real, table.mixers_in(call.model)
    if not mixers:
        refusals.refuse_if(call.batch.packed, models.mixing_layers(call.model.config))
    host = as_arrays(firsts=call.batch.firsts(), real=real)
    paths = np.split(np.arange(real.numel()), np.flatnonzero(host["firsts"])[1:])
    rows = Rows(mixers, real.shape, dict(enumerate(paths)), host["real"].flatten(), real.device)
    with in_rows(call.model, rows):
        output = tracing.inside_the_graph(proceed, _as_a_dict(call))
    keep_alive(rows, output.last_hidden_state)
    return _output(call, type(output), dict(output))


def _as_padded_rows(call: Call, proceed: Proceed) -> Any:
    """The backbone gets one document a row, and autopack packs each of its layers again."""
    documents, slots = pooling.documents_as_rows(call), call.batch.real.shape
    inner = _as_a_dict(pooling.as_rows(call, documents)).changed(outer=None)
    output = autopack.run(inner, functools.partial(_noted, proceed=proceed))
    places = np.full(slots.numel() + 1, -1)  # the last serves the documents' pads
    places[documents.flatten()] = np.arange(documents.size)

    def as_it_came(x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return type(x)(map(as_it_came, x))
        if isinstance(x, Tensor) and x.ndim > 2 and x.shape[:2] == documents.shape:
            return spread(x.flatten(0, 1), places[:-1].reshape(slots))
        is_a_routers = isinstance(x, Tensor) and x.ndim == 2 and len(x) == documents.size
        return spread(x, places[:-1]) if is_a_routers else x

    return _output(call, type(output), {name: as_it_came(x) for name, x in output.items()})


def _as_a_dict(call: Call) -> Call:
    if call.setting("output_attentions"):
        cause = "output_attentions is not available for this model's packed batches"
        refusals.refuse_if(call.batch.packed, cause)
    return call.changed(cache.without(call) | {"return_dict": True})


def _output(call: Call, kind: Any, results: dict[str, Any]) -> Any:
    if cache.is_wanted(call):
        refuse = functools.partial(refusals.refuse_to_continue, torch.tensor(True))
        results |= cache.as_a_result(kind, cache.deferred(refuse, cache_in(call.given)))
    output = output_of(kind, results)
    return output if call.setting("return_dict") else output.to_tuple()
