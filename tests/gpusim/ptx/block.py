"""One thread block's state, and the table of instructions that act on it."""

import functools
import re

import numpy as np
import torch

WARP = 32
# How each PTX type is viewed. NumPy has no bfloat16, so 16-bit floats stay as bits.
DTYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(["f16", "bf16"], np.dtype("u2")),
    **dict.fromkeys(["f16x2", "bf16x2", "tf32"], np.dtype("u4")),
    **{"f32": np.dtype("f4"), "f32x2": np.dtype("u8"), "pred": np.dtype("?")},
}
POISON = 0xFF  # in every byte: NaN in each float type, and far out of bounds as an address


class EmulationError(Exception):
    pass


_HANDLERS = {}


def handles(names, modifiers=""):
    """Register `handler(block, instruction, *operands)`. `modifiers` is a pattern for each one."""

    def register(handler):
        for name in names.split():
            _HANDLERS[name] = handler, modifiers
        return handler

    return register


def handler_of(instruction):
    return _look_up(instruction.name, instruction.modifiers, instruction.types)


@functools.cache
def _look_up(name, modifiers, types):
    handler, allowed = _HANDLERS.get(name, (None, ""))
    known = all(re.fullmatch(allowed, x) for x in modifiers) and all(x in DTYPES for x in types)
    if handler is None or not known:
        raise EmulationError("unknown instruction")
    return handler


def to_float(bits, kind):
    """16-bit floats, given as bits, in float32."""
    if kind == "f16":
        return bits.view("f2").astype("f4")
    return (bits.astype("u4") << 16).view("f4")


def from_float(values, kind):
    """The bits of the nearest 16-bit floats, ties to even."""
    if kind == "f16":
        return values.astype("f2").view("u2")
    return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()


class Block:
    """A register is an array with one element a thread. Arrays are replaced, never changed."""

    def __init__(self, program, index, grid, threads, shared_bytes, parameters, bounds, counts):
        self.index, self.threads, self.parameters = index, threads, parameters
        self.bounds, self.counts = bounds, counts
        self.register_types = program.register_types
        self.shared = np.full(shared_bytes, POISON, "u1")
        self.copy_groups = [[]]  # of cp.async; the last is not yet committed
        self.active = None  # the threads that the current instruction's guard leaves; None is all
        self.registers = {"%tid.x": np.arange(threads, dtype="u4")}
        special = {"global_smem": 0, "%ntid.x": threads}
        for axis, at, size in zip("xyz", index, grid, strict=True):
            special |= {f"%ctaid.{axis}": at, f"%nctaid.{axis}": size}
        self.registers |= {name: np.full(threads, x, "u4") for name, x in special.items()}

    def select(self, guard):
        """Apply an instruction's guard. False if no thread is left."""
        self.active = None
        if guard is None:
            return True
        chosen = self.get(guard, "pred")
        if not chosen.all():
            self.active = chosen
        return chosen.any()

    def require_all_threads(self):
        if self.active is not None:
            raise EmulationError("threads diverge")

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

    def set(self, name, value):
        if name == "_":
            return
        size = self._declared(name).itemsize
        if value.itemsize != size:  # a load or cvt may too; the sign extends
            value = value.astype(f"{value.dtype.kind}{size}")
        if self.active is not None:
            old = self.registers[name] if name in self.registers else self._unwritten(name)
            value = np.where(self.active, value, old.view(value.dtype))
        self.registers[name] = value

    def set_all(self, names, values):
        for name, column in zip(names, np.ascontiguousarray(values.T), strict=True):
            self.set(name, column)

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


@functools.cache
def _literal(text, kind, threads):
    dtype = DTYPES[kind]
    bits = int(text[2:], 16) if text[:2] == "0f" else int(text.rstrip("U"), 0)
    if kind == "pred":
        return np.full(threads, bits != 0)
    return np.full(threads, bits % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)
