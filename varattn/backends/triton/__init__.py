"""The "triton" backend. Triton is imported at the first call, as it may be missing."""

import functools
import importlib
import re
from collections.abc import Sequence
from types import ModuleType

from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream, past_kernel_limits
from varattn.backends.triton.tiles import Tile as Tile

_OLDEST = (3, 6)


def why_not(call: Call) -> str | None:
    return past_kernel_limits(call) or _why_not_installed() or _launcher().why_not(call)


def table_tiles(call: Call) -> Sequence[Tile]:
    return _launcher().table_tiles(call)


def prepare_forward(call: Call, tiles: Sequence[Tile] | None = None) -> ForwardPass:
    return _launcher().prepare_forward(call, tiles)


def prepare_backward(
    call: Call, upstream: Upstream, tiles: Sequence[Tile] | None = None
) -> BackwardPass:
    return _launcher().prepare_backward(call, upstream, tiles)


@functools.cache
def _why_not_installed() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except (ImportError, OSError, AttributeError) as error:
        return f"Triton does not import ({error}); install the version that your torch asks for"
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < _OLDEST:
        return f"Triton is {version}; install {_OLDEST[0]}.{_OLDEST[1]} or newer"
    return None


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("varattn.backends.triton.launch")
