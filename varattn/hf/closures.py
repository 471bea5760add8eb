"""Recognises the mask functions that transformers builds. They are private to it, so all that we
know of them is here, and one that we do not know costs speed, never correctness."""

import dataclasses
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor
from transformers import masking_utils

from varattn.call import UNBOUNDED


@dataclasses.dataclass
class Pattern:
    """A query sees the keys from `left` slots before it to `right` after, in its own document."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    documents: Tensor | None = None  # (B, Q): a number that changes where a document starts


def recognise(function: Callable[..., Any]) -> Pattern | None:
    """The pattern that a mask function describes, or None if any part of it is unknown."""
    pattern = Pattern()
    return pattern if _narrow(pattern, function) else None


def _code_of(factory: str, *arguments: Any) -> CodeType | None:
    """Every closure that a factory returns shares one code object."""
    try:
        return getattr(masking_utils, factory)(*arguments).__code__
    except (AttributeError, TypeError):
        return None


_ALL_OF = _code_of("and_masks")
_WINDOW = _code_of("sliding_window_overlay", 1)
_TWO_WAY_WINDOW = _code_of("sliding_window_bidirectional_overlay", 1)
_DOCUMENTS = _code_of("packed_sequence_mask_function", None)
_BY_POSITION = _code_of("remap_positions_for_packed_sequence", None, None)


def _narrow(pattern: Pattern, function: Callable[..., Any]) -> bool:
    if function is masking_utils.causal_mask_function:
        pattern.right = 0
        return True
    if function is masking_utils.bidirectional_mask_function:
        return True
    if not inspect.isfunction(function):
        return False
    code = function.__code__
    cells = function.__closure__ or ()
    held = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}

    if code is _ALL_OF and "mask_functions" in held:
        # Last first: upstream puts the documents last, and the remapping below depends on them.
        return all(_narrow(pattern, part) for part in reversed(held["mask_functions"]))
    if code is _WINDOW and held.get("sliding_window", 0) > 0:
        pattern.left = min(pattern.left, held["sliding_window"] - 1)
        return True
    if code is _TWO_WAY_WINDOW and held.get("sliding_window", -1) >= 0:
        pattern.left = min(pattern.left, held["sliding_window"])
        pattern.right = min(pattern.right, held["sliding_window"])
        return True
    if code is _DOCUMENTS and "packed_sequence_mask" in held and pattern.documents is None:
        pattern.documents = held["packed_sequence_mask"]
        return True
    if code is _BY_POSITION and "mask_function" in held and pattern.documents is not None:
        # Positions rise by one inside such a document, so their differences are those of the slots.
        return _narrow(pattern, held["mask_function"])
    return False
