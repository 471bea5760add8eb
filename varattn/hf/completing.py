"""Changes a packed batch's arguments, so that each document gets what it would get alone."""

from typing import Any

import torch
import transformers
from torch import Tensor

from varattn import tracing
from varattn.hf import model_table, telling
from varattn.hf.documents import is_numbered
from varattn.hf.inputs import Inputs, cache_in

IGNORED = -100  # the label that transformers' losses leave out
_CURE = "Set each document's first label to -100, as DataCollatorWithFlattening does."


def labels(model: Any, inputs: Inputs, vouched: bool) -> dict[str, Tensor]:
    """Labels with which no document's last token predicts the next one's first."""
    given, starts, tokens = inputs.given, inputs.starts, inputs.tokens
    if starts is None or not isinstance(model, transformers.GenerationMixin):
        return {}
    shifted = given.get("shift_labels")
    if isinstance(shifted, Tensor) and shifted.shape == tokens.shape:
        # These may name a target after a document's end on purpose, so they stay as they are.
        crossing = starts[:, 1:] & (shifted[:, :-1].to(tokens.device) == tokens[:, 1:])
        telling.warn_if(
            crossing.any(),
            "varattn found shift_labels that make a document predict the next one's first token. "
            "Set each document's last shifted label to -100.",
        )
    wanted = given.get("labels")
    if not isinstance(wanted, Tensor) or wanted.shape != starts.shape:
        return {}

    crossing = starts.to(wanted.device) & (wanted != IGNORED)
    crossing[:, 0] = False
    shifts = model_table.shifts_labels(model)
    if not (shifts and vouched and model_table.has_upstream_forward(type(model))):
        # Its labels may have been shifted already, unless they are the tokens themselves.
        if tokens.shape != wanted.shape:
            telling.warn_if(
                crossing.any() & shifts,
                "varattn found a label on a document's first token. If this model shifts its "
                f"labels, the document before learns to predict it. {_CURE}",
            )
            return {}
        crossing = crossing & ((wanted == tokens.to(wanted.device)) | (wanted == IGNORED)).all()
    telling.warn_if(
        crossing.any(),
        "varattn ignores labels that make a document predict the next one's first token, but a "
        f"trainer that counts labels itself still counts them, which shrinks the loss. {_CURE}",
    )
    return {"labels": wanted.masked_fill(crossing, IGNORED)}


def attention_mask(model: Any, inputs: Inputs, names: tuple[str, ...]) -> dict[str, Tensor]:
    """A mask of 0 and 1 in place of a numbered one, or of ones where that is better than none."""
    given, (cu, ids, seq_idx, numbers) = inputs.given, inputs.documents.forms
    if given.get("attention_mask") is not None:
        # A router's loss, for one, multiplies by the mask. Other code may pass the numbers on.
        ours = numbers is given["attention_mask"] and model_table.has_upstream_forward(type(model))
        return {"attention_mask": given["attention_mask"].clamp(max=1)} if ours else {}

    # With no mask, transformers looks for documents itself. That lets later documents see the first
    # one's images, and in eager code waits for the device. An all-ones mask turns it off.
    images = given.get("pixel_values") is not None
    useful = cu is not None or seq_idx is not None or (ids is not None and images)
    harmless = not tracing.values_are_known() and tracing.closures_are_readable() and not images
    if not useful or harmless or "attention_mask" not in names or cache_in(given) is not None:
        return {}
    shape, device = inputs.tokens.shape[:2], inputs.tokens.device
    return {"attention_mask": torch.ones(shape, dtype=torch.bool, device=device)}


def position_ids(model: Any, inputs: Inputs, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Ids that restart with each document, for a packed batch that has none."""
    given, (cu, _, seq_idx, numbers) = inputs.given, inputs.documents.forms
    if (
        inputs.starts is None
        or "position_ids" not in names
        or given.get("position_ids") is not None
    ):
        return {}
    if given.get("pixel_values") is not None and hasattr(model.base_model, "get_rope_index"):
        return {}  # it places images itself
    cache = cache_in(given)
    if cu is not None or seq_idx is not None:
        return {
            "position_ids": inputs.positions() + (0 if cache is None else cache.get_seq_length())
        }
    if numbers is None:
        return {}

    # Most masks are only padding, and then the model must keep the ids that it would make itself.
    numbered = is_numbered(numbers)
    known = telling.peek(numbered)
    if known is None and cache is None and model_table.counts_positions_from_zero(model):
        known = True  # for a plain mask, the ids below are 0, 1, 2...
    elif known is None and tracing.values_are_known(numbered):
        known = bool(numbered.cpu())  # a padded batch waits for the device in any case
        if not known:  # so that an inner model does not read it again
            inputs.documents = inputs.documents.changed(mask_numbers=None)
    elif known is None:
        telling.raise_if(
            numbered,
            NotImplementedError,
            "attention_mask numbers documents, and for this model varattn cannot supply their "
            "positions under torch.compile; give the batch position_ids too",
        )
    return {"position_ids": inputs.positions(skip_left_pads=numbered)} if known else {}
