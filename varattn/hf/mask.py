"""A description of an attention mask."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn.hf.closures import Pattern
from varattn.hf.documents import Documents, documents_in
from varattn.hf.sequences import Sequences


class PackedRow(NamedTuple):
    """The one row that autopack has made of a padded batch, or that ranks each run a slice of."""

    sequences: Sequences
    tokens: int  # that this process runs
    width: int  # of the padded batch, or of the whole row
    shares: bool  # some rows have a prefix in common
    keeps_holes: bool  # tokens lie as far apart as they did
    group: Any = None  # the ranks that hold the slices

    @property
    def unfit(self) -> str:
        """The error for a mask that the row cannot stand for."""
        name = "autopack" if self.group is None else "context_parallel"
        return (
            f"this model's attention has a mask that varattn.{name} did not foresee, and cannot "
            f"keep in a packed row; call varattn.{name} with enabled=False"
        )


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
    documents: Documents = dataclasses.field(default_factory=Documents)  # as the model got them
    row: PackedRow | None = None  # it replaces `real` and `documents`
    plans: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def documents_with(self, keywords: dict[str, Any]) -> Documents:
        """The documents that apply, given a layer's keywords. A single query can have none."""
        given = documents_in(keywords) if self.queries > 1 else Documents()
        if not self.packable:
            return Documents()
        # The model's own boundaries have been compared with its other forms already.
        settled = self.documents.cu_seq_lens is not None
        return self.documents if settled else self.documents.completed_by(given)

    def real_queries(self) -> Tensor:
        """(B, Q): false at padding."""
        if self.real is None:
            return torch.ones(self.batch, self.queries, dtype=torch.bool, device=self.device)
        return self.real[:, torch.arange(self.queries, device=self.device) + self.first_query]

    # Under torch.compile the model gets the Mask itself, so it has what models use of a tensor.
    ndim = 4

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Mask":
        return self
