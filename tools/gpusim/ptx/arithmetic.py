"""Instructions that work on registers alone."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tools.gpusim.ptx.arrays import Array
from tools.gpusim.ptx.batch import DTYPES, WARP, Batch, from_float, handles, to_float
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import Instruction, Vector

_HALVES = ("f16", "bf16")


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo("f4").tiny, np.copysign(np.float32(0), x), x)


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fused(a: Array, b: Array, c: Array) -> NDArray[np.float32]:
    return (a.astype("f8") * b + c).astype("f4")


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "fma": _fused,
    "max": np.fmax,  # PTX's max and min ignore a NaN operand
    "min": np.fmin,
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "popc": lambda a: np.bitwise_count(a).astype(a.dtype),
    "clz": lambda a: (32 - np.frexp(a)[1]).astype("u4"),
    "brev": lambda a: np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little"),
}


@handles(" ".join(_ELEMENTWISE), "rn|ftz|approx|full")
def elementwise(
    batch: Batch,
    instruction: Instruction,
    result: str,
    *operands: str,
    function: Callable[..., Array] | None = None,
) -> None:
    (kind,) = instruction.types
    if kind.removesuffix("x2") in _HALVES:
        raise EmulationError("unknown instruction")
    function = function or _ELEMENTWISE[instruction.name]
    values = [batch.get(x, kind) for x in operands]
    if kind == "f32x2":
        values = [x.view("f4") for x in values]
    if instruction.name in ("max", "min") and len(values) == 3:
        values = [function(*values[:2]), values[2]]
    ftz = "ftz" in instruction.modifiers
    answer = _flushed(function(*map(_flushed, values))) if ftz else function(*values)
    batch.set(result, answer.view(DTYPES[kind]))


@handles("mul mad", "lo|hi|wide|rn|ftz")
def multiply(
    batch: Batch, instruction: Instruction, result: str, a: str, b: str, addend: str | None = None
) -> None:
    (kind,) = instruction.types
    if kind[0] not in "su" and addend is not None:
        return elementwise(batch, instruction, result, a, b, addend, function=_fused)
    if kind[0] not in "su":
        return elementwise(batch, instruction, result, a, b, function=np.multiply)
    x, y, (part,) = batch.get(a, kind), batch.get(b, kind), instruction.modifiers
    bits = 8 * x.itemsize
    if part == "lo":
        product = x * y
    elif part == "wide":
        kind = f"{kind[0]}{2 * bits}"
        product = x.astype(DTYPES[kind]) * y.astype(DTYPES[kind])
    else:
        wide = object if bits == 64 else f"{x.dtype.kind}8"
        product = (x.astype(wide) * y.astype(wide) >> bits).astype(x.dtype)
    batch.set(result, product if addend is None else product + batch.get(addend, kind))


@handles("shl shr")
def shift(batch: Batch, instruction: Instruction, result: str, a: str, distance: str) -> None:
    """NumPy, like PTX, shifts everything out when the distance is the width or more."""
    value = batch.get(a, instruction.types[0])
    bits = np.minimum(batch.get(distance, "u32"), 8 * value.itemsize).astype(value.dtype)
    batch.set(result, value << bits if instruction.name == "shl" else value >> bits)


@handles("shf", "l|r|wrap")
def funnel_shift(
    batch: Batch, instruction: Instruction, result: str, low: str, high: str, distance: str
) -> None:
    both = batch.get_all((low, high), "u32").view("u8")[:, 0]
    bits = batch.get(distance, "u32").astype("u8") % 32
    moved = both << bits >> 32 if "l" in instruction.modifiers else both >> bits
    batch.set(result, moved.astype("u4"))


@handles("bfe")
def bit_field(
    batch: Batch, instruction: Instruction, result: str, a: str, start: str, length: str
) -> None:
    value = batch.get(a, instruction.types[0])
    bits = 8 * value.itemsize
    first, count = int(start, 0), min(int(length, 0), bits - int(start, 0))
    batch.set(result, value << (bits - first - count) >> (bits - count))


@handles("bfi")
def insert_bits(
    batch: Batch,
    instruction: Instruction,
    result: str,
    field: str,
    base: str,
    start: str,
    length: str,
) -> None:
    new, old = (batch.get(x, instruction.types[0]) for x in (field, base))
    first = int(start, 0)
    mask = old.dtype.type((2 ** int(length, 0) - 1 << first) % 256**old.itemsize)
    batch.set(result, new << first & mask | old & ~mask)


@handles("prmt")
def permute_bytes(
    batch: Batch, instruction: Instruction, result: str, a: str, b: str, selector: str
) -> None:
    """Each nibble of the selector picks one of the eight bytes of `a` and `b`.

    If the nibble's top bit is set, the result's byte is filled with the picked byte's sign bit.
    """
    nibbles = batch.get(selector, "u32")[:, None] >> np.arange(0, 16, 4, dtype="u4") & 15
    picked = np.take_along_axis(batch.get_all((a, b), "u32").view("u1"), nibbles & 7, axis=1)
    batch.set(result, np.where(nibbles & 8, (picked >> 7) * 255, picked).view("u4")[:, 0])


_ORDERED: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@handles("setp", f"({'|'.join(_ORDERED)})u?|nan|num")
def compare(batch: Batch, instruction: Instruction, result: str, a: str, b: str) -> None:
    (test,), (kind,) = instruction.modifiers, instruction.types
    x, y = batch.get(a, kind), batch.get(b, kind)
    if kind in _HALVES:
        x, y = to_float(x, kind), to_float(y, kind)
    if test in _ORDERED:
        return batch.set(result, _ORDERED[test](x, y))
    unordered = np.isnan(x) | np.isnan(y)
    if test in ("nan", "num"):
        return batch.set(result, unordered == (test == "nan"))
    batch.set(result, unordered | _ORDERED[test[:2]](x, y))


@handles("selp")
def select(
    batch: Batch, instruction: Instruction, result: str, a: str, b: str, condition: str
) -> None:
    if_true, if_false = (batch.get(x, instruction.types[0]) for x in (a, b))
    batch.set(result, np.where(batch.get(condition, "pred"), if_true, if_false))


@handles("mov cvta", "to|global|param")
def move(
    batch: Batch, instruction: Instruction, result: str | Vector, source: str | Vector
) -> None:
    """A vector operand packs or unpacks a value, with the least significant piece first.

    `cvta` is a plain move, because an address is the same in every state space in the emulator.
    """
    (kind,) = instruction.types
    bits = 8 * DTYPES[kind].itemsize
    if isinstance(source, tuple):
        assert isinstance(result, str)
        batch.set(result, batch.get_all(source, f"b{bits // len(source)}").view(DTYPES[kind])[:, 0])
    elif isinstance(result, tuple):
        pieces = batch.get(source, kind)[:, None].view(DTYPES[f"b{bits // len(result)}"])
        batch.set_all(result, pieces)
    else:
        batch.set(result, batch.get(source, kind))


@handles("cvt", "rn")
def convert(batch: Batch, instruction: Instruction, result: str, *sources: str) -> None:
    to, kind = instruction.types
    values = [batch.get(x, kind) for x in sources]
    if kind in _HALVES:
        values = [to_float(x, kind) for x in values]
    if to.removesuffix("x2") in _HALVES:  # in a packed pair, the first source is the upper half
        halves = [from_float(x.astype("f4"), to.removesuffix("x2")) for x in reversed(values)]
        batch.set(result, np.stack(halves, axis=1).view(DTYPES[to])[:, 0])
    else:
        batch.set(result, values[0].astype(DTYPES[to]))


@handles("shfl", "sync|bfly|idx", together=WARP)
def shuffle(
    batch: Batch,
    instruction: Instruction,
    results: str,
    value: str,
    lane: str,
    segment: str,
    members: str,
) -> None:
    batch.require_all_lanes(members)
    if (batch.get(segment, "u32")[batch.chosen] != WARP - 1).any():
        raise EmulationError("unknown instruction")
    thread, other = np.arange(batch.threads), batch.get(lane, "u32") % WARP
    source = thread ^ other if "bfly" in instruction.modifiers else thread - batch.lane + other
    result, _, in_range = results.partition("|")
    batch.set(result, batch.get(value, "b32")[source])
    batch.set(in_range or "_", np.ones(batch.threads, bool))


@handles("elect", "sync", together=WARP)
def elect(batch: Batch, instruction: Instruction, results: str, members: str) -> None:
    batch.require_all_lanes(members)
    leader, _, is_leader = results.partition("|")
    batch.set(leader, np.zeros(batch.threads, "u4"))
    batch.set(is_leader, batch.lane == 0)


@handles("vote", "sync|ballot|any", together=WARP)
def vote(batch: Batch, instruction: Instruction, result: str, condition: str, members: str) -> None:
    batch.require_all_lanes(members)
    ballots = np.packbits(batch.get(condition, "pred"), bitorder="little").view("u4").repeat(WARP)
    batch.set(result, ballots != 0 if "any" in instruction.modifiers else ballots)


@handles("redux", "sync|add|min", together=WARP)
def warp_reduction(
    batch: Batch, instruction: Instruction, result: str, value: str, members: str
) -> None:
    batch.require_all_lanes(members)
    lanes = batch.get(value, instruction.types[0]).reshape(-1, WARP)
    reduced = lanes.min(1) if "min" in instruction.modifiers else lanes.sum(1, dtype=lanes.dtype)
    batch.set(result, reduced.repeat(WARP))
