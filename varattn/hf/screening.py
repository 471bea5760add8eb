"""Refuses, or warns of, a packed batch that would go wrong outside attention."""

from typing import Any

import torch
from torch import Tensor

from varattn import tracing
from varattn.backends.boundaries import may_read
from varattn.hf import support
from varattn.hf.documents import Documents, starts_of

_AXES = (
    "this model places images on three axes, so it needs position_ids of shape (4, batch, tokens): "
    "each example's text positions and then its three axes"
)


def screen(
    model: Any, upstream: bool, given: dict[str, Any], documents: Documents, tokens: Tensor
) -> bool:
    """Whether the model is known to pack rightly. `given` has its arguments by name."""
    can_read, mask = tracing.values_are_known(), given.get("attention_mask")
    if documents.cu_seq_lens is not None and can_read:
        _require_boundaries_over_the_slots(given, documents.cu_seq_lens, tokens)
    refusal = _refusal(model)
    if refusal is not None and _is_packed(documents, tokens, mask, unseen=False):
        raise NotImplementedError(
            f"varattn cannot take a packed batch here: {refusal}; pad instead"
        )

    doubt = support.doubt_about(model.config.get_text_config(), tokens.shape[1], upstream)
    ids = given.get("position_ids")
    if doubt is None and isinstance(ids, Tensor) and _needs_axes(model, given, ids, documents):
        doubt = _AXES
        if ids.ndim == 3:  # an example starts where the position is 0 on every axis
            slots = torch.arange(1, ids.shape[2] + 1, device=ids.device)
            documents = Documents(position_ids=slots * ids.any(0))
    if doubt is None:
        return True
    told = can_read and doubt in support.warned  # if so, spare the read from the device
    if not told and _is_packed(documents, tokens, mask, unseen=doubt is not _AXES):
        support.warn_of_packing(doubt)
    return False


def _refusal(model: Any) -> str | None:
    if getattr(model.config, "is_encoder_decoder", False):
        return "it cannot pair an encoder's documents with a decoder's"
    return "this head gives one result a row" if support.pools_rows(model) else None


def _needs_axes(model: Any, given: dict[str, Any], ids: Tensor, documents: Documents) -> bool:
    if ids.ndim == 3:
        return len(ids) == 3 and documents.cu_seq_lens is None
    has_grid = any(given.get(name) is not None for name in ("image_grid_thw", "video_grid_thw"))
    return has_grid and hasattr(model, "get_rope_index")


def _is_packed(documents: Documents, tokens: Tensor, mask: Any, unseen: bool) -> bool:
    """`unseen` is the answer where torch.compile keeps us from reading the position ids."""
    if documents.cu_seq_lens is not None or documents.position_ids is None:
        return documents.cu_seq_lens is not None
    if not tracing.values_are_known():
        return unseen
    batch, width = tokens.shape[:2]
    real = torch.ones(batch, width, dtype=torch.bool, device=tokens.device)
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= width:
        real = mask[:, -width:].to(real)
    elif mask is not None:  # a ready 4-D mask, from the caller or from generate
        return False
    fits = documents.position_ids.shape[1] == width
    return fits and bool(starts_of(documents, real)[:, 1:].any())


def _require_boundaries_over_the_slots(given: dict[str, Any], cu: Tensor, tokens: Tensor) -> None:
    if cu.ndim != 1 or not len(cu):
        return  # `with_row_starts` reports the bad shape
    slots, mask = tokens.shape[0] * tokens.shape[1], given.get("attention_mask")
    lost_ids = tokens.ndim == 3 and "position_ids" in given and given["position_ids"] is None
    if lost_ids and int(cu[-1]) < slots:
        raise NotImplementedError(
            f"varattn got cu_seq_lens_q for {int(cu[-1])} tokens but embeddings for {slots}, as in "
            "prompt tuning, where each example needs the prompt before it; pad instead"
        )
    if isinstance(mask, Tensor) and mask.shape == tokens.shape[:2] and may_read(cu):
        end, real = int(cu[-1]), mask.flatten().bool()
        if end == real.sum() and real[end:].any():
            raise ValueError(
                f"cu_seq_lens_q ends at {end}, so it counts only the real tokens; it must index "
                f"all {slots} slots of the flattened batch, pads included"
            )
