"""The state of some thread blocks, and the table of instructions that act on it."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tools.gpusim.memory import Bounds
from tools.gpusim.ptx.arrays import Array, Bytes, Integers, Mask
from tools.gpusim.ptx.errors import POISON, EmulationError
from tools.gpusim.ptx.ordering import OrderedSharedMemory
from tools.gpusim.ptx.parse import Address, Instruction, Program
from tools.gpusim.ptx.products import RunningProducts
from tools.gpusim.ptx.shared import SharedMemory
from tools.gpusim.ptx.signals import Signals

WARP, GROUP = 32, 128  # threads in a warp, and in a warpgroup
# The NumPy dtype of each PTX type. NumPy has no bfloat16, so 16-bit floats stay as bits.
DTYPES: dict[str, np.dtype[np.generic]] = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(["f16", "bf16"], np.dtype("u2")),
    **dict.fromkeys(["f16x2", "bf16x2", "tf32"], np.dtype("u4")),
    **{"f32": np.dtype("f4"), "f32x2": np.dtype("u8"), "pred": np.dtype("?")},
}
# Looking a float16 up in this table is faster than NumPy's conversion.
_FLOAT16 = np.arange(2**16, dtype="u2").view("f2").astype("f4")

Handler: TypeAlias = Callable[..., None]
Gate: TypeAlias = Callable[["Batch", Instruction], Mask]  # which of the threads here may go on
_H = TypeVar("_H", bound=Handler)

_HANDLERS: dict[str, tuple[Handler, str, Gate | None]] = {}


def handles(
    names: str, modifiers: str = "", together: int | None = None, gate: Gate | None = None
) -> Callable[[_H], _H]:
    """Register `handler(batch, instruction, *operands)` for the space-separated opcodes in `names`.

    A name may include leading modifiers, and the longest name that fits an instruction wins.
    `modifiers` is a regular expression that each of its other modifiers must match. Threads wait
    at the instruction until `together` of them in a row are there, or until `gate` lets them go.
    """
    if together is not None:
        gate = functools.partial(_all_together, together)

    def register(handler: _H) -> _H:
        for name in names.split():
            _HANDLERS[name] = handler, modifiers, gate
        return handler

    return register


def _all_together(size: int, batch: "Batch", instruction: Instruction) -> Mask:
    return batch.here if batch.whole(size) else batch.gathered(size)


def handler_of(instruction: Instruction) -> tuple[Handler, Gate | None]:
    return _look_up((instruction.name, *instruction.modifiers), instruction.types)


@functools.cache
def _look_up(words: tuple[str, ...], types: tuple[str, ...]) -> tuple[Handler, Gate | None]:
    for count in range(len(words), 0, -1):
        if found := _HANDLERS.get(".".join(words[:count])):
            handler, allowed, gate = found
            if all(re.fullmatch(allowed, x) for x in words[count:]) and {*types} <= DTYPES.keys():
                return handler, gate
    raise EmulationError("unknown instruction")


def to_float(bits: NDArray[np.uint16], kind: str) -> NDArray[np.float32]:
    """Convert 16-bit floats, given as their bits, to float32."""
    if kind == "f16":
        return _FLOAT16.take(bits)
    return (bits.astype("u4") << 16).view("f4")


def from_float(values: NDArray[np.float32], kind: str) -> NDArray[np.uint16]:
    """Round to the nearest 16-bit floats, with ties to even, and return their bits."""
    if kind == "f16":
        return values.astype("f2").view("u2")
    return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()


class Copies(NamedTuple):
    """The unfinished copies of one `cp.async` instruction, with one row per thread."""

    threads: Integers
    groups: Integers
    places: Integers
    data: Bytes


class Batch:
    """The state of the thread blocks that the emulator runs together.

    A register is an array with one element per thread. A write replaces the array and never
    changes it in place, so registers can share arrays.
    """

    instruction: Instruction  # the one being run, which the schedule sets

    def __init__(
        self,
        program: Program,
        blocks: Integers,
        grid: tuple[int, ...],
        threads: int,
        shared: SharedMemory,
        parameters: Sequence[bytes],
        bounds: Bounds,
        counts: Counter[str],
    ) -> None:
        self.block_threads, self.threads = threads, threads * len(blocks)
        self.parameters = np.frombuffer(b"".join(parameters), "u1")
        self.bounds, self.counts = bounds, counts
        self.register_types = program.register_types
        self.block, thread = np.divmod(np.arange(self.threads), threads)
        self.warp, self.lane = (thread // WARP + 1).astype("u1"), thread % WARP
        self.shared = shared
        self.copies: list[Copies] = []
        self.committed = np.zeros(self.threads, int)  # each thread's number of cp.async groups
        self.ended = np.zeros(self.threads, bool)
        self.products, self.signals = RunningProducts(), Signals(threads)

        special: dict[str, Integers | int] = {"%tid.x": thread, "%ntid.x": threads}
        index = np.unravel_index(blocks[self.block], grid, order="F")
        for axis, at, size in zip("xyz", index, grid, strict=True):
            special |= {f"%ctaid.{axis}": at, f"%nctaid.{axis}": size}
        starts = itertools.accumulate(program.parameters.values(), initial=0)
        special |= program.shared_variables | dict(zip(program.parameters, starts, strict=False))
        self.registers = {name: np.full(self.threads, x, "u4") for name, x in special.items()}

    def enter(self, here: Mask) -> None:
        """Record that the threads in this mask are at the current instruction."""
        self.here = here
        self._whole: dict[int, bool] = {}
        self._unguarded = self._selection(here)
        self._groups: list[int] | None = None

    def whole(self, size: int) -> bool:
        """Return whether each group of `size` consecutive threads is all here or all elsewhere."""
        if size not in self._whole:
            self._whole[size] = _unanimous(self.here, size)
        return self._whole[size]

    def gathered(self, size: int, excused: Mask | bool = False) -> Mask:
        """Return the threads here whose group of `size` is all here, but for the excused."""
        return self.here & (self.here | excused).reshape(-1, size).all(axis=1).repeat(size)

    @property
    def groups(self) -> list[int]:
        """The warpgroups that have a thread here, counted through the batch."""
        if self._groups is None:
            self._groups = np.flatnonzero(self.here.reshape(-1, GROUP).any(axis=1)).tolist()
        return self._groups

    def acting(self) -> list[int]:
        return np.arange(self.threads)[self.chosen].tolist()

    def leaders(self, threads: Mask | None = None, size: int = WARP) -> list[int]:
        """Return the first of these threads, or of the active ones, in each group of `size`."""
        threads = self.active if threads is None else threads
        if threads is None:
            return list(range(0, self.threads, size))
        rows = threads.reshape(-1, size)
        return (np.arange(0, self.threads, size) + rows.argmax(axis=1))[rows.any(axis=1)].tolist()

    def agent(self, thread: int) -> tuple[int, int]:
        """Return a thread's block, and its warp's number in that block, which counts from 1."""
        block, within = divmod(thread, self.block_threads)
        return block, within // WARP + 1

    def warps_from(self, thread: int, count: int) -> slice:
        return slice(first := self.agent(thread)[1], first + count)

    @property
    def ordered(self) -> OrderedSharedMemory:
        if not isinstance(self.shared, OrderedSharedMemory):
            raise EmulationError("unknown instruction in a kernel that has no mbarrier")
        return self.shared

    def select(self, guard: str | None) -> bool:
        """Apply an instruction's guard predicate, and return whether any thread passes it.

        `active` is then a mask of the threads that run the instruction, or None if all do.
        `chosen` is an index that selects those threads from a register.
        """
        if guard is None:
            self.active, self.chosen, self._others_matter = self._unguarded
            return True
        acting = self.here & self.get(guard, "pred")
        self.active, self.chosen, self._others_matter = self._selection(acting)
        return bool(acting.any())

    def _selection(self, threads: Mask) -> tuple[Mask | None, Integers | slice, bool]:
        if threads.all():
            return None, slice(None), False
        return threads, np.flatnonzero(threads), not (threads | self.ended).all()

    def require_whole(self, size: int) -> None:
        if self.instruction.guard and self.active is not None and not _unanimous(self.active, size):
            raise EmulationError("threads diverge")

    def require_uniform(self, operand: str, size: int) -> None:
        values, groups = self.get(operand, "u32")[self.chosen], np.arange(self.threads) // size
        if (np.diff(values) != 0)[np.diff(groups[self.chosen]) == 0].any():
            raise EmulationError(f"threads give different values of {operand}")

    def require_all_lanes(self, members: str) -> None:
        self.require_whole(WARP)
        if (self.get(members, "s32")[self.chosen] != -1).any():
            raise EmulationError("unknown instruction: it names part of a warp")

    def get(self, operand: str, kind: str) -> Array:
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

    def value(self, operand: str, thread: int) -> int:
        """Return one thread's value of an operand, as a signed 32-bit integer."""
        return int(self.get(operand, "s32")[thread])

    def shared_address(self, address: Address, thread: int) -> int:
        return self.value(address.base, thread) + address.offset

    def get_all(self, operands: Sequence[str], kind: str) -> Array:
        """Return the operands' values, with one row per thread and one column per operand."""
        return np.stack([self.get(x, kind) for x in operands], axis=1)

    def get_chosen(self, operands: Sequence[str], kind: str) -> Array:
        """Return the rows of `get_all` that belong to the active threads."""
        return np.stack([self.get(x, kind)[self.chosen] for x in operands], axis=1)

    def set(self, name: str, value: Array) -> None:
        if name == "_":
            return
        size = self._declared(name).itemsize
        # A load or cvt may write to a wider register. A signed value is then sign-extended.
        if value.itemsize != size:
            value = value.astype(f"{value.dtype.kind}{size}")
        if self._others_matter and self.active is not None:
            old = self.registers[name] if name in self.registers else self._unwritten(name)
            value = np.where(self.active, value, old.view(value.dtype))
        self.registers[name] = value

    def set_all(self, names: Sequence[str], values: Array) -> None:
        for name, column in zip(names, np.ascontiguousarray(values.T), strict=True):
            self.set(name, column)

    def set_chosen(self, names: Sequence[str], values: Array) -> None:
        if self.active is None:
            return self.set_all(names, values)
        for name, column in zip(names, values.T, strict=True):
            spread = np.empty(self.threads, values.dtype)
            spread[self.chosen] = column
            self.set(name, spread)

    def _declared(self, name: str) -> np.dtype[np.generic]:
        types = self.register_types
        kind = types.get(name) or types.get(name.rstrip("0123456789"))
        if kind is None:
            raise EmulationError(f"unknown register {name}")
        return DTYPES[kind]

    def _unwritten(self, name: str) -> Array:
        dtype = self._declared(name)
        if dtype.kind == "b":
            return np.ones(self.threads, bool)
        return np.full(self.threads * dtype.itemsize, POISON, "u1").view(dtype)


def _unanimous(threads: Mask, size: int) -> bool:
    rows = threads.reshape(-1, size)
    return bool((rows == rows[:, :1]).all())


@functools.lru_cache(maxsize=4096)
def _literal(text: str, kind: str, threads: int) -> Array:
    dtype = DTYPES[kind]
    bits = int(text[2:], 16) if text[:2] == "0f" else int(text.rstrip("U"), 0)
    if kind == "pred":
        return np.full(threads, bits != 0)
    return np.full(threads, bits % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)
