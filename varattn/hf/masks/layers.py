"""How a mask and its plan reach every layer.

In eager code the mask travels as a MaskTensor, and the first layer makes the plan, as its keywords
may hold the boundaries. Traced code cannot build a MaskTensor, and a checkpointed layer there may
change nothing outside itself. So the Mask travels as it is, planned before the first layer.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from varattn import tracing
from varattn.hf.forward.documents import CU, IDS, SEQ_IDX, Documents
from varattn.hf.masks.mask import Mask
from varattn.hf.masks.plan import work_out
from varattn.hf.masks.tensor import MaskTensor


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


def plan(mask: Mask, keywords: dict[str, Any], device: torch.device, dense: bool) -> Any:
    """A Planned, or a mask for the dense path."""
    if not tracing.values_are_known():
        ahead = None if dense else mask.plans.get("ahead")
        return (ahead or work_out(mask, mask.documents_with(keywords), dense))(device)
    # Each entry keeps the tensors whose ids are in its key alive, so that no id is used again.
    given = () if mask.is_settled(keywords) else tuple(map(keywords.get, (CU, IDS, SEQ_IDX)))
    key = (*map(id, given), dense)
    if (key, device) not in mask.plans:
        if key not in mask.plans:
            mask.plans[key] = given, work_out(mask, mask.documents_with(keywords), dense)
        mask.plans[key, device] = mask.plans[key][1](device)
    return mask.plans[key, device]
