"""Spares a language model's output head, and its loss, the pads and the repeats."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn.backends.forest import Indices
from varattn.hf import AUTOPACK, models, user_code
from varattn.hf.autopack import causes
from varattn.hf.autopack.decisions import Later, Packing
from varattn.hf.forward.call import Call, Proceed, around, output_of, thread
from varattn.hf.rows import spread, take, to_device, with_pads_filled
from varattn.internals import has_backward_hooks, hook_tables, is_compiled, modules_in

# For a moment the logits exist both packed and padded, which a smaller saving is not worth.
_MOST_KEPT = 7 / 8
_PIECES = 256  # in which logits move within their tensor


def plans_ahead(call: Call) -> bool:
    """Whether this is a head that only hands its batch to the backbone, and then scores tokens."""
    model, base = call.model, call.model.base_model
    is_known = call.forward.upstream if _is_fused(call) else call.forward.plain
    if (
        not (is_known and models.has_a_token_head(model))
        or is_compiled(base)
        or models.has_a_source(model)
    ):
        return False
    # A user's hook may change the batch, and a checkpoint runs the backbone again by itself.
    code = [x for y in (base.forward, *user_code.hooks_on([base])) for x in user_code.origins(y)]
    hooked = user_code.own_hook([base, model] if "forward" in vars(model) else [base])
    return not (hooked or any("checkpoint" in x or "_dynamo" in x for x in code))


def unwatched(packed: Tensor, padded: Tensor) -> Tensor:
    """The padded copy of a result. Later layers use the packed one, so their gradient skips it."""
    copy = weakref.ref(padded)

    def check(_: Tensor) -> None:
        if (x := copy()) is not None and (x.retains_grad or has_backward_hooks(x)):
            raise NotImplementedError(
                "under varattn.autopack, the returned hidden_states and logits are copies, and "
                "the gradient of the model's loss does not pass through them; to inspect that "
                "gradient, call autopack(model, enabled=False)"
            )

    if packed.requires_grad:
        packed.register_hook(check)
    return padded


def _is_fused(call: Call) -> bool:
    """TRL's `fused_lm_head` gives each label's log-probability, and forms no logits."""
    others = (call.given.get(name) for name in ("shift_labels", "support_ids", "score_ids"))
    return call.given.get("fused_lm_head") is True and all(x is None for x in others)


def run(call: Call, packing: Packing, proceed: Proceed) -> Any:
    model, tokens = call.model, packing.tokens
    output_layer, labels = _output_layer(model), call.given.get("labels")
    if output_layer is not None and isinstance(labels, Tensor) and labels.shape == tokens.shape:
        is_whole = isinstance(packing.columns, slice) and not packing.columns.start
        is_usual = is_whole and call.setting("return_dict")
        if is_usual and _is_fused(call):
            return _on_one_row(call, packing, packing.scored[:, :-1], proceed)
        if is_usual and models.has_the_usual_loss(model):
            if thread.now.loss_only is model:
                marks = packing.scored.copy()
                marks.flat[packing.layout.slots[0]] |= not marks.any()  # the head needs a slot
                return _on_one_row(call, packing, marks, proceed, with_logits=False)
            if _is_worth_it(tokens):
                return _on_one_row(call, packing, tokens >= 0, proceed)

    return _on_padded_rows(call.changed(packing=packing), output_layer, lambda: packing, proceed)


@contextlib.contextmanager
def without_logits(model: Any) -> Iterator[None]:
    """Inside this, a packed pass of the model scores its labels and returns no logits."""
    now, before = thread.now, thread.now.loss_only
    try:
        now.loss_only = model
        yield
    finally:
        now.loss_only = before


def stays_on_one_row(model: Any, is_fused: bool) -> bool:
    """Whether a padded batch with labels should build nothing large in the padded shape.

    That is with TRL's fused head, or under `without_logits`.
    """
    settings, backbone = vars(model).get(AUTOPACK), models.backbone_in(model)
    if settings is None or settings.warned or models.packs_by_layer_alone(model):
        return False
    is_later = backbone.config is not model.config and models.is_stack(backbone)
    if is_later or not models.has_a_token_head(model) or user_code.own_hook([backbone]):
        return False
    return is_fused or (models.has_the_usual_loss(model) and _output_layer(model) is not None)


def run_later(call: Call, later: Later, proceed: Proceed) -> Any:
    """A text model inside will decide, before the head runs."""
    call = call.changed(packing=later)
    if not models.has_a_token_head(call.model):
        return proceed(call)
    return _on_padded_rows(call, _output_layer(call.model), lambda: later.for_the_head, proceed)


def _output_layer(model: Any) -> Any:
    """None if a user's code would see it run on one row."""
    layer = model.get_output_embeddings()
    outside = modules_in(model, but=model.base_model)[1:] + modules_in(layer)
    return None if causes.of_the_code(model, outside) else layer


