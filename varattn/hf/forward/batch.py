"""The description of a batch: its tokens, and where its documents start. It is read once a pass."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from varattn import tracing
from varattn.backends.boundaries import check_without_waiting, may_read, raise_if
from varattn.hf.forward import documents as docs
from varattn.hf.forward.documents import CU, IDS, NUMBERS, SEQ_IDX, Documents, Forms
from varattn.hf.masks.tensor import described_by
from varattn.plan.cu_seqlens import padded_boundaries

BOUNDARY_KEYWORDS = (CU, "cu_seq_lens_k", "max_length_q", "max_length_k", SEQ_IDX)
CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # the last two in older transformers


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (B, T) ids, or (B, T, width) embeddings
    real: Tensor  # (B, T): false at pads
    mask: Any  # the attention_mask that the model has
    forms: Forms
    documents: Documents | None = None  # None if no form says
    packed: Any = None  # a tensor: whether any row has several documents; None likewise
    added_mask: bool = False  # `mask` is one of all ones that we added

    def firsts(self) -> Tensor:
        """Where documents start: in a packed batch, after a row's left pads too."""
        assert self.documents is not None
        return self.documents.starts | self.real & (self.real.cumsum(1) == 1) & self.packed

    def since_start(self, counted: Tensor) -> Tensor:
        """For each slot, how many of the earlier slots of its document are marked."""
        before = counted.cumsum(1) - counted.long()
        return before - (before * self.firsts()).cummax(1).values


NO_TEXT = Batch(torch.empty(0, device="cpu"), torch.empty(0, device="cpu"), None, {})


def tokens_in(given: dict[str, Any]) -> Tensor | None:
    name, axes = ("inputs_embeds", 3) if given.get("input_ids") is None else ("input_ids", 2)
    tokens = given.get(name)
    return tokens if isinstance(tokens, Tensor) and tokens.ndim == axes else None


def cache_in(given: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if given.get(name) is not None:
            return given[name]
    return None


def read_batch(given: dict[str, Any], outer: Batch = NO_TEXT) -> Batch:
    """From a model's arguments. It waits for no device, and raises if the forms disagree.

    `outer` is the batch of the calling model, which may not have passed every form on.
    """
    tokens, mask = tokens_in(given), given.get("attention_mask")
    if tokens is None:
        return NO_TEXT
    (rows, width), passed_on = tokens.shape[:2], mask is outer.mask
    alike = outer.real.shape == tokens.shape[:2]
    inherits = alike and (outer.tokens is tokens or (passed_on and mask is not None))
    forms = docs.forms_in({**given, NUMBERS: None} if inherits and passed_on else given)
    forms = {} if width == 1 else {**outer.forms, **forms} if inherits else forms
    if inherits and passed_on and all(x is outer.forms.get(name) for name, x in forms.items()):
        return dataclasses.replace(outer, tokens=tokens)

    real, prefix = _real_tokens(tokens, mask)
    cu = forms.get(CU) if mask is not None else None
    if cu is not None and cu.ndim == 1 and len(cu) and tracing.values_are_known(cu, real):
        check_without_waiting(_require_pads_counted, cu, real)
    if NUMBERS in forms and not docs.fits(forms[NUMBERS], rows, width):
        raise_if(
            docs.is_numbered(forms[NUMBERS]),
            NotImplementedError,
            "attention_mask has values above 1, which number packed documents, but the cache is "
            "not empty; with a cache, pass a mask of 0 and 1",
        )
    # Values of another shape are for tokens that the model will add, and its layers read those.
    # Under a ready 4-D mask the ids may restart on purpose, as in a tree.
    usable = {name: x for name, x in forms.items() if name == CU or docs.fits(x, rows, width)}
    usable = {name: x for name, x in usable.items() if name != IDS or prefix is not None}
    prefix = 0 if prefix is None else prefix
    found = docs.read_documents(usable, real, prefix, given.get("max_length_q"))
    if found is not None and list(forms) == [SEQ_IDX] and mask is None and _would_wait(real):
        found = Documents(found.starts, padded_boundaries(found.starts), None, None)
    packed = None if found is None else found.starts.sum() > rows
    return Batch(tokens, real, mask, forms, found, packed, passed_on and outer.added_mask)


def _real_tokens(tokens: Tensor, mask: Any) -> tuple[Tensor, int | Tensor | None]:
    """Which slots are no pads, and how many tokens are cached. That is None under a 4-D mask."""
    (rows, width), device = tokens.shape[:2], tokens.device
    if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == rows and mask.shape[1] >= width:
        real = mask[:, -width:].to(device, torch.bool, non_blocking=tokens.is_cuda)
        return real, mask.shape[1] - width
    # For a static cache, `generate` describes the masks ahead: one, or one for each kind of layer.
    described = described_by(next(iter(mask.values()), None) if isinstance(mask, dict) else mask)
    if described is not None and described.queries == width:
        return described.real_queries().to(device), described.first_query
    return torch.ones(rows, width, dtype=torch.bool, device=device), 0 if mask is None else None


def _would_wait(x: Tensor) -> bool:
    return not (may_read(x) if tracing.values_are_known() else x.is_cpu)


def _require_pads_counted(cu: Tensor, real: Tensor) -> None:
    end = int(cu[-1])
    if end == real.sum() and real.flatten()[end:].any():
        raise ValueError(
            f"cu_seq_lens_q ends at {end}, so it counts only the real tokens; it must index "
            f"all {real.numel()} slots of the flattened batch, pads included"
        )
