"""Recognises the mask functions that transformers builds.

It hands us a closure and none of the window or the chunks that went into it, so those are read from
the closure. One that we do not know costs speed and a warning, never correctness.
"""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from transformers import masking_utils

from varattn import tracing
from varattn.backends.call import UNBOUNDED
from varattn.hf.masks.mask import Pattern


def recognise(function: Callable[..., Any]) -> Pattern | None:
    """The pattern that a mask function describes, or None if any part of it is unknown."""
    pattern = Pattern()
    return pattern if _narrow(pattern, function) else None


def mask_function_of(causal: bool, window: int | None) -> Callable[..., Any]:
    """From the keywords of a call that brought no mask."""
    name = "causal_mask_function" if causal else "bidirectional_mask_function"
    if window is None:
        return getattr(masking_utils, name)
    return getattr(masking_utils, f"sliding_window_{name}")(window if causal else window - 1)


def _code_of(factory: str, *arguments: Any) -> CodeType | None:
    """Every closure that a factory returns shares one code object."""
    try:
        return getattr(masking_utils, factory)(*arguments).__code__
    except (AttributeError, TypeError):
        return None


_ALL_OF = _code_of("and_masks")
_ANY_OF = _code_of("or_masks")
_WINDOW = _code_of("sliding_window_overlay", 1)
_TWO_WAY_WINDOW = _code_of("sliding_window_bidirectional_overlay", 1)
_CHUNKS = _code_of("chunked_overlay", 1, None)
_IMAGES = _code_of("blockwise_overlay", None)
_DOCUMENTS = _code_of("packed_sequence_mask_function", None)
_BY_POSITION = _code_of("remap_positions_for_packed_sequence", None, None)


def _opened(function: Callable[..., Any]) -> tuple[CodeType | None, dict[str, Any]]:
    if not tracing.closures_are_readable():
        return None, {}
    if not isinstance(function, FunctionType) or function.__closure__ is None:
        return None, {}
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return function.__code__, {name: cell.cell_contents for name, cell in cells}


def _narrow(pattern: Pattern, function: Callable[..., Any]) -> bool:
    if function is masking_utils.causal_mask_function:
        pattern.right = 0
        return True
    if function is masking_utils.bidirectional_mask_function:
        return True
    code, held = _opened(function)

    if code is _ALL_OF and "mask_functions" in held:
        # Last first: upstream puts the documents last, and the remapping below depends on them.
        return all(_narrow(pattern, part) for part in reversed(held["mask_functions"]))
    if code is _ANY_OF and len(held.get("mask_functions", ())) == 2 and pattern.images is None:
        text, overlay = held["mask_functions"]
        code, held = _opened(overlay)
        pattern.images = held.get("block_sequence_ids") if code is _IMAGES else None
        left, pattern.left = pattern.left, UNBOUNDED
        known = pattern.images is not None and _narrow(pattern, text)
        pattern.left_outside_images, pattern.left = pattern.left, min(left, pattern.left)
        return known
    if code is _WINDOW and held.get("sliding_window", 0) > 0:
        pattern.left = min(pattern.left, held["sliding_window"] - 1)
        return True
    if code is _TWO_WAY_WINDOW and held.get("sliding_window", -1) >= 0:
        pattern.left = min(pattern.left, held["sliding_window"])
        pattern.right = min(pattern.right, held["sliding_window"])
        return True
    if code is _CHUNKS and "left_padding" in held and "chunk_size" in held and not pattern.chunk:
        pattern.chunk, pattern.chunk_origin = held["chunk_size"], held["left_padding"]
        return pattern.chunk > 0
    if code is _DOCUMENTS and "packed_sequence_mask" in held and pattern.groups is None:
        pattern.groups = held["packed_sequence_mask"]
        return True
    if code is _BY_POSITION and "mask_function" in held and pattern.groups is not None:
        # Positions rise by one inside such a document, so their differences are those of the slots.
        return _narrow(pattern, held["mask_function"])
    return False
