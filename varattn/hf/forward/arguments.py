"""Changes a packed batch's arguments, so that each document gets what it would get padded."""

import contextlib
import dataclasses
import math
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.backends.boundaries import peek, raise_if
from varattn.hf import models
from varattn.hf.forward import pooling
from varattn.hf.forward.batch import Batch, cache_in
from varattn.hf.forward.call import Call
from varattn.hf.forward.documents import CU, IDS, NUMBERS, SEQ_IDX, fits
from varattn.hf.forward.refusals import refuse_if
from varattn.hf.masks.interface import planned_ahead
from varattn.hf.rows import to_device

_CURE = "Give each document's first token the label -100, as DataCollatorWithFlattening does."


def completed(call: Call) -> Call:
    """The call with the labels, the mask and the positions that its documents need."""
    batch, changes = call.batch, labels(call)
    if (ids := _position_ids(call, batch)) is not None:
        changes[IDS], batch = ids, dataclasses.replace(batch, forms={**batch.forms, IDS: ids})
    mask = _attention_mask(call, call.batch)
    if isinstance(mask, dict) or mask is not batch.mask:  # torch 2.11 cannot trace `is` on dicts
        changes["attention_mask"] = mask
        batch = dataclasses.replace(batch, mask=mask, added_mask=batch.mask is None)
    call = call.changed(changes, batch=batch)
    return with_offset_positions(call) if models.is_backbone(call.model) else call


def labels(call: Call) -> dict[str, Tensor]:
    """Labels with which no document's last token predicts the next one's first."""
    batch, given, ignored = call.batch, call.given, call.ignored_label
    wanted = {
        name: to_device(given[name], batch.real.device)
        for name in ("labels", "shift_labels")
        if isinstance(given.get(name), Tensor) and given[name].shape == batch.real.shape
    }
    if batch.packed is None or not wanted or not _may_predict_next_tokens(call):
        return {}
    firsts = batch.firsts() & (torch.arange(batch.real.shape[1], device=batch.real.device) > 0)
    changes = {n: x.masked_fill(_crossing(call, n, x, firsts), ignored) for n, x in wanted.items()}
    if (count := given.get("num_items_in_batch")) is not None:
        name = list(wanted)[-1]  # the loss reads shift_labels if there are any
        scored = (changes[name] != ignored)[:, int(name == "labels") :].sum()
        count = to_device(count, scored.device) if isinstance(count, Tensor) else count
        raise_if(
            (changes[name] != wanted[name]).any() & (scored != count).any(),
            ValueError,
            f"varattn cannot take these {name}: they make a document predict the next one's first "
            f"token, and num_items_in_batch counts those, which would shrink the loss. {_CURE}",
        )
    return {name: x.to(given[name].device) for name, x in changes.items()}


def _may_predict_next_tokens(call: Call) -> bool:
    if call.forward.upstream:
        return models.shifts_labels(call.model)
    generates = isinstance(call.model, transformers.GenerationMixin)
    return generates or models.is_causal(call.model.modules())


def _crossing(call: Call, name: str, wanted: Tensor, firsts: Tensor) -> Tensor:
    tokens, scored, lasts = call.batch.tokens, wanted != call.ignored_label, pad(firsts, (-1, 1))
    if name == "labels" and call.forward.upstream:
        return firsts
    if tokens.ndim == 3:
        at_a_boundary = ((firsts if name == "labels" else lasts) & scored).any()
        refuse_if(at_a_boundary, f"without input_ids it cannot tell what its {name} predict", _CURE)
        return torch.zeros_like(firsts)
    # A shifted label may name a target after its document's end on purpose, such as an end token.
    is_next = wanted == pad(tokens, (-1, 1), value=-1)
    if name == "shift_labels":
        return lasts & is_next
    # A forward of the user's own may shift its labels or not. What most of them are shows which.
    nexts, sames, half = is_next.sum(), (wanted == tokens).sum(), scored.sum() / 2
    return torch.where(nexts > sames, lasts & is_next & (nexts > half), firsts & (sames > half))


