"""How a mask and its plan reach every layer of an eager model. `traced` has the same functions."""

from typing import Any

import torch
from torch import Tensor

from varattn.hf import mask_tensor
from varattn.hf.documents import Documents
from varattn.hf.mask import Mask
from varattn.hf.plan import Dense, Planned, cut_on_the_host, work_out

mask_in = mask_tensor.mask_in


def hand_over(mask: Mask) -> Tensor:
    """What the model passes to its layers."""
    return mask_tensor.MaskTensor(mask, mask.device)


def plan_ahead(mask: Mask) -> None:
    """Nothing: the first layer makes the plan, as its keywords may hold the boundaries."""


def adopt(given: Any, documents: Documents) -> Any:
    """An `attention_mask` that was built outside the model, ready for its layers."""
    return given


def plan(
    mask: Mask, keywords: dict[str, Any], device: torch.device, dense: bool
) -> Planned | Dense:
    """Made by the first layer of a forward pass, and kept on the mask for the others."""
    # Each entry keeps the tensors whose ids are in its key alive, so that no id is used again.
    given = tuple(map(keywords.get, ("cu_seq_lens_q", "cu_seq_lens_k", "position_ids", "seq_idx")))
    key = (*map(id, given), dense, device)
    if key not in mask.plans:
        mask.plans[key] = given, _first_plan(mask, keywords, device, dense)
    return mask.plans[key][1]


def _first_plan(
    mask: Mask, keywords: dict[str, Any], device: torch.device, dense: bool
) -> Planned | Dense:
    """A model spread over devices copies its keywords for each layer, but the documents repeat."""
    documents = mask.documents_with(keywords)
    key = (*map(id, documents.forms), dense)
    if key not in mask.plans:
        mask.plans[key] = documents, work_out(mask, documents, dense, cut_on_the_host)
    if (key, device) not in mask.plans:
        mask.plans[key, device] = mask.plans[key][1].on(device)
    return mask.plans[key, device]
