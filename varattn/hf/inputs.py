"""A model's arguments for one forward pass, with its documents read from them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from varattn.hf import telling
from varattn.hf.documents import Documents, fits, is_numbered, starts_of
from varattn.hf.mask_tensor import described_by

CACHES = ("cache", "past_key_values")


@dataclasses.dataclass
class Inputs:
    given: dict[str, Any]  # the arguments, by name
    tokens: Tensor  # (B, T) ids, or (B, T, width) embeddings
    documents: Documents
    starts: Tensor | None = None  # (B, T), as `starts_of` gives them; None if nothing says
    packed: Tensor | None = None  # whether any row has several documents; None likewise

    def read(self) -> None:
        """Set `starts` and `packed`, and raise if the forms disagree. It waits for no device."""
        (batch, width), mask = self.tokens.shape[:2], self.given.get("attention_mask")
        real = torch.ones(batch, width, dtype=torch.bool, device=self.tokens.device)
        documents = self.documents
        prefix: int | Tensor = 0
        if (
            isinstance(mask, Tensor)
            and mask.ndim == 2
            and len(mask) == batch
            and mask.shape[1] >= width
        ):
            real, prefix = (
                mask[:, -width:].to(real, non_blocking=real.is_cuda),
                mask.shape[1] - width,
            )
        elif (described := _described(mask)) is not None and described.queries == width:
            real, prefix = described.real_queries().to(real.device), described.first_query
        elif mask is not None:
            # Under a ready 4-D mask the ids may restart on purpose, as in a tree.
            documents = documents.changed(position_ids=None)
        if documents.mask_numbers is not None and not fits(documents.mask_numbers, batch, width):
            telling.raise_if(
                is_numbered(documents.mask_numbers),
                NotImplementedError,
                "attention_mask numbers documents, but not over this call's tokens alone; varattn "
                "needs a mask of 0 and 1 when there is a cached prefix",
            )
            self.documents = self.documents.changed(mask_numbers=None)
        # Values of another shape are for tokens that the model will add. Its layers check them.
        others = (
            x if x is not None and fits(x, batch, width) else None for x in documents.forms[1:]
        )
        documents = Documents(documents.cu_seq_lens, *others)
        if documents.has_a_form:
            self.starts = starts_of(documents, real, prefix=prefix)
            self.packed = self.starts.sum() > batch

    def had_a_numbered_mask(self) -> Tensor | None:
        """For a static cache, `generate` drops the mask's numbers before the model sees them.

        Its position ids are their running sum, so these rise by two or more in a later document.
        """
        mask, ids = _described(self.given.get("attention_mask")), self.documents.position_ids
        if mask is None or ids is None or not fits(ids, mask.batch, mask.queries):
            return None
        real = mask.real_queries().to(ids.device)
        return ((ids.diff(dim=1) > 1) & real[:, 1:] & real[:, :-1]).any()

    def positions(self, skip_left_pads: Tensor | bool = True) -> Tensor:
        """Position ids that count from 0 in each document."""
        slot = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        if self.starts is None:
            return slot[None]
        starts, mask = self.starts, self.given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == starts.shape:
            real = mask.to(starts, non_blocking=starts.is_cuda)
            starts = starts | real & (real.cumsum(1) == 1) & skip_left_pads
        return slot - (slot * starts).cummax(1).values


def _described(mask: Any) -> Any:
    """The Mask in what `generate` makes for a static cache: one, or one for each kind of layer."""
    masks = [described_by(x) for x in (mask.values() if isinstance(mask, dict) else [mask])]
    return masks[0] if masks else None


def tokens_in(given: dict[str, Any]) -> Tensor | None:
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    return tokens if isinstance(tokens, Tensor) and tokens.ndim >= 2 else None


def cache_in(given: dict[str, Any]) -> Any:
    caches = [given[name] for name in CACHES if given.get(name) is not None]
    return caches[0] if caches else None
