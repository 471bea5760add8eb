"""The tensor-core instructions: `mma` for a warp, and Hopper's `wgmma` for four.

In the fragment layouts, lane l is in group g = l // 4, at place t = l % 4. A register holds two
16-bit elements, or one float32.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from tools.gpusim.ptx.batch import WARP, handles, to_float
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.shared import SEVERAL_WARPS

_GROUP = 4 * WARP
_G, _T = np.arange(WARP)[:, None] // 4, np.arange(WARP)[:, None] % 4


class _Layout(NamedTuple):
    cells: np.ndarray  # of the matrix, row by row: one for each element of a warp, lane by lane
    elements: np.ndarray  # the inverse
    columns: int


def _layout(rows, columns, width):
    cells = (rows * width + columns).flatten()
    return _Layout(cells, cells.argsort(), width)


@functools.cache
def _tall(columns):
    """Where each lane's elements lie in a 16-row matrix: A, C and D all have this layout.

    Element e is in row g + 8 (e // 2 % 2) and column 8 (e // 4) + 2t + e % 2.
    """
    e = np.arange(columns // 2)
    return _layout(_G + 8 * (e // 2 % 2), 8 * (e // 4) + 2 * _T + e % 2, columns)


@functools.cache
def _narrow(depth):
    """The same for mma's B, (depth, 8): element e is in row 8 (e // 2) + 2t + e % 2, column g."""
    e = np.arange(depth // 4)
    return _layout(8 * (e // 2) + 2 * _T + e % 2, _G, 8)


def _matrices(batch, registers, kind, layout):
    """One for each active warp, in float64."""
    halves = batch.get_chosen(registers, "b32").view("u2").reshape(-1, len(layout.cells))
    values = to_float(halves.take(layout.elements, axis=1), kind).astype("f8")
    return values.reshape(len(values), -1, layout.columns)


def _shape_and_kind(batch, instruction, together):
    batch.require_whole(together)
    result, kind, other = instruction.types[:3]
    if result != "f32" or kind not in ("f16", "bf16") or other != kind:
        raise EmulationError("unknown instruction")
    _, n, k = map(int, re.search(r"m(\d+)n(\d+)k(\d+)", instruction.text).groups())
    batch.counts["flops"] += len(batch.lane[batch.chosen]) // WARP * 2 * 16 * n * k
    return n, k, kind


def _finish(batch, results, products, addends):
    """Spread (warps, 16, n) products over the lanes, and round once."""
    values = products.reshape(len(products), -1).take(_tall(products.shape[2]).cells, axis=1)
    batch.set_chosen(results, (values.reshape(addends.shape) + addends).astype("f4"))


@handles("mma", "sync|aligned|m16n8k(8|16)|row|col", together=WARP)
def warp_multiply(batch, instruction, d, a, b, c):
    _, k, kind = _shape_and_kind(batch, instruction, WARP)
    a, b = _matrices(batch, a, kind, _tall(k)), _matrices(batch, b, kind, _narrow(k))
    _finish(batch, d, a @ b, batch.get_chosen(c, "f32"))


@handles(
    "wgmma", r"mma_async|sync|aligned|m64n\d+k16|fence|commit_group|wait_group", together=_GROUP
)
def group_multiply(batch, instruction, *operands):
    """It completes at once, so the waits have nothing to do."""
    if "mma_async" not in instruction.modifiers:
        return
    n, k, kind = _shape_and_kind(batch, instruction, _GROUP)
    d, a, b, accumulate, a_sign, b_sign, *transposed = operands
    if isinstance(a, tuple):
        a = _matrices(batch, a, kind, _tall(k)).reshape(-1, 64, k)
    else:
        a = _from_shared(batch, a, 64, transposed[0] == "1", kind)
    b = _from_shared(batch, b, n, transposed[-1] == "1", kind)
    products = int(a_sign) * int(b_sign) * (a @ b.swapaxes(1, 2))
    addends = np.where(batch.get_chosen([accumulate], "pred"), batch.get_chosen(d, "f32"), 0)
    _finish(batch, d, products.reshape(-1, 16, n), addends)


def _from_shared(batch, descriptors, rows, transposed, kind):
    """The (rows, 16) operand that each group of four warps describes."""
    by_group = batch.get_chosen([descriptors], "u64").reshape(-1, _GROUP)
    if (by_group != by_group[:, :1]).any():
        raise EmulationError("a group's threads give different descriptors")
    addresses = np.stack([_described(int(x), rows, transposed) for x in by_group[:, 0]])
    places = batch.shared.places(batch.block[batch.chosen][::_GROUP, None, None], addresses, 2)
    bits = batch.shared.read(places.flatten(), 2, SEVERAL_WARPS, batch.instruction).view("u2")
    return to_float(bits.reshape(places.shape), kind).astype("f8")


@functools.lru_cache(maxsize=1024)
def _described(descriptor, rows, transposed):
    """Each element's address. Memory holds atoms of 8 lines, each line `line` bytes long.

    A line runs along k, or along the rows if transposed. `stride` steps to the next 8 lines, and
    `leading` to the next line's worth of rows. Swizzling then XORs the number of each 16-byte
    piece with the low bits of the number of its 128-byte row.
    """
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    swizzle, base_offset = descriptor >> 62, descriptor >> 49 & 7
    if not swizzle or base_offset:
        raise EmulationError("unknown kind of matrix descriptor")
    line = 256 >> swizzle
    row, k = np.ogrid[:rows, :16]
    if transposed:
        offset = 2 * row // line * leading + 2 * row % line + k // 8 * stride + k % 8 * line
    else:
        offset = row // 8 * stride + row % 8 * line + 2 * k
    address = start + offset
    return address ^ (address // 128 % (line // 16)) * 16