def _attention_mask(call: Call, batch: Batch) -> Any:
    """A mask of 0 and 1 in place of a numbered one, or of ones where that is better than none."""
    if batch.mask is not None:
        # A router's loss, for one, multiplies by the mask. A user's code may pass the numbers on.
        clamps = batch.forms.get(NUMBERS) is batch.mask and call.forward.upstream
        return batch.mask.clamp(max=1) if clamps else planned_ahead(batch.mask, batch.documents)
    # With no mask, transformers looks for documents itself. That lets later documents see the first
    # one's images, and in eager code waits for the device. An all-ones mask turns it off.
    images = call.given.get("pixel_values") is not None
    useful = CU in batch.forms or SEQ_IDX in batch.forms or (IDS in batch.forms and images)
    harmless = not tracing.values_are_known() and tracing.closures_are_readable() and not images
    takes_one = "attention_mask" in call.forward.names and cache_in(call.given) is None
    is_ours = useful and not models.doubt_about(call.model, call.model.config.get_text_config())
    return batch.real if is_ours and takes_one and not harmless else None


def settled(call: Call, batch: Batch) -> Batch:
    """Most masks are only padding. On a GPU that takes a read, which a padded batch has anyway."""
    unread = list(batch.forms) == [NUMBERS] and tracing.values_are_known(batch.packed)
    if unread and _has_own_ids(call) and not batch.packed.cpu():
        return Batch(batch.tokens, batch.real, batch.mask, {})
    return batch


def _has_own_ids(call: Call) -> bool:
    """Whether giving it the position ids 0, 1, 2... might differ from giving it none."""
    rotary = getattr(call.model.config, "rope_parameters", None) is not None
    plain = rotary and call.forward.upstream and models.is_checked(call.model.config)
    return not plain or cache_in(call.given) is not None


def _position_ids(call: Call, batch: Batch) -> Tensor | None:
    """Ids that restart with each document, for a packed batch that has none."""
    model, cache, forms = call.model, cache_in(call.given), batch.forms
    takes_them = IDS in call.forward.names and call.given.get(IDS) is None
    if batch.packed is None or not takes_them or models.places_images(model, call.given):
        return None
    # A mask that was not read may be only padding. Then the ids below are 0, 1, 2 and so on.
    is_unread = list(forms) == [NUMBERS] and not tracing.values_are_known(batch.packed)
    if is_unread and _has_own_ids(call):
        cause = "under torch.compile, varattn cannot work out this model's position_ids"
        refuse_if(batch.packed, cause, "Give the batch position_ids too.")
        return None
    ids = batch.since_start(torch.ones_like(batch.real))
    # Dynamic RoPE follows the highest id, so no pad may count past the longest document.
    ids = torch.where(batch.packed, ids.minimum((ids * batch.real).max()), ids)
    return ids + (0 if cache is None else cache.get_seq_length())


def with_offset_positions(call: Call) -> Call:
    """RoBERTa and its kin count from after the pad's id, where a collator's ids count from 0."""
    batch, ids, config = call.batch, call.given.get(IDS), call.model.config
    applies = batch.packed is not None and models.counts_after_the_pad(config)
    if not applies or ids is None or not fits(ids, *batch.real.shape):
        return call
    # A collator gives a batch of one example in the same form, with no mask.
    flattened = CU in batch.forms or SEQ_IDX in batch.forms
    flattened = flattened or (batch.mask is None and len(batch.real) == 1)
    ids, pad_id = ids.to(batch.real.device), config.pad_token_id
    # The model counts no pad, even an unmasked one.
    pads = batch.tokens == pad_id if batch.tokens.ndim == 2 else torch.zeros_like(batch.real)
    offset = (ids + pad_id + 1 - batch.since_start(pads & batch.real)).masked_fill(pads, pad_id)
    from_zero = ((ids == 0) & batch.real).any() & (batch.packed | flattened)
    call = call.changed({IDS: torch.where(from_zero, offset, ids)})
    if batch.mask is None and peek(from_zero & pads.any(), wait=True) is not False:
        return call.changed({"attention_mask": batch.real})  # or transformers cuts at each pad
    return call


def padded_noise(call: Call) -> contextlib.AbstractContextManager[Any]:
    """NEFTune divides its noise by the root of a row's length, which packing has raised."""
    need = "NEFTune's noise depends on the longest document, which torch.compile cannot read"
    on_one_row = call.is_first and not models.packs_by_layer_alone(call.model)
    if not (on_one_row and models.adds_noise(call.model) and pooling.is_packed(call, need)):
        return contextlib.nullcontext()
    factor = math.sqrt(call.batch.real.shape[1] / pooling.documents_as_rows(call).shape[1])
    embedding, undo = models.embedding_of(call.model), contextlib.ExitStack()
    undo.callback(setattr, embedding, "neftune_noise_alpha", embedding.neftune_noise_alpha)
    embedding.neftune_noise_alpha = embedding.neftune_noise_alpha * factor
    return undo
