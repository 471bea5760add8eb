"""Instructions that work on registers alone."""

import numpy as np

from tools.gpusim.ptx.batch import DTYPES, WARP, from_float, handles, to_float
from tools.gpusim.ptx.errors import EmulationError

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
    "copysign": lambda sign, size: np.copysign(size, sign),
    "popc": lambda a: np.bitwise_count(a).astype(a.dtype),
}


@handles(" ".join(_ELEMENTWISE), "rn|ftz|approx|full")
def elementwise(batch, instruction, result, *operands, function=None):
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
def multiply(batch, instruction, result, a, b, addend=None):
    (kind,) = instruction.types
    if kind[0] not in "su":
        return elementwise(batch, instruction, result, a, b, function=np.multiply)
    a, b, (part,) = batch.get(a, kind), batch.get(b, kind), instruction.modifiers
    bits = 8 * a.itemsize
    if part == "lo":
        product = a * b
    elif part == "wide":
        kind = f"{kind[0]}{2 * bits}"
        product = a.astype(DTYPES[kind]) * b.astype(DTYPES[kind])
    else:
        wide = object if bits == 64 else f"{a.dtype.kind}8"
        product = (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)
    batch.set(result, product if addend is None else product + batch.get(addend, kind))


@handles("shl shr")
def shift(batch, instruction, result, a, distance):
    """NumPy, like PTX, shifts everything out when the distance is the width or more."""
    a = batch.get(a, instruction.types[0])
    distance = np.minimum(batch.get(distance, "u32"), 8 * a.itemsize).astype(a.dtype)
    batch.set(result, a << distance if instruction.name == "shl" else a >> distance)


@handles("shf", "l|r|wrap")
def funnel_shift(batch, instruction, result, low, high, distance):
    both = batch.get_all((low, high), "u32").view("u8")[:, 0]
    distance = batch.get(distance, "u32").astype("u8") % 32
    moved = both << distance >> 32 if "l" in instruction.modifiers else both >> distance
    batch.set(result, moved.astype("u4"))


@handles("bfe")
def bit_field(batch, instruction, result, a, start, length):
    a = batch.get(a, instruction.types[0])
    bits = 8 * a.itemsize
    start, length = int(start, 0), min(int(length, 0), bits - int(start, 0))
    batch.set(result, a << (bits - start - length) >> (bits - length))


@handles("bfi")
def insert_bits(batch, instruction, result, field, base, start, length):
    field, base = (batch.get(x, instruction.types[0]) for x in (field, base))
    start = int(start, 0)
    mask = base.dtype.type((2 ** int(length, 0) - 1 << start) % 256**base.itemsize)
    batch.set(result, field << start & mask | base & ~mask)


@handles("prmt")
def permute_bytes(batch, instruction, result, a, b, selector):
    """Each nibble picks one of eight bytes; its top bit spreads that byte's sign instead."""
    nibbles = batch.get(selector, "u32")[:, None] >> np.arange(0, 16, 4, dtype="u4") & 15
    picked = np.take_along_axis(batch.get_all((a, b), "u32").view("u1"), nibbles & 7, axis=1)
    batch.set(result, np.where(nibbles & 8, (picked >> 7) * 255, picked).view("u4")[:, 0])


_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@handles("setp", f"({'|'.join(_ORDERED)})u?|nan|num")
def compare(batch, instruction, result, a, b):
    (test,), (kind,) = instruction.modifiers, instruction.types
    a, b = (batch.get(x, kind) for x in (a, b))
    if kind in _HALVES:
        a, b = to_float(a, kind), to_float(b, kind)
    if test in _ORDERED:
        return batch.set(result, _ORDERED[test](a, b))
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        return batch.set(result, unordered == (test == "nan"))
    batch.set(result, unordered | _ORDERED[test[:2]](a, b))


@handles("selp")
def select(batch, instruction, result, a, b, condition):
    a, b = (batch.get(x, instruction.types[0]) for x in (a, b))
    batch.set(result, np.where(batch.get(condition, "pred"), a, b))


@handles("mov cvta", "to|global")
def move(batch, instruction, result, source):
    """A list in braces is a value's pieces, lowest first. A global address is generic already."""
    (kind,) = instruction.types
    bits = 8 * DTYPES[kind].itemsize
    if isinstance(source, tuple):
        batch.set(result, batch.get_all(source, f"b{bits // len(source)}").view(DTYPES[kind])[:, 0])
    elif isinstance(result, tuple):
        pieces = batch.get(source, kind)[:, None].view(DTYPES[f"b{bits // len(result)}"])
        batch.set_all(result, pieces)
    else:
        batch.set(result, batch.get(source, kind))


@handles("cvt", "rn")
def convert(batch, instruction, result, *sources):
    to, kind = instruction.types
    values = [batch.get(x, kind) for x in sources]
    if kind in _HALVES:
        values = [to_float(x, kind) for x in values]
    if to.removesuffix("x2") in _HALVES:  # of a pair, the first source is the upper half
        halves = [from_float(x.astype("f4"), to.removesuffix("x2")) for x in reversed(values)]
        batch.set(result, np.stack(halves, axis=1).view(DTYPES[to])[:, 0])
    else:
        batch.set(result, values[0].astype(DTYPES[to]))


@handles("shfl", "sync|bfly|idx", together=WARP)
def shuffle(batch, instruction, results, value, lane, segment, members):
    batch.require_all_lanes(members)
    if (batch.get(segment, "u32")[batch.chosen] != WARP - 1).any():
        raise EmulationError("unknown instruction")
    thread, lane = np.arange(batch.threads), batch.get(lane, "u32") % WARP
    source = thread ^ lane if "bfly" in instruction.modifiers else thread - batch.lane + lane
    result, _, in_range = results.partition("|")
    batch.set(result, batch.get(value, "b32")[source])
    batch.set(in_range or "_", np.ones(batch.threads, bool))


@handles("vote", "sync|ballot|any", together=WARP)
def vote(batch, instruction, result, condition, members):
    batch.require_all_lanes(members)
    ballots = np.packbits(batch.get(condition, "pred"), bitorder="little").view("u4").repeat(WARP)
    batch.set(result, ballots != 0 if "any" in instruction.modifiers else ballots)


@handles("redux", "sync|add", together=WARP)
def warp_sum(batch, instruction, result, value, members):
    batch.require_all_lanes(members)
    batch.set(result, batch.get(value, "s32").reshape(-1, WARP).sum(1, dtype="i4").repeat(WARP))
