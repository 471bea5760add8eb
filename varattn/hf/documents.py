"""Where a batch's documents start. All of it runs on any device and reads nothing back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.api.packing import document_starts
from varattn.backends.boundaries import may_read, read_boundaries, require_within


class Documents(NamedTuple):
    """What a batch says of its documents. `cu_seq_lens`, over its flattened tokens, comes first."""

    cu_seq_lens: Tensor | None = None
    position_ids: Tensor | None = None
    longest: int | Tensor | None = None

    def completed_by(self, other: "Documents") -> "Documents":
        ours = self if self.cu_seq_lens is not None else other
        ids = other.position_ids if self.position_ids is None else self.position_ids
        return Documents(ours.cu_seq_lens, ids, ours.longest)


def documents_in(arguments: dict[str, Any]) -> Documents:
    cu_q, cu_k = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    for name, value in (("cu_seq_lens_q", cu_q), ("cu_seq_lens_k", cu_k)):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if cu_k is not None and cu_k is not cu_q and not _seem_equal(cu_q, cu_k):
        raise NotImplementedError(
            "cu_seq_lens_k differs from cu_seq_lens_q; through transformers varattn handles only "
            "self-attention, where they are equal"
        )
    ids = arguments.get("position_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        # Three axes place an image's patches. Where there are four, the first is the text's.
        ids = ids[0] if isinstance(ids, Tensor) and ids.ndim == 3 and len(ids) == 4 else None
    return Documents(cu_q, ids, arguments.get("max_length_q"))


def _seem_equal(cu_q: Tensor | None, cu_k: Tensor) -> bool:
    if cu_q is None or cu_k.shape != cu_q.shape:
        return False
    return not (tracing.values_are_known() and may_read(cu_k)) or cu_k.equal(cu_q.to(cu_k))


def with_row_starts(cu_seq_lens: Tensor, batch: int, width: int, device: torch.device) -> Tensor:
    """The boundaries, and one more at each end of each row. A repeat is an empty sequence."""
    if cu_seq_lens.ndim != 1 or cu_seq_lens.is_floating_point() or not len(cu_seq_lens):
        raise ValueError(
            f"cu_seq_lens_q is {cu_seq_lens.dtype} of shape {tuple(cu_seq_lens.shape)}; it must be "
            "one row of integers, over the flattened batch"
        )
    cu_seq_lens = _checked(cu_seq_lens, batch * width)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=device) * width
    given = cu_seq_lens.clamp(0, batch * width).to(rows, non_blocking=not rows.is_cpu)
    return torch.cat([given, rows]).sort().values


@torch.library.custom_op("varattn::checked_boundaries", mutates_args=())
def _checked(cu_seq_lens: Tensor, tokens: int) -> Tensor:
    """It is an op so that a compiled graph checks too, when it runs."""
    if may_read(cu_seq_lens):
        require_within("cu_seq_lens_q", read_boundaries("cu_seq_lens_q", cu_seq_lens), tokens)
    return cu_seq_lens.clone()


_checked.register_fake(lambda cu_seq_lens, tokens: cu_seq_lens.clone())


def with_chunks(cu: Tensor, chunk: int, tokens: int) -> Tensor:
    """The boundaries, and one more every `chunk` tokens into each sequence."""
    # Every such cut is the first one at or after some multiple of `chunk`, so probing at those
    # multiples finds them all, in a tensor whose size does not depend on the boundaries.
    probes = torch.arange(0, tokens, chunk, dtype=cu.dtype, device=cu.device)
    after = torch.searchsorted(cu, probes, right=True)
    cuts = torch.minimum(probes + (cu[after - 1] - probes) % chunk, cu[after])
    return torch.cat([cu, cuts]).sort().values


def starts_of(documents: Documents, real: Tensor, groups: Tensor | None = None) -> Tensor:
    """True at each row's start and each document's. `groups` changes where a document starts."""
    (batch, width), ids = real.shape, documents.position_ids
    if documents.cu_seq_lens is not None:
        cu = with_row_starts(documents.cu_seq_lens, batch, width, real.device)
        return real.new_zeros(batch * width + 1).index_fill(0, cu.long(), True)[:-1].view_as(real)

    slot = torch.arange(1, width + 1, device=real.device)
    starts = (slot == 1).expand_as(real)
    if ids is not None:
        if (ids.shape[0] != 1 and ids.shape[0] != batch) or ids.shape[1] != width:
            raise ValueError(
                f"position_ids has shape {tuple(ids.shape)}; it must be (1 or {batch}, {width})"
            )
        # A pad's position id is arbitrary, and must not start a document. So each pad takes the id
        # of the real token before it, or a very low one if there is none.
        ids = pad(ids.to(real.device).long().expand_as(real), (1, 0), value=-(2**62))
        starts = starts | document_starts(ids.gather(1, (slot * real).cummax(1).values)) & real
    return starts if groups is None else starts | pad(groups.diff(dim=1) != 0, (1, 0))


def within_documents(seen: Tensor, starts: Tensor) -> Tensor:
    """Narrow a boolean or additive mask by `starts` (B, Q). The queries are its first keys."""
    document = pad(starts, (0, seen.shape[3] - starts.shape[1])).cumsum(1)
    together = document[:, None, : starts.shape[1], None] == document[:, None, None, :]
    return seen & together if seen.dtype == torch.bool else torch.where(together, seen, -torch.inf)
