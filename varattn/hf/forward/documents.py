"""Where a batch's documents start. All of it runs on any device and reads nothing back."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from varattn import tracing
from varattn.backends.boundaries import check_without_waiting, peek, raise_if
from varattn.plan.cu_seqlens import with_row_starts

# The forms in which a batch says where its documents are, by the names of its arguments.
Forms = dict[str, Tensor]
CU, IDS, SEQ_IDX, NUMBERS = "cu_seq_lens_q", "position_ids", "seq_idx", "attention_mask"


class Documents(NamedTuple):
    starts: Tensor  # (B, T): true at each row's first slot, and at a later document's first token
    cu_seq_lens: Tensor | None  # the same over the flattened slots, if no read was needed for it
    longest: int | Tensor | None  # the hint that goes with `cu_seq_lens`
    position_ids: Tensor | None


def forms_in(arguments: dict[str, Any]) -> Forms:
    """From the keywords of a model or a layer. Only a model gets the mask with its numbers."""
    for name in (CU, "cu_seq_lens_k", SEQ_IDX):
        value = arguments.get(name)
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    cu_q, cu_k = arguments.get(CU), arguments.get("cu_seq_lens_k")
    if cu_k is not None and cu_k is not cu_q:
        if cu_q is None or cu_k.shape != cu_q.shape:
            _require_equal(cu_k, None)
        elif tracing.values_are_known(cu_q, cu_k):
            check_without_waiting(_require_equal, cu_k, cu_q)
    ids, mask = arguments.get(IDS), arguments.get(NUMBERS)
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        # Three axes place an image's patches. Where there are four, the first is the text's.
        ids = ids[0] if isinstance(ids, Tensor) and ids.ndim == 3 and len(ids) == 4 else None
    may_number = isinstance(mask, Tensor) and mask.ndim == 2 and mask.dtype != torch.bool
    numbers = mask if may_number and peek(is_numbered(mask)) is not False else None
    forms = {CU: cu_q, IDS: ids, SEQ_IDX: arguments.get(SEQ_IDX), NUMBERS: numbers}
    return {name: x for name, x in forms.items() if x is not None}


def is_numbered(mask: Any) -> Tensor:
    """Whether some row has two numbers for its real tokens, as 1, 1, 2, 2, 2, 0 has."""
    numbers = mask.clamp(min=1)
    return ((mask > 0) & (numbers != numbers.amax(1, keepdim=True))).any()


def _require_equal(cu_k: Tensor, cu_q: Tensor | None) -> None:
    if cu_q is None or not cu_k.equal(cu_q.to(cu_k)):
        raise NotImplementedError(
            "cu_seq_lens_k differs from cu_seq_lens_q; through transformers varattn handles only "
            "self-attention, where they are equal"
        )


def read_documents(
    forms: Forms, real: Tensor, prefix: int | Tensor = 0, longest: Any = None
) -> Documents | None:
    """None if there is no form. Two that disagree raise.

    `real` (B, T) is false at pads, and `prefix` counts the tokens in a cache.
    """
    if not forms:
        return None
    (rows, width), device = real.shape, real.device
    slot = torch.arange(width, device=device)
    last_real = pad(torch.where(real, slot, -1).cummax(1).values, (1, -1), value=-1)
    follows = real & (last_real >= 0)

    def pairs(name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's value, and that of the real token before it. A pad may hold anything."""
        if not fits(values, rows, width):
            shape = tuple(values.shape)
            raise ValueError(f"{name} has shape {shape}; it must be (1 or {rows}, {width})")
        values = values.to(device, non_blocking=real.is_cuda).expand(rows, width)
        return values, values.gather(1, last_real.clamp(min=0))

    def changes(name: str, numbers: Tensor) -> tuple[Tensor, Tensor]:
        changed = torch.ne(*pairs(name, numbers))
        return follows & changed, follows & ~changed

    # Each form marks the tokens that it says start a document, and those that it says do not.
    claims: dict[str, tuple[Tensor, Tensor]] = {}
    starts, cu, ids, restarts = (slot == 0).expand_as(real), None, None, None
    if CU in forms:
        slots = torch.arange(real.numel(), device=device).view_as(real)
        cu = with_row_starts(forms[CU], rows, width, device).contiguous()
        new, same = changes(CU, torch.searchsorted(cu, slots, right=True))
        # What follows its last entry is padding, which other forms may fill as they like.
        inside = slots < forms[CU][-1:].to(device, non_blocking=real.is_cuda)
        starts, claims[CU] = starts | new, (new & inside, same)
    if SEQ_IDX in forms:
        claims[SEQ_IDX] = changes(SEQ_IDX, forms[SEQ_IDX])
    if NUMBERS in forms:
        new, same = changes(NUMBERS, forms[NUMBERS].clamp(min=1))
        claims[NUMBERS] = new, same & new.any()  # a plain mask says nothing
    if IDS in forms:
        ids, before = pairs(IDS, forms[IDS])
        falls, ties = follows & (ids < before), follows & (ids == before)
        # Equal ids are one image's tokens, except at the row's lowest id, where documents start.
        lowest = torch.where(real, ids, ids.amax()).amin(1, keepdim=True)
        restarts = falls | ties & (ids == lowest) & ((ids == 0) | (prefix == 0))
        # Equal ids up to the row's end may be padding. And ids that never restart say nothing, as
        # a model makes such ids when it is given none.
        body = slot <= torch.where(ids != ids[:, -1:], slot, 0).amax(1, keepdim=True)
        claims[IDS] = falls & body, follows & (ids > before) & (restarts & body).any()

    for (a, (new_a, same_a)), (b, (new_b, same_b)) in itertools.combinations(claims.items(), 2):
        raise_if(
            (new_a & same_b | same_a & new_b).any(),
            ValueError,
            f"{a} and {b} disagree on where this batch's documents start; make them agree, or "
            "give varattn only one of them",
        )
    for new, same in claims.values():  # any other form settles a tie, or what may be padding
        starts, restarts = starts | new, None if restarts is None else restarts & ~same
    starts = starts if restarts is None else starts | restarts
    return Documents(starts, cu, None if cu is None else longest, ids)


def fits(values: Tensor, rows: int, width: int) -> bool:
    """Whether it has a value for each slot, in every row or once for all rows."""
    return values.ndim == 2 and values.shape[1] == width and len(values) in (1, rows)


def within_documents(seen: Tensor, starts: Tensor) -> Tensor:
    """Narrow a boolean or additive mask by `starts` (B, Q). The queries are its first keys."""
    document = pad(starts, (0, seen.shape[3] - starts.shape[1])).cumsum(1)
    together = document[:, None, : starts.shape[1], None] == document[:, None, None, :]
    return seen & together if seen.dtype == torch.bool else torch.where(together, seen, -torch.inf)
