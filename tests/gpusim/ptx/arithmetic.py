"""Instructions that work on registers alone."""

import numpy as np

from tests.gpusim.ptx.block import DTYPES, WARP, EmulationError, from_float, handles, to_float

_HALVES = ("f16", "bf16")


def _flushed(x):
    return np.where(np.abs(x) < np.finfo("f4").tiny, np.copysign(np.float32(0), x), x)


def _divide(a, b):
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fused(a, b, c):
    return (a.astype("f8") * b + c).astype("f4")


_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "fma": _fused,
    "max": np.fmax,  # these two ignore a NaN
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
}


@handles(" ".join(_ELEMENTWISE), "rn|ftz|approx|full")
def elementwise(block, instruction, result, *operands, function=None):
    (kind,) = instruction.types
    if kind.removesuffix("x2") in _HALVES:
        raise EmulationError("unknown instruction")
    function = function or _ELEMENTWISE[instruction.name]
    values = [block.get(x, kind) for x in operands]
    if kind == "f32x2":
        values = [x.view("f4") for x in values]
    if instruction.name in ("max", "min") and len(values) == 3:
        values = [function(*values[:2]), values[2]]
    ftz = "ftz" in instruction.modifiers
    answer = _flushed(function(*map(_flushed, values))) if ftz else function(*values)
    block.set(result, answer.view(DTYPES[kind]))


@handles("mul mad", "lo|hi|wide|rn|ftz")
def multiply(block, instruction, result, a, b, addend=None):
    (kind,) = instruction.types
    if kind[0] not in "su":
        return elementwise(block, instruction, result, a, b, function=np.multiply)
    a, b, (part,) = block.get(a, kind), block.get(b, kind), instruction.modifiers
    bits = 8 * a.itemsize
    if part == "lo":
        product = a * b
    elif part == "wide":
        kind = f"{kind[0]}{2 * bits}"
        product = a.astype(DTYPES[kind]) * b.astype(DTYPES[kind])
    else:
        product = (a.astype(object) * b.astype(object) >> bits).astype(a.dtype)
    block.set(result, product if addend is None else product + block.get(addend, kind))


@handles("shl shr")
def shift(block, instruction, result, a, distance):
    """NumPy, like PTX, shifts everything out when the distance is the width or more."""
    a = block.get(a, instruction.types[0])
    distance = np.minimum(block.get(distance, "u32"), 8 * a.itemsize).astype(a.dtype)
    block.set(result, a << distance if instruction.name == "shl" else a >> distance)


@handles("shf", "l|r|wrap")
def funnel_shift(block, instruction, result, low, high, distance):
    both = block.get_all((low, high), "u32").view("u8")[:, 0]
    distance = block.get(distance, "u32").astype("u8") % 32
    moved = both << distance >> 32 if "l" in instruction.modifiers else both >> distance
    block.set(result, moved.astype("u4"))


@handles("bfe")
def bit_field(block, instruction, result, a, start, length):
    a = block.get(a, instruction.types[0])
    bits = 8 * a.itemsize
    start, length = int(start, 0), min(int(length, 0), bits - int(start, 0))
    block.set(result, a << (bits - start - length) >> (bits - length))


@handles("prmt")
def permute_bytes(block, instruction, result, a, b, selector):
    """Each nibble picks one of eight bytes; its top bit spreads that byte's sign instead."""
    nibbles = block.get(selector, "u32")[:, None] >> np.arange(0, 16, 4, dtype="u4") & 15
    picked = np.take_along_axis(block.get_all((a, b), "u32").view("u1"), nibbles & 7, axis=1)
    block.set(result, np.where(nibbles & 8, (picked >> 7) * 255, picked).view("u4")[:, 0])


_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@handles("setp", f"({'|'.join(_ORDERED)})u?|nan|num")
def compare(block, instruction, result, a, b):
    (test,), (kind,) = instruction.modifiers, instruction.types
    a, b = (block.get(x, kind) for x in (a, b))
    if kind in _HALVES:
        a, b = to_float(a, kind), to_float(b, kind)
    if test in _ORDERED:
        return block.set(result, _ORDERED[test](a, b))
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        return block.set(result, unordered == (test == "nan"))
    block.set(result, unordered | _ORDERED[test[:2]](a, b))


@handles("selp")
def select(block, instruction, result, a, b, condition):
    a, b = (block.get(x, instruction.types[0]) for x in (a, b))
    block.set(result, np.where(block.get(condition, "pred"), a, b))


@handles("mov")
def move(block, instruction, result, source):
    """A list in braces is a value's pieces, lowest first."""
    (kind,) = instruction.types
    bits = 8 * DTYPES[kind].itemsize
    if isinstance(source, tuple):
        block.set(result, block.get_all(source, f"b{bits // len(source)}").view(DTYPES[kind])[:, 0])
    elif isinstance(result, tuple):
        pieces = block.get(source, kind)[:, None].view(DTYPES[f"b{bits // len(result)}"])
        block.set_all(result, pieces)
    else:
        block.set(result, block.get(source, kind))


@handles("cvt", "rn")
def convert(block, instruction, result, *sources):
    to, kind = instruction.types
    values = [block.get(x, kind) for x in sources]
    if kind in _HALVES:
        values = [to_float(x, kind) for x in values]
    if to.removesuffix("x2") in _HALVES:  # of a pair, the first source is the upper half
        halves = [from_float(x.astype("f4"), to.removesuffix("x2")) for x in reversed(values)]
        block.set(result, np.stack(halves, axis=1).view(DTYPES[to])[:, 0])
    else:
        block.set(result, values[0].astype(DTYPES[to]))


@handles("shfl", "sync|bfly|idx")
def shuffle(block, instruction, result, value, lane, segment, members):
    block.require_all_threads()
    if (block.get(segment, "u32") != WARP - 1).any() or (block.get(members, "s32") != -1).any():
        raise EmulationError("unknown instruction")
    thread, lane = np.arange(block.threads), block.get(lane, "u32") % WARP
    source = thread ^ lane if "bfly" in instruction.modifiers else thread // WARP * WARP + lane
    block.set(result, block.get(value, "b32")[source])
