"""The arguments of a backbone, for the packed row."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from varattn import tracing
from varattn.hf import models
from varattn.hf.autopack.decisions import Packing
from varattn.hf.forward.batch import BOUNDARY_KEYWORDS
from varattn.hf.forward.call import Call
from varattn.hf.masks.mask import Mask
from varattn.hf.masks.tensor import MaskTensor, described_by
from varattn.hf.rows import as_arrays, take

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# A model of images gives these to its text model. Each has the rows and the slots as first axes.
FROM_MEDIA = ("moe_mm_token_type_ids", "per_layer_inputs", "ple_input_ids", "visual_pos_masks")
# Each of these has a vector for every slot that the other argument marks.
BY_MARKED_SLOT = {"deepstack_visual_embeds": "visual_pos_masks"}
LEFT_OUT = (*BOUNDARY_KEYWORDS, "cache_position")


def by_slot(call: Call, backbone: Any) -> dict[str, Tensor]:
    """The token types as (B, T), and the positions as (B, T, axes)."""
    real, ids = call.batch.real, call.given.get("position_ids")
    ids = models.default_positions(backbone, call.batch.tokens, real) if ids is None else ids
    ids = ids[..., None] if ids.ndim == 2 else ids.movedim(0, 2)
    given = {name: call.given.get(name) for name in TOKEN_TYPES} | {"position_ids": ids}
    found = {name: x.to(real.device) for name, x in given.items() if x is not None}
    return {name: x.expand(*real.shape, *x.shape[2:]) for name, x in found.items()}


def ready_masks(call: Call) -> list[Any]:
    """The Masks that were made ahead, by `generate` or around images. None stands for any other."""
    mask = call.batch.mask
    if isinstance(mask, dict):
        return [described_by(x) for x in mask.values()]
    return [] if mask is None or mask.ndim == 2 else [described_by(mask)]


def packed(call: Call, packing: Packing) -> dict[str, Any]:
    given, slots, tokens, mask = (
        call.given,
        packing.layout.slots,
        call.batch.tokens,
        call.batch.mask,
    )
    padded = by_slot(call, call.model) | {
        n: given[n] for n in FROM_MEDIA if given.get(n) is not None
    }
    padded["inputs_embeds" if tokens.ndim == 3 else "input_ids"] = tokens
    if not ready_masks(call):
        padded["attention_mask"] = (
            call.batch.real if mask is None else mask.expand_as(call.batch.real)
        )
    row: dict[str, Any] = {name: take(x.flatten(0, 1), slots)[None] for name, x in padded.items()}
    has_axes = getattr(given.get("position_ids"), "ndim", 2) == 3
    row["position_ids"] = row["position_ids"].movedim(2, 0)[slice(None) if has_axes else 0]
    if isinstance(mask, dict):
        row["attention_mask"] = {kind: _packed_mask(x, packing) for kind, x in mask.items()}
    elif ready_masks(call):
        row["attention_mask"] = _packed_mask(mask, packing)
    for name, marker in BY_MARKED_SLOT.items():
        if given.get(name) is not None:
            marks = as_arrays(marks=given[marker])["marks"].flatten()
            row[name] = [take(x, (np.cumsum(marks) - 1)[slots[marks[slots]]]) for x in given[name]]
    # With it, Gemma's last layers would run only on the packed row's last tokens.
    row |= {"logits_to_keep": 0} if "logits_to_keep" in given else {}
    return row | {name: None for name in LEFT_OUT if name in given}


def _packed_mask(given: Any, packing: Packing) -> Any:
    mask, row, layout = described_by(given), packing.row, packing.layout
    assert mask is not None
    assert mask.pattern is not None
    assert row is not None
    if (images := mask.pattern.images) is not None:  # the cuts now say what is attended both ways
        numbers = as_arrays(images=images[:, : mask.queries])["images"].flatten()[layout.slots]
        row = row._replace(cuts=layout.cuts(torch.from_numpy(numbers)[None]))
    pattern, size = dataclasses.replace(mask.pattern, images=None), len(layout.slots)
    new = Mask(1, size, size, mask.device, 0, pattern, mask.build, row=row, settled=True)
    return new if tracing.has_left_a_graph() else MaskTensor(new, mask.device)
