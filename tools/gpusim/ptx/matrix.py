"""The tensor-core instructions: `mma` for a warp, and Hopper's `wgmma` for a warpgroup.

In the fragment layouts, g = lane // 4 and t = lane % 4 are the PTX manual's groupID and
threadID_in_group. A register holds two 16-bit elements, or one float32.
"""

import functools
import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tools.gpusim.ptx.arrays import Integers
from tools.gpusim.ptx.batch import GROUP, WARP, Batch, handles, to_float
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.ordering import OrderedSharedMemory
from tools.gpusim.ptx.parse import Instruction, Vector
from tools.gpusim.ptx.shared import SEVERAL_WARPS
from tools.gpusim.tensor_map import CHUNK, swizzled

_G, _T = np.arange(WARP)[:, None] // 4, np.arange(WARP)[:, None] % 4

_Matrices: TypeAlias = NDArray[np.float64]


class _Layout(NamedTuple):
    """How a matrix is spread over a warp, whose elements are numbered lane by lane."""

    positions: Integers  # for each of the warp's elements, its row-major index in the matrix
    elements: Integers  # the inverse permutation
    columns: int


def _layout(rows: Integers, columns: Integers, width: int) -> _Layout:
    positions = (rows * width + columns).flatten()
    return _Layout(positions, positions.argsort(), width)


