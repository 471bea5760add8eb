"""The mask function that transformers calls, and how its mask and plan reach every layer.

In eager code the mask travels as a MaskTensor, and the first layer makes the plan, as its keywords
may hold the boundaries. Traced code cannot build a MaskTensor, and a checkpointed layer there may
change nothing outside itself. So the Mask travels as it is, planned before the first layer.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from varattn import diagnostics, tracing
from varattn.hf import models
from varattn.hf.forward.call import thread
from varattn.hf.forward.documents import CU, IDS, SEQ_IDX, Documents
from varattn.hf.masks.mask import Mask, Pattern
from varattn.hf.masks.patterns import recognise
from varattn.hf.masks.plan import work_out
from varattn.hf.masks.tensor import MaskTensor
from varattn.hf.mixers.table import COMPUTE_ON_MASKS

_DECIDE_THE_MASK = ("kv_offset", "mask_function", "attention_mask", "use_vmap")


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    attention_mask: Tensor | Mask | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | Mask:
    """Never None, which would lose the padding and a static cache's unwritten slots."""
    if isinstance(attention_mask, Mask):  # an outer model has described it already
        return attention_mask
    size = (batch_size, kv_length) if attention_mask is None else tuple(attention_mask.shape)
    if len(size) != 2 or size[0] != batch_size:
        raise ValueError(f"attention_mask has shape {size}; it must be ({batch_size}, T), or 4-D")
    shape, device = (batch_size, q_length, kv_length), torch.device(device)
    call = thread.now.call
    if getattr(kwargs.get("config"), "model_type", None) in COMPUTE_ON_MASKS:
        how = {"attention_mask": attention_mask, "device": device, **kwargs}
        return masking_utils.eager_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, **how
        )
    if call is not None and call.continuous:  # only its pattern is read
        return hand_over(described(*shape, device, **kwargs))
    if q_length == 1:
        # A step's mask is small, and a plain tensor can be an input of a CUDA graph.
        seen = _build(*shape, attention_mask=attention_mask, device=device, **kwargs)
        return hand_over(Mask(*shape, device, 0, None, None)) if seen is None else seen

    mask = described(*shape, device, attention_mask=attention_mask, **kwargs)
    mask.settled = thread.now.generating is not None or (call is not None and call.row is not None)
    has_its_batch = call is not None and call.batch.tokens.shape[:2] == (batch_size, q_length)
    if call is not None:
        mask.row, mask.weights = call.row, bool(call.setting("output_attentions"))
        if has_its_batch and mask.packable and call.row is None:
            mask.documents = call.batch.documents
            mask.real = None if call.batch.added_mask else mask.real
    if mask.pattern is None:
        _fall_back(mask, kwargs.get("config"), kwargs.get("local_size"))
    return hand_over(mask, has_its_batch)


def described(batch: int, queries: int, keys: int, device: torch.device, **how: Any) -> Mask:
    """`how` has the other arguments of transformers' `sdpa_mask`."""
    real, kv_offset = how.get("attention_mask"), how.get("kv_offset", 0)
    if real is not None:
        whole = masking_utils.prepare_padding_mask(real, keys, kv_offset)
        real = whole[:, kv_offset : kv_offset + keys].bool()
    q_offset = how.get("q_offset", 0) + 0  # a copy: a static cache advances this tensor in place
    whole_mask = {name: how[name] for name in _DECIDE_THE_MASK if name in how}
    whole_mask |= {"q_offset": q_offset, "allow_is_causal_skip": False, "device": device}
    build = functools.partial(_build, batch, queries, keys, **whole_mask)
    found = recognise(how.get("mask_function", masking_utils.causal_mask_function))
    mask = Mask(batch, queries, keys, device, q_offset - kv_offset, found, build, real)
    pattern = Pattern(right=0) if mask.pattern is None else mask.pattern
    if pattern.chunk_origin is not None:
        pattern.chunk_origin = pattern.chunk_origin - kv_offset
    if pattern.images is not None:
        pattern.images = pattern.images[:, kv_offset : kv_offset + keys]
        if pattern.images.shape[0] != batch or pattern.images.shape[1] != keys:
            mask.pattern = None
    if pattern.right != 0 and not pattern.counts_slots and not pattern.chunk:
        is_own = queries == keys and models.may_be_packed(how.get("config"))
        mask.packable = pattern.groups is not None or is_own
        mask.first_query = 0  # every query sees every key, so its offset does not matter
    return mask


def _fall_back(mask: Mask, config: Any, local_size: int | None) -> None:
    """Only the dense path can run a mask function that we do not know."""
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if chunked and mask.documents is not None:  # it would count chunks from the row's start
        raise NotImplementedError(
            "varattn cannot read this model's chunked attention mask, so it cannot restart the "
            "chunks at each document; pad instead of packing, or under torch.compile use torch "
            "2.14 or newer"
        )
    if tracing.values_are_known():
        diagnostics.warn_once(
            "varattn does not know this model's mask function, so it builds the whole mask. Time "
            "and memory then grow with the square of a row's length; keep the rows short."
        )


def _build(batch: int, queries: int, keys: int, **kwargs: Any) -> Any:
    return masking_utils.sdpa_mask(batch_size=batch, q_length=queries, kv_length=keys, **kwargs)


def hand_over(mask: Mask, has_its_batch: bool = False) -> Tensor | Mask:
    """What the model passes to its layers."""
    if tracing.values_are_known():
        return MaskTensor(mask, mask.device)
    if has_its_batch:
        mask.plans["ahead"] = work_out(mask, mask.documents, False)
    return mask


def planned_ahead(given: Any, documents: Documents | None) -> Any:
    """`generate` builds a static cache's masks in eager code, for a forward that may be traced."""
    if tracing.values_are_known() or not isinstance(given, (dict, MaskTensor)):
        return given
    if isinstance(given, dict):
        return {kind: planned_ahead(one, documents) for kind, one in given.items()}
    documents = documents if given.mask.packable else None
    return hand_over(dataclasses.replace(given.mask, documents=documents, plans={}), True)


def plan_for(mask: Mask, keywords: dict[str, Any], device: torch.device, dense: bool) -> Any:
    """A Planned, or a mask for the dense path."""
    if not tracing.values_are_known():
        if dense or "ahead" not in mask.plans:
            return work_out(mask, mask.documents_with(keywords), dense)(device)
        return mask.plans["ahead"](device)
    # Each entry keeps the tensors whose ids are in its key alive, so that no id is used again.
    given = () if mask.is_settled(keywords) else tuple(map(keywords.get, (CU, IDS, SEQ_IDX)))
    key = (*map(id, given), dense)
    if (key, device) not in mask.plans:
        if key not in mask.plans:
            mask.plans[key] = given, work_out(mask, mask.documents_with(keywords), dense)
        mask.plans[key, device] = mask.plans[key][1](device)
    return mask.plans[key, device]
