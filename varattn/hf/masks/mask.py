"""A description of an attention mask."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn.backends.call import UNBOUNDED
from varattn.hf.forward.documents import CU, Documents, forms_in, read_documents
from varattn.hf.masks.sequences import Cuts

UNFIT = (
    "this model's attention uses a mask that varattn cannot apply to a packed row; call "
    "varattn.autopack or varattn.context_parallel again, with enabled=False"
)


@dataclasses.dataclass
class Pattern:
    """A query sees the keys from `left` slots before it to `right` after, in its own document."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    groups: Tensor | None = None  # (B, Q): a number that changes where a document starts
    chunk: int = 0  # and in its own chunk of this many slots, if it is not 0
    chunk_origin: Tensor | None = None  # (B,): the slot where a row's chunks start
    # (B, K): a query also sees the later keys with its own number, unless that is negative.
    images: Tensor | None = None
    left_outside_images: int = UNBOUNDED  # a part of `left` that the keys of an image are spared

    @property
    def window(self) -> tuple[int, int]:
        return self.left, self.right

    @property
    def counts_slots(self) -> bool:
        return self.left != UNBOUNDED or (self.right != 0 and self.right != UNBOUNDED)


class PackedRow(NamedTuple):
    """The one row that autopack has made of a padded batch, or that ranks each run a slice of."""

    cuts: Cuts
    tokens: int | None  # that this process runs; None for a graph that takes any number
    width: int  # of the padded batch, or of the whole row
    shares: bool  # some rows have a prefix in common
    keeps_holes: bool  # tokens lie as far apart as they did
    group: Any = None  # the ranks that hold the slices


@dataclasses.dataclass
class Mask:
    """Which keys each query sees, in a (B, Q, K) grid of slots."""

    batch: int
    queries: int
    keys: int
    device: torch.device
    first_query: int | Tensor  # the key slot that holds the first query's own token
    pattern: Pattern | None  # None if only `build` describes it
    build: Callable[[], Tensor] | None  # builds it in full, (B, 1, Q, K); None if all are true
    real: Tensor | None = None  # (B, K): false at padding
    packable: bool = True  # the batch's documents apply to it
    documents: Documents | None = None  # as the wrapper read them
    row: PackedRow | None = None  # it replaces `real` and `documents`
    settled: bool = False  # a layer's keywords say nothing of documents
    weights: bool = False  # the model was asked for its attention weights
    plans: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def is_settled(self, keywords: dict[str, Any]) -> bool:
        """Whether a layer's keywords can add nothing to what the wrapper has read."""
        if self.settled or not self.packable or self.queries == 1:
            return True
        known = self.documents
        return known is not None and (known.cu_seq_lens is not None or keywords.get(CU) is None)

    def documents_with(self, keywords: dict[str, Any]) -> Documents | None:
        """A model's own code may make boundaries, and a layer may be called by itself."""
        if self.is_settled(keywords):
            return self.documents
        real, longest = self.real_queries(), keywords.get("max_length_q")
        return read_documents(forms_in(keywords), real, self.first_query, longest)

    def real_queries(self) -> Tensor:
        """(B, Q): false at padding."""
        if self.real is None:
            return torch.ones(self.batch, self.queries, dtype=torch.bool, device=self.device)
        return self.real[:, torch.arange(self.queries, device=self.device) + self.first_query]

    # Under torch.compile the model gets the Mask itself, so it has what models use of a tensor.
    ndim = 4

    def to(self, *args: Any, **kwargs: Any) -> "Mask":
        return self

    contiguous = to