@functools.cache
def _tall(columns: int) -> _Layout:
    """Where each lane's elements lie in a 16-row matrix: A, C and D all have this layout.

    Element e is in row g + 8 (e // 2 % 2) and column 8 (e // 4) + 2t + e % 2.
    """
    e = np.arange(columns // 2)
    return _layout(_G + 8 * (e // 2 % 2), 8 * (e // 4) + 2 * _T + e % 2, columns)


@functools.cache
def _narrow(depth: int) -> _Layout:
    """Where each lane's elements lie in `mma`'s B matrix, which has `depth` rows and 8 columns.

    Element e is in row 8 (e // 2) + 2t + e % 2 and column g.
    """
    e = np.arange(depth // 4)
    return _layout(8 * (e // 2) + 2 * _T + e % 2, _G, 8)


def _matrices(batch: Batch, registers: Vector, kind: str, layout: _Layout) -> _Matrices:
    """Assemble each active warp's fragments into a matrix."""
    halves = batch.get_chosen(registers, "b32").view("u2").reshape(-1, len(layout.positions))
    values = to_float(halves.take(layout.elements, axis=1), kind).astype("f8")
    return values.reshape(len(values), -1, layout.columns)


def _shape_and_kind(batch: Batch, instruction: Instruction, together: int) -> tuple[int, int, str]:
    batch.require_whole(together)
    result, kind, other = instruction.types[:3]
    if result != "f32" or kind not in ("f16", "bf16") or other != kind:
        raise EmulationError("unknown instruction")
    shape = re.search(r"m(\d+)n(\d+)k(\d+)", instruction.text)
    assert shape is not None
    _, n, k = map(int, shape.groups())
    batch.counts["flops"] += len(batch.lane[batch.chosen]) // WARP * 2 * 16 * n * k
    return n, k, kind


def _finish(
    batch: Batch, results: Vector, products: _Matrices, addends: NDArray[np.float32]
) -> None:
    """Spread each warp's 16 x n product over its lanes, add the addends, and round once."""
    values = products.reshape(len(products), -1).take(_tall(products.shape[2]).positions, axis=1)
    batch.set_chosen(results, (values.reshape(addends.shape) + addends).astype("f4"))


@handles("mma", "sync|aligned|m16n8k(8|16)|row|col", together=WARP)
def warp_multiply(
    batch: Batch, instruction: Instruction, d: Vector, a: Vector, b: Vector, c: Vector
) -> None:
    _, k, kind = _shape_and_kind(batch, instruction, WARP)
    left, right = _matrices(batch, a, kind, _tall(k)), _matrices(batch, b, kind, _narrow(k))
    _finish(batch, d, left @ right, batch.get_chosen(c, "f32"))


@handles("wgmma.fence", "sync|aligned", together=GROUP)
def fence_products(batch: Batch, instruction: Instruction) -> None:
    """It has nothing to do, as the emulator reads a product's registers when it is issued."""


@handles("wgmma.commit_group", "sync|aligned", together=GROUP)
def commit_products(batch: Batch, instruction: Instruction) -> None:
    batch.products.commits.update(batch.groups)


@handles("wgmma.wait_group", "sync|aligned", together=GROUP)
def wait_for_products(batch: Batch, instruction: Instruction, running: str) -> None:
    for group, reading in batch.products.wait(batch.groups, int(running, 0)):
        batch.ordered.end_async_read(reading, batch.warps_from(group * GROUP, GROUP // WARP))


@handles("wgmma.mma_async", r"sync|aligned|m64n\d+k16", together=GROUP)
def group_multiply(batch: Batch, instruction: Instruction, *operands: Any) -> None:
    """It is computed at once, but counts as reading and writing until it is waited for."""
    n, k, kind = _shape_and_kind(batch, instruction, GROUP)
    d, a, b, accumulate, a_sign, b_sign, *transposed = operands
    if isinstance(a, tuple):
        a = _matrices(batch, a, kind, _tall(k)).reshape(-1, 64, k)
    else:
        a = _from_shared(batch, a, 64, transposed[0] == "1", kind)
    b = _from_shared(batch, b, n, transposed[-1] == "1", kind)
    products = int(a_sign) * int(b_sign) * (a @ b.swapaxes(1, 2))
    addends = np.where(batch.get_chosen([accumulate], "pred"), batch.get_chosen(d, "f32"), 0)
    _finish(batch, d, products.reshape(-1, 16, n), addends)
    batch.products.issue(batch.groups, d)


def _from_shared(
    batch: Batch, descriptors: str, rows: int, transposed: bool, kind: str
) -> _Matrices:
    """Read from shared memory the (rows, 16) matrix that each warpgroup's descriptor names."""
    by_group = batch.get_chosen([descriptors], "u64").reshape(-1, GROUP)
    if (by_group != by_group[:, :1]).any():
        raise EmulationError("a group's threads give different descriptors")
    addresses = np.stack([_described(int(x), rows, transposed) for x in by_group[:, 0]])
    places = batch.shared.places(batch.block[batch.chosen][::GROUP, None, None], addresses, 2)
    if isinstance(batch.shared, OrderedSharedMemory):
        for group, mine in zip(batch.groups, places, strict=True):
            warps = batch.warps_from(group * GROUP, GROUP // WARP)
            reading = batch.shared.begin_async_read(mine[mine % CHUNK == 0], warps)
            batch.products.reads[group].append((batch.products.commits[group], reading))
    else:
        batch.shared.read(places.flatten(), 2, SEVERAL_WARPS, batch.instruction)
    return to_float(batch.shared.bytes.view("u2")[places // 2], kind).astype("f8")


@functools.lru_cache(maxsize=1024)
def _described(descriptor: int, rows: int, transposed: bool) -> Integers:
    """Return the shared-memory address of each element of the (rows, 16) matrix of a descriptor.

    The matrix is stored in swizzle atoms, each of 8 rows of `width` bytes. An atom's row runs along
    K, and `stride` is the byte offset between atoms along M or N. If the matrix is transposed, an
    atom's row runs along M or N, `leading` is the offset between atoms in that direction, and
    `stride` is the offset along K.
    """
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    swizzle, base_offset = descriptor >> 62, descriptor >> 49 & 7
    if not swizzle or base_offset:
        raise EmulationError("unknown kind of matrix descriptor")
    width = 256 >> swizzle
    row, k = np.ogrid[:rows, :16]
    if transposed:
        offset = 2 * row // width * leading + 2 * row % width + k // 8 * stride + k % 8 * width
    else:
        offset = row // 8 * stride + row % 8 * width + 2 * k
    return swizzled(start + offset, width)
