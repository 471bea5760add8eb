"""The state of some thread blocks, and the table of instructions that act on it."""

import functools
import itertools
import re

import numpy as np
import torch

from tools.gpusim.ptx.errors import POISON, EmulationError

WARP = 32
# How each PTX type is viewed. NumPy has no bfloat16, so 16-bit floats stay as bits.
DTYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(["f16", "bf16"], np.dtype("u2")),
    **dict.fromkeys(["f16x2", "bf16x2", "tf32"], np.dtype("u4")),
    **{"f32": np.dtype("f4"), "f32x2": np.dtype("u8"), "pred": np.dtype("?")},
}
_FLOAT16 = np.arange(2**16, dtype="u2").view("f2").astype("f4")  # NumPy converts slowly

_HANDLERS = {}


def handles(names, modifiers="", together=None):
    """Register `handler(batch, instruction, *operands)`. `modifiers` is a pattern for each one.

    `together` is how many threads perform the instruction as one, or "block".
    """

    def register(handler):
        for name in names.split():
            _HANDLERS[name] = handler, modifiers, together
        return handler

    return register


def handler_of(instruction):
    return _look_up(instruction.name, instruction.modifiers, instruction.types)


@functools.cache
def _look_up(name, modifiers, types):
    handler, allowed, together = _HANDLERS.get(name, (None, "", None))
    known = all(re.fullmatch(allowed, x) for x in modifiers) and all(x in DTYPES for x in types)
    if handler is None or not known:
        raise EmulationError("unknown instruction")
    return handler, together


def to_float(bits, kind):
    """16-bit floats, given as bits, in float32."""
    if kind == "f16":
        return _FLOAT16.take(bits)
    return (bits.astype("u4") << 16).view("f4")


def from_float(values, kind):
    """The bits of the nearest 16-bit floats, ties to even."""
    if kind == "f16":
        return values.astype("f2").view("u2")
    return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()


class Batch:
    """A register is an array with one element a thread. Arrays are replaced, never changed."""

    def __init__(self, program, blocks, grid, threads, shared, parameters, bounds, counts):
        self.block_threads, self.threads = threads, threads * len(blocks)
        self.parameters = np.frombuffer(b"".join(parameters), "u1")
        self.bounds, self.counts = bounds, counts
        self.register_types = program.register_types
        self.block, thread = np.divmod(np.arange(self.threads), threads)
        self.warp, self.lane = (thread // WARP + 1).astype("u1"), thread % WARP
        self.shared = shared
        self.copies, self.committed = [], np.zeros(self.threads, int)  # of cp.async
        self.ended = np.zeros(self.threads, bool)
        self.instruction = None

        special = {"%tid.x": thread, "%ntid.x": threads, "global_smem": program.shared_bytes}
        index = np.unravel_index(blocks[self.block], grid, order="F")
        for axis, at, size in zip("xyz", index, grid, strict=True):
            special |= {f"%ctaid.{axis}": at, f"%nctaid.{axis}": size}
        starts = itertools.accumulate(program.parameters.values(), initial=0)
        special |= program.shared_variables | dict(zip(program.parameters, starts, strict=False))
        self.registers = {name: np.full(self.threads, x, "u4") for name, x in special.items()}

    def enter(self, here):
        """These threads, a mask, are at the current instruction."""
        self.here, self._whole = here, {}
        self._unguarded = self._selection(here)

    def whole(self, size):
        """Whether, of every `size` threads in a row, all or none are here."""
        if size not in self._whole:
            self._whole[size] = _unanimous(self.here, size)
        return self._whole[size]

    def select(self, guard):
        """Apply an instruction's guard. False if no thread is left.

        `active` is then a mask of the threads that act, or None for all. `chosen` indexes them.
        """
        if guard is None:
            self.active, self.chosen, self._others_matter = self._unguarded
            return True
        acting = self.here & self.get(guard, "pred")
        self.active, self.chosen, self._others_matter = self._selection(acting)
        return acting.any()

    def _selection(self, threads):
        if threads.all():
            return None, slice(None), False
        return threads, np.flatnonzero(threads), not (threads | self.ended).all()

    def require_whole(self, size):
        if self.instruction.guard and self.active is not None and not _unanimous(self.active, size):
            raise EmulationError("threads diverge")

    def require_all_lanes(self, members):
        self.require_whole(WARP)
        if (self.get(members, "s32")[self.chosen] != -1).any():
            raise EmulationError("unknown instruction: it names part of a warp")

    def get(self, operand, kind):
        dtype = DTYPES[kind]
        value = self.registers.get(operand)
        if value is None:
            if operand[0] == "!":
                return ~self.get(operand[1:], kind)
            if operand[0] in "-0123456789":
                return _literal(operand, kind, self.threads)
            value = self._unwritten(operand)
        if value.itemsize != dtype.itemsize:  # a store or cvt may name a wider register
            value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
        return value.view(dtype)

    def get_all(self, operands, kind):
        """(threads, len(operands))"""
        return np.stack([self.get(x, kind) for x in operands], axis=1)

    def get_chosen(self, operands, kind):
        """The same, for the active threads alone."""
        return np.stack([self.get(x, kind)[self.chosen] for x in operands], axis=1)

    def set(self, name, value):
        if name == "_":
            return
        size = self._declared(name).itemsize
        if value.itemsize != size:  # a load or cvt may too; the sign extends
            value = value.astype(f"{value.dtype.kind}{size}")
        if self._others_matter:
            old = self.registers[name] if name in self.registers else self._unwritten(name)
            value = np.where(self.active, value, old.view(value.dtype))
        self.registers[name] = value

    def set_all(self, names, values):
        for name, column in zip(names, np.ascontiguousarray(values.T), strict=True):
            self.set(name, column)

    def set_chosen(self, names, values):
        if self.active is None:
            return self.set_all(names, values)
        for name, column in zip(names, values.T, strict=True):
            spread = np.empty(self.threads, values.dtype)
            spread[self.chosen] = column
            self.set(name, spread)

    def _declared(self, name):
        types = self.register_types
        kind = types.get(name) or types.get(name.rstrip("0123456789"))
        if kind is None:
            raise EmulationError(f"unknown register {name}")
        return DTYPES[kind]

    def _unwritten(self, name):
        dtype = self._declared(name)
        if dtype.kind == "b":
            return np.ones(self.threads, bool)
        return np.full(self.threads * dtype.itemsize, POISON, "u1").view(dtype)


def _unanimous(threads, size):
    rows = threads.reshape(-1, size)
    return bool((rows == rows[:, :1]).all())


@functools.lru_cache(maxsize=4096)
def _literal(text, kind, threads):
    dtype = DTYPES[kind]
    bits = int(text[2:], 16) if text[:2] == "0f" else int(text.rstrip("U"), 0)
    if kind == "pred":
        return np.full(threads, bits != 0)
    return np.full(threads, bits % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)
