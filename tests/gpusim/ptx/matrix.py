"""The tensor-core instructions: `mma` for a warp, and Hopper's `wgmma` for four.

In the fragment layouts, lane l is in group g = l // 4, at place t = l % 4. A register holds two
16-bit elements, or one float32.
"""

import functools
import re

import numpy as np

from tests.gpusim.ptx.block import WARP, EmulationError, handles, to_float
from tests.gpusim.ptx.transfers import shared_index

_G, _T = np.arange(WARP)[:, None] // 4, np.arange(WARP)[:, None] % 4


@functools.cache
def _tall(columns):
    """Where each lane's elements lie in a 16-row matrix: A, C and D all have this layout.

    Element e is in row g + 8 (e // 2 % 2) and column 8 (e // 4) + 2t + e % 2.
    """
    e = np.arange(columns // 2)
    return slice(None), _G + 8 * (e // 2 % 2), 8 * (e // 4) + 2 * _T + e % 2


@functools.cache
def _narrow(depth):
    """The same for mma's B, (depth, 8): element e is in row 8 (e // 2) + 2t + e % 2, column g."""
    e = np.arange(depth // 4)
    return slice(None), 8 * (e // 2) + 2 * _T + e % 2, _G + 0 * e


def _assemble(values, layout, shape):
    """(threads, elements) to one matrix a warp."""
    matrices = np.empty((len(values) // WARP, *shape))
    matrices[layout] = values.reshape(len(matrices), WARP, -1)
    return matrices


def _halves(block, registers, kind):
    return to_float(block.get_all(registers, "b32").view("u2"), kind)


def _shape_and_kind(block, instruction):
    block.require_all_threads()
    result, kind, other = instruction.types[:3]
    if result != "f32" or kind not in ("f16", "bf16") or other != kind:
        raise EmulationError("unknown instruction")
    _, n, k = map(int, re.search(r"m(\d+)n(\d+)k(\d+)", instruction.text).groups())
    block.counts["flops"] += block.threads // WARP * 2 * 16 * n * k
    return n, k, kind


def _finish(block, results, products, addends):
    """Spread (warps, 16, n) products over the lanes, and round once."""
    values = products[_tall(products.shape[2])].reshape(block.threads, -1)
    block.set_all(results, (values + addends).astype("f4"))


@handles("mma", "sync|aligned|m16n8k(8|16)|row|col")
def warp_multiply(block, instruction, d, a, b, c):
    n, k, kind = _shape_and_kind(block, instruction)
    a = _assemble(_halves(block, a, kind), _tall(k), (16, k))
    b = _assemble(_halves(block, b, kind), _narrow(k), (k, n))
    _finish(block, d, a @ b, block.get_all(c, "f32"))


@handles("wgmma", r"mma_async|sync|aligned|m64n\d+k16|fence|commit_group|wait_group")
def group_multiply(block, instruction, *operands):
    """It completes at once, so the waits have nothing to do."""
    if "mma_async" not in instruction.modifiers:
        return
    n, k, kind = _shape_and_kind(block, instruction)
    d, a, b, accumulate, a_sign, b_sign, *transposed = operands
    if isinstance(a, tuple):
        a = _assemble(_halves(block, a, kind), _tall(k), (16, k)).reshape(-1, 64, k)
    else:
        a = _from_shared(block, a, 64, transposed[0] == "1", kind)
    b = _from_shared(block, b, n, transposed[-1] == "1", kind)
    products = int(a_sign) * int(b_sign) * (a @ b.swapaxes(1, 2))
    addends = np.where(block.get(accumulate, "pred")[:, None], block.get_all(d, "f32"), 0)
    _finish(block, d, products.reshape(-1, 16, n), addends)


def _from_shared(block, descriptors, rows, transposed, kind):
    """The (rows, 16) operand that each group of four warps describes."""
    by_group = block.get(descriptors, "u64").reshape(-1, 4 * WARP)
    if (by_group != by_group[:, :1]).any():
        raise EmulationError("a group's threads give different descriptors")
    addresses = np.stack([_described(int(x), rows, transposed) for x in by_group[:, 0]])
    bits = block.shared[shared_index(block, addresses, 2)].view("u2")[..., 0]
    return to_float(bits, kind).astype("f8")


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