def _on_padded_rows(call: Call, layer: Any, decided: Callable[[], Any], proceed: Proceed) -> Any:
    def scored_tokens() -> Indices | None:
        return None if (packing := decided()) is None else packing.tokens[:, packing.columns]

    with _logits_once(layer, scored_tokens):
        output = proceed(call)
    if (tokens := scored_tokens()) is None or (layer is not None and _is_worth_it(tokens)):
        return output
    # The head has run on the pads' filling, so its result must pass no gradient back from there.
    for x in output.values() if isinstance(output, dict) else output:
        if isinstance(x, Tensor) and x.requires_grad and x.shape[:-1] == tokens.shape:
            pads = to_device(tokens < 0, x.device)[..., None]
            x.register_hook(lambda y, pads=pads: None if y is None else y.masked_fill(pads, 0))
            break
    return output


def _is_worth_it(tokens: Indices) -> bool:
    return 0 < len(np.unique(tokens[tokens >= 0])) <= _MOST_KEPT * tokens.size


def _on_one_row(
    call: Call, packing: Packing, marks: Any, proceed: Proceed, with_logits: bool = True
) -> Any:
    """The backbone hands the head only the marked slots, as one row, and the labels match."""
    (rows, columns), width = np.nonzero(marks), packing.tokens.shape[1]
    slots, shifts = rows * width + columns, models.shifts_labels(call.model)
    if not len(slots):
        return proceed(call.changed(packing=packing))
    ignored, changes = call.ignored_label, {}
    # A head that shifts its labels drops its last slot and its first label, so it gets spare ones.
    for name, shift in (("labels", int(shifts)), ("shift_labels", 0)):
        if call.given.get(name) is not None:
            wanted = take(pad(call.given[name], (-shift, shift), value=ignored).flatten(), slots)
            changes[name] = pad(wanted, (shift, shifts - shift), value=ignored)[None]
    slots = np.pad(slots, (0, int(shifts)), "edge")
    output_layer = None if _is_fused(call) else call.model.get_output_embeddings()
    with _logits_once(output_layer, lambda: packing.tokens.flatten()[slots][None]):
        output = proceed(call.changed(changes, packing=packing._replace(head_slots=slots)))
    if not with_logits:
        return output_of(type(output), {**output, "logits": None})

    # A head may score only the labelled slots, and then its logits have no axis for the rows.
    shape, filler = ((1, len(rows)), 0) if _is_fused(call) else ((1, len(slots)), None)
    places = np.where(marks, marks.cumsum().reshape(marks.shape) - 1, -1)
    by_slot = (name for name in output if getattr(output[name], "shape", ())[:2] == shape)
    padded = {name: spread(output[name][0], places, pad=filler) for name in by_slot}
    copies = {name: unwatched(output[name], x) for name, x in padded.items()}
    return output_of(type(output), {**output, **copies})


def _logits_once(
    layer: Any, tokens_of: Callable[[], Any]
) -> contextlib.AbstractContextManager[Any]:
    """The output layer computes each of its input's distinct tokens once, and no pad."""
    in_place = not torch.is_grad_enabled()
    if layer is None or (in_place and not _is_a_bare_linear(layer)):
        return contextlib.nullcontext()
    waiting = []

    def pack(padded: Tensor) -> Tensor | None:
        tokens = tokens_of()
        if tokens is None or padded.shape[:2] != tokens.shape or not _is_worth_it(tokens):
            return None
        firsts = np.sort(np.unique(tokens, return_index=True)[1][int(tokens.min() < 0) :])
        places = np.full(tokens.max() + 2, -1)  # the last place serves the token -1
        places[tokens.flat[firsts]] = np.arange(len(firsts))
        waiting.append((hidden := take(padded.flatten(0, 1), firsts), places[tokens]))
        return hidden[None, : 0 if in_place else None]

    def unpack(logits: Tensor) -> Tensor:
        x, where = waiting.pop()
        return (
            _in_one_tensor(layer, x.to(logits.dtype), where)
            if in_place
            else spread(logits[0], where)
        )

    return around(layer, pack, unpack)


def _is_a_bare_linear(layer: Any) -> bool:
    is_linear = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
    return is_linear and type(layer.weight) is torch.nn.Parameter and not hook_tables([layer])


def _in_one_tensor(layer: Any, hidden: Tensor, places: Indices) -> Tensor:
    """With no gradient the logits are most of a pass's memory, so they are never held twice.

    They are computed into the front of the padded tensor. Each then moves towards its end.
    """
    flat, logits = places.flatten(), hidden.new_empty(places.size, layer.out_features)
    front = torch.mm(hidden, layer.weight.to(hidden.dtype).T, out=logits[: len(hidden)])
    if layer.bias is not None:
        front += layer.bias
    step = -(-len(flat) // _PIECES)
    for begin in reversed(range(0, len(flat), step)):
        logits[begin : begin + step] = take(logits, flat[begin : begin + step].clip(min=0))
    return with_pads_filled(logits, flat).unflatten(0, places.shape)
