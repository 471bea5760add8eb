"""Raises where a packed batch would not give what its documents give as padded rows."""

from typing import Any

import torch
import transformers
from torch import Tensor, distributed
from torch.fx.experimental.symbolic_shapes import statically_known_true

from varattn import tracing
from varattn.backends.boundaries import peek, raise_if
from varattn.hf import LEAK, check_packing, models, user_code
from varattn.hf.activations import tensors_in
from varattn.hf.forward.batch import read_batch
from varattn.hf.forward.call import Call, thread
from varattn.hf.forward.documents import CU, IDS

_PAD = "Pad instead of packing: one example a row, with an attention_mask."
_ONE_PROMPT = "Generate from one prompt a row."
_WAS_PACKED = "_varattn_was_packed"  # an attribute that we give a cache


def refuse_if(packed: Tensor | None, cause: str | None, cure: str = _PAD) -> None:
    """A plain error is worth a wait for the device, which only such a model pays."""
    if packed is not None and cause:
        message = f"varattn cannot take this packed batch: {cause}. {cure}"
        raise_if(packed, NotImplementedError, message, wait=True)


def refuse_to_generate(packed: Tensor | None) -> None:
    refuse_if(packed, "only each row's last document would get a next token", _ONE_PROMPT)


def refuse_what_cannot_be_packed(call: Call) -> None:
    packed = call.batch.packed
    for caller in call.callers() if call.is_first else ():
        if models.has_a_source(caller.model):
            # It would take the encoder's boundaries for its decoder's too.
            packed = torch.tensor(True) if CU in call.batch.forms else packed
            refuse_if(packed, "it cannot pair an encoder's documents with a decoder's")
        if any(settings.is_prompt_learning for settings in caller.adapters):
            refuse_if(
                packed,
                "prompt tuning, or a cached prefix, would come before only the first document of "
                "a row",
            )
        is_a_head = caller.model is not call.model and caller.forward.upstream
        if is_a_head and models.pools(caller.model):
            refuse_if(
                packed, "its head takes several rows for each example, as for multiple choice"
            )
    kept = call.given.get("logits_to_keep")
    if isinstance(kept, int) and kept == 1 and not thread.now.generating:
        refuse_to_generate(packed)


def refuse_to_continue(was_packed: Tensor) -> None:
    cause = "its cache holds several documents in a row, and new tokens would see them all"
    refuse_if(was_packed, cause, _ONE_PROMPT)


def refuse_a_packed_cache(cache: Any) -> None:
    if (was_packed := getattr(cache, _WAS_PACKED, None)) is not None:
        refuse_to_continue(was_packed & (cache.get_seq_length() > 0))
        setattr(cache, _WAS_PACKED, None)


def refuse_leaks(call: Call) -> None:
    """Raise unless the model's layers, adapters and positions keep its documents apart."""
    model, packed, trial = call.model, call.batch.packed, thread.now.trial
    if thread.now.generating or call.unflattened:  # neither has several documents in a row
        return
    _refuse_positions_along_the_row(call)
    config, width = model.config.get_text_config(), call.batch.real.shape[1]
    if trial is None:
        refuse_if(packed, _leak(call, models.doubt_about(model, config)))
    if packed is not None:
        fault = None if models.is_known(config) else models.mixing_layers(config)
        fault = fault or models.fault_in(call.adapters) or models.fault(config, width)
        if trial is None:
            refuse_if(packed, fault)
        elif peek(packed, wait=True):
            trial.faults[model] = fault


def _leak(call: Call, doubt: str | None) -> str | None:
    """A model with code that we have not checked is tested once, on tiny documents."""
    model, packed = call.model, call.batch.packed
    if not hasattr(model, LEAK) and check_packing.can_run_inside(call):
        # A forward may run collectives, so every rank tests, whatever its own batch is.
        together = distributed.is_available() and distributed.is_initialized()
        if together or (packed is not None and peek(packed) is not False):
            has_own_code = doubt or user_code.own_layers(
                model.modules(), models.trusted_layers(model)
            )
            setattr(model, LEAK, check_packing.leak_in(call, bool(doubt)) if has_own_code else "")
    untested = doubt and f"{doubt}, and cannot be tested in this call. {check_packing.ADVICE}"
    return getattr(model, LEAK, untested)


def _refuse_positions_along_the_row(call: Call) -> None:
    """Qwen2-VL and its kin place images on three axes, and no one axis says where texts start."""
    given, ids, packed = call.given, call.given.get(IDS), call.batch.packed
    is_the_models = call.outer and call.outer.forward.plain and call.outer.given.get(IDS) is None
    if not isinstance(ids, Tensor) or (is_the_models and packed is None):
        return
    if ids.ndim == 3 and len(ids) == 3 and packed is None:
        # An example starts where the position is 0 on every axis.
        slots = torch.arange(1, ids.shape[2] + 1, device=ids.device)
        packed = read_batch({**given, IDS: slots * ids.any(0)}).packed
    elif ids.ndim == 3 or not models.places_images(call.model, given):
        return
    cure = (
        "Pass position_ids of shape (4, batch, tokens): first the text positions, then the three "
        "image axes."
    )
    refuse_if(
        packed,
        "this model's position_ids have three axes for images, which do not show where documents "
        "start",
        cure,
    )


def check_output(call: Call, output: Any) -> None:
    """Raise if it has one result for a whole packed row, and mark a cache that holds such a row."""
    packed, now = call.batch.packed, thread.now
    # What an inner model returns may never be used, as a pooler's output often is not.
    if not call.is_first or packed is None or now.trial or now.generating or peek(packed) is False:
        return
    results = output.values() if isinstance(output, dict) else output
    for x in results if isinstance(output, (dict, tuple)) else ():
        if isinstance(x, transformers.Cache) and not tracing.is_exporting():
            setattr(x, _WAS_PACKED, packed)
    if call.forward.upstream and models.has_a_token_head(call.model):
        return
    tensors = dict(tensors_in(output))
    only_a_loss = models.pools(call.model) and all(not x.ndim for x in tensors.values())
    for name, x in tensors.items():
        if only_a_loss or _is_one_a_row(name, x, *call.batch.tokens.shape[:2]):
            cure = f"Pool each document's hidden states yourself, outside the model. Or: {_PAD}"
            refuse_if(
                packed, f"its output {name!r} has one result for each row, not each document", cure
            )


def _is_one_a_row(name: str, x: Tensor, rows: int, width: int) -> bool:
    """(rows), (rows, n) or (rows, 1, n), where n does not count tokens or next-token labels."""
    # `statically_known_true` keeps torch.export from tying a length to the size of a model.
    if x.ndim == 0 or "loss" in name or not statically_known_true(x.shape[0] == rows):
        return False
    if x.ndim == 2 and "pool" not in name and name != "start_logits":  # that takes a row's softmax
        return not any(statically_known_true(x.shape[1] == n) for n in (width, width - 1))
    return all(statically_known_true(size == 1) for size in x.shape[1:-1])
