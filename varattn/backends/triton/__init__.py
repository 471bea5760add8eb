"""The "triton" backend. Triton is imported at the first call, as it may be missing.

- The grid is flat. Sequence b's first program is number `cu[b] * G // rows + b + 1`, and unused
  rows count as two more sequences, whose programs store zeros. So the forward is one launch.
- Heavy tiles start first. For dK and dV, one long sequence's tile can take a third of the launch,
  so the heavy tiles of all sequences get a round before the rest.
- An edge tile builds its mask behind a branch at the top of the one loop. A short sequence then
  fills the load pipeline once.
- Heads load as column chunks: 96 is 64 + 32, and not 128. Narrow chunks also give 64-row tiles the
  warp layout that keeps P in registers.
- Where few key tiles would leave the chip idle, their rows are split, and added in a fixed order.
  With `parents`, a key tile looks at every descendant, even past the window.
- `wgmma` gets only operands that load asynchronously. Others share an address in shared memory, for
  which ptxas 12.8 can leave a descriptor unset. So on sm_90, TF32, caches, streamed heads and head
  sizes that are no multiple of 8 take tiles small enough for `mma.sync`.
- A kind of layer, as `shapes.py` defines it, compiles at most seven kernels: three each for short
  and long sequences, and one that adds splits. Decoding adds two. Some spill with all features on.
"""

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
