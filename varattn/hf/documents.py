"""Where a batch's documents start. All of it runs on any device and reads nothing back."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.backends.boundaries import check_without_waiting
from varattn.hf import telling
from varattn.hf.boundaries import with_row_starts

_ONLY_SELF_ATTENTION = (
    "cu_seq_lens_k differs from cu_seq_lens_q; through transformers varattn handles only "
    "self-attention, where they are equal"
)


class Documents(NamedTuple):
    """The forms in which a batch says where its documents are."""

    cu_seq_lens: Tensor | None = None  # over the flattened tokens
    position_ids: Tensor | None = None
    seq_idx: Tensor | None = None  # each token's document
    mask_numbers: Tensor | None = None  # an attention_mask that may be 1, 1, 2, 2, 2, 0
    longest: int | Tensor | None = None  # the hint that goes with `cu_seq_lens`

    @property
    def forms(self) -> tuple[Tensor | None, ...]:
        return self.cu_seq_lens, self.position_ids, self.seq_idx, self.mask_numbers

    @property
    def has_a_form(self) -> bool:
        return any(x is not None for x in self.forms)

    def changed(self, **fields: Any) -> "Documents":
        """`_replace`, whose result Dynamo (torch 2.11) cannot hand on to the next graph."""
        return Documents(**{**dict(zip(self._fields, self, strict=True)), **fields})

    def completed_by(self, other: "Documents") -> "Documents":
        fields: Any = [b if a is None else a for a, b in zip(self, other, strict=True)]
        return Documents(*fields)


def documents_in(arguments: dict[str, Any]) -> Documents:
    """From the keywords of a model or a layer. Only a model gets the mask with its numbers."""
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"):
        value = arguments.get(name)
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    cu_q, cu_k = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if cu_k is not None and cu_k is not cu_q:
        _require_equal(cu_q, cu_k)
    ids = arguments.get("position_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        # Three axes place an image's patches. Where there are four, the first is the text's.
        ids = ids[0] if isinstance(ids, Tensor) and ids.ndim == 3 and len(ids) == 4 else None
    mask, numbers = arguments.get("attention_mask"), None
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype != torch.bool:
        numbers = None if telling.peek(is_numbered(mask)) is False else mask
    longest = None if cu_q is None else arguments.get("max_length_q")
    return Documents(cu_q, ids, arguments.get("seq_idx"), numbers, longest)


def is_numbered(mask: Tensor) -> Tensor:
    """Whether some row has two numbers for its real tokens. Any one number just means "real"."""
    numbers = mask.clamp(min=1)
    return ((mask > 0) & (numbers != numbers.amax(1, keepdim=True))).any()


def _require_equal(cu_q: Tensor | None, cu_k: Tensor) -> None:
    def compare(cu_k: Tensor, cu_q: Tensor) -> None:
        if not cu_k.equal(cu_q.to(cu_k)):
            raise NotImplementedError(_ONLY_SELF_ATTENTION)

    if cu_q is None or cu_k.shape != cu_q.shape:
        raise NotImplementedError(_ONLY_SELF_ATTENTION)
    if tracing.values_are_known(cu_q, cu_k):
        check_without_waiting(compare, cu_k, cu_q)


def starts_of(
    documents: Documents, real: Tensor, groups: Tensor | None = None, prefix: int | Tensor = 0
) -> Tensor:
    """True at each row's first slot, and at each real token that starts a later document.

    Every form is read here, and two that disagree raise. `real` (B, T) is false at pads. `groups`
    is transformers' own numbering of the documents, and `prefix` counts the tokens in a cache.
    """
    steps = _Steps(real)
    cu, ids, seq_idx, numbers = documents.forms
    starts = (steps.slot == 0).expand_as(real)
    # Each form marks the tokens that it says start a document, and those that it says do not.
    claims: dict[str, tuple[Tensor, Tensor]] = {}
    if cu is not None:
        slots = torch.arange(real.numel(), device=real.device).view_as(real)
        whole = with_row_starts(cu, len(real), real.shape[1], real.device).contiguous()
        new, same = steps.changes("cu_seq_lens_q", torch.searchsorted(whole, slots, right=True))
        # What follows its last entry is padding, which other forms may fill as they like.
        inside = slots < cu[-1:].to(real.device, non_blocking=real.is_cuda)
        starts, claims["cu_seq_lens_q"] = starts | new, (new & inside, same)
    if seq_idx is not None:
        claims["seq_idx"] = steps.changes("seq_idx", seq_idx)
    if numbers is not None:
        new, same = steps.changes("attention_mask", numbers.clamp(min=1))
        claims["attention_mask"] = new, same & new.any()  # a plain mask says nothing

    restarts = None
    if ids is not None:
        ids, before = steps.pairs("position_ids", ids)
        falls, ties = steps.follows & (ids < before), steps.follows & (ids == before)
        # Equal ids are one image's tokens, except at the row's lowest id, where documents start.
        lowest = torch.where(real, ids, ids.amax()).amin(1, keepdim=True)
        restarts = falls | ties & (ids == lowest) & ((ids == 0) | (prefix == 0))
        # Equal ids up to the row's end may be padding. And ids that never restart say nothing, as
        # a model makes such ids when it is given none.
        body = steps.slot <= torch.where(ids != ids[:, -1:], steps.slot, 0).amax(1, keepdim=True)
        rises = steps.follows & (ids > before) & (restarts & body).any()
        claims["position_ids"] = falls & body, rises

    for new, _ in claims.values():
        starts = starts | new
    for (a, (new_a, same_a)), (b, (new_b, same_b)) in itertools.combinations(claims.items(), 2):
        telling.raise_if(
            (new_a & same_b | same_a & new_b).any(),
            ValueError,
            f"{a} and {b} disagree on where this batch's documents start; make them agree, or "
            "give varattn only one of them",
        )
    if restarts is not None:  # any other form settles a tie, or what may be padding
        for _, same in claims.values():
            restarts = restarts & ~same
        starts = starts | restarts
    if groups is None or cu is not None:
        return starts

    cuts = pad(groups.diff(dim=1) != 0, (1, 0))
    if ids is not None:
        # transformers cuts wherever the ids do not rise by one. That suits only ids that count.
        counts = ~(ties & ~starts | (ids % 1 != 0)).any(1, keepdim=True)
        cuts = cuts & (counts | (ids == before + 1))
    return starts | cuts


class _Steps:
    """Pairs each real token with the real token before it. What a pad holds is arbitrary."""

    def __init__(self, real: Tensor) -> None:
        self.slot = torch.arange(real.shape[1], device=real.device)
        last_real = pad(torch.where(real, self.slot, -1).cummax(1).values, (1, -1), value=-1)
        self.follows = real & (last_real >= 0)
        self._before = last_real.clamp(min=0)

    def pairs(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's value, and that of the real token before it."""
        batch, width = self.follows.shape
        if not fits(values, batch, width):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}; it must be (1 or {batch}, {width})"
            )
        device = self.follows.device
        values = values.to(device, non_blocking=device.type == "cuda").expand(batch, width)
        return values, values.gather(1, self._before)

    def changes(self, name: str, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Where the number differs from the one before, and where it is the same."""
        changed = torch.ne(*self.pairs(name, numbers))
        return self.follows & changed, self.follows & ~changed


def fits(values: Tensor, batch: int, width: int) -> bool:
    """Whether it has a value for each slot, in every row or once for all rows."""
    return (
        values.ndim == 2 and (len(values) == 1 or len(values) == batch) and values.shape[1] == width
    )


def within_documents(seen: Tensor, starts: Tensor) -> Tensor:
    """Narrow a boolean or additive mask by `starts` (B, Q). The queries are its first keys."""
    document = pad(starts, (0, seen.shape[3] - starts.shape[1])).cumsum(1)
    together = document[:, None, : starts.shape[1], None] == document[:, None, None, :]
    return seen & together if seen.dtype == torch.bool else torch.where(together, seen, -torch.inf)
