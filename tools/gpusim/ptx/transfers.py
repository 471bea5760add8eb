"""Instructions that touch memory. Every access is checked for bounds and alignment, and counted."""

import functools
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tools.gpusim.ptx.arrays import Bytes, Integers, Mask
from tools.gpusim.ptx.batch import DTYPES, WARP, Batch, Copies, handles
from tools.gpusim.ptx.errors import POISON, EmulationError
from tools.gpusim.ptx.parse import Address, Instruction, Vector
from tools.gpusim.ptx.shared import as_elements, bank_turns, require_aligned


def addresses_of(batch: Batch, address: Address, kind: str) -> Integers:
    return batch.get(address.base, kind).astype("i8") + address.offset


def global_elements(
    batch: Batch, addresses: Integers, width: int, kind: str
) -> tuple[NDArray[np.void], Integers]:
    """Check and count an access. Return its tensor as `width`-byte elements, and their indices."""
    require_aligned(addresses, width, f"global {kind}")
    footprint = batch.bounds.check(addresses, width, kind)
    assert footprint is not None  # there is always at least one address
    for name in (kind, f"{kind}s of {width} bytes"):
        batch.counts[name] += addresses.size * width
    return as_elements(footprint.bytes, width), addresses - footprint.start


def load_global(batch: Batch, addresses: Integers, width: int) -> Bytes:
    loaded = np.empty((addresses.size, width), "u1")
    for group in batch.bounds.by_tensor(addresses):
        memory, index = global_elements(batch, addresses[group], width, "load")
        loaded[group] = memory[index].view("u1").reshape(-1, width)
    return loaded


def store_global(batch: Batch, addresses: Integers, data: Bytes) -> None:
    memory, index = global_elements(batch, addresses, data.shape[1], "store")
    memory[index] = data.view(memory.dtype)[:, 0]


def shared_places(
    batch: Batch, address: Address, width: int, lanes: Mask | None = None
) -> Integers:
    """Return each thread's index into the batch's shared memory, and count the bank conflicts.

    The threads are those in the mask `lanes`, or by default the active ones.
    """
    lanes = batch.active if lanes is None else lanes
    threads = slice(None) if lanes is None else lanes
    addresses = addresses_of(batch, address, "u32")
    accesses, conflicts = bank_turns(addresses, width, lanes)
    batch.counts.update(shared_accesses=accesses, bank_conflicts=conflicts)
    batch.counts[f"{batch.instruction.name}_conflicts"] += conflicts
    return batch.shared.places(batch.block[threads], addresses[threads], width)


def _state_space(instruction: Instruction) -> str:
    if not instruction.modifiers or instruction.modifiers[0] not in ("param", "global", "shared"):
        raise EmulationError("unknown instruction: it has a generic address")
    return instruction.modifiers[0]


def _listed(operand: str | Vector) -> Vector:
    return operand if isinstance(operand, tuple) else (operand,)


@handles("ld", "param|global|nc|shared|v[248]")
def load(batch: Batch, instruction: Instruction, results: str | Vector, address: Address) -> None:
    space, results, dtype = (
        _state_space(instruction),
        _listed(results),
        DTYPES[instruction.types[0]],
    )
    width, threads = len(results) * dtype.itemsize, batch.chosen
    if space == "param":
        index = addresses_of(batch, address, "u32")[threads]
        data = as_elements(batch.parameters, width)[index].view("u1").reshape(-1, width)
    elif space == "global":
        data = load_global(batch, addresses_of(batch, address, "u64")[threads], width)
    else:
        places = shared_places(batch, address, width)
        data = batch.shared.read(places, width, batch.warp[threads], instruction)
    batch.set_chosen(results, data.view(dtype))


@handles("st", "global|shared|v[248]")
def store(batch: Batch, instruction: Instruction, address: Address, sources: str | Vector) -> None:
    data = batch.get_chosen(_listed(sources), instruction.types[0]).view("u1")
    width, threads = data.shape[1], batch.chosen
    if _state_space(instruction) == "shared":
        return batch.shared.write(shared_places(batch, address, width), data, batch.warp[threads])
    store_global(batch, addresses_of(batch, address, "u64")[threads], data)


@handles("cp", "async|c[ag]|shared|global|commit_group|wait_group|wait_all")
def copy_async(batch: Batch, instruction: Instruction, *operands: Any) -> None:
    """A copy writes twice: it writes poison when it starts, and its data when it is waited for."""
    if "commit_group" in instruction.modifiers:
        batch.committed[batch.chosen] += 1
    elif "wait_group" in instruction.modifiers:
        _land(batch, batch.committed - int(operands[0], 0))
    elif "wait_all" in instruction.modifiers:
        _land(batch, batch.committed + 1)
    else:
        _start_copies(batch, *operands)


def _start_copies(
    batch: Batch, target: Address, source: Address, copy_size: str, source_size: str | None = None
) -> None:
    width, threads = int(copy_size, 0), np.arange(batch.threads)[batch.chosen]
    sizes = batch.get(source_size or str(width), "u32")[threads]
    if ((sizes != 0) & (sizes != width)).any():
        raise EmulationError("unknown instruction: a partial copy")
    data, reading = np.zeros((len(threads), width), "u1"), sizes != 0  # a size of 0 gives zeros
    if reading.any():
        data[reading] = load_global(
            batch, addresses_of(batch, source, "u64")[threads[reading]], width
        )
    places = shared_places(batch, target, width)
    batch.shared.write(places, np.full_like(data, POISON), batch.warp[threads])
    batch.copies.append(Copies(threads, batch.committed[threads], places, data))


def _land(batch: Batch, groups: Integers) -> None:
    for copies in take_copies(batch, groups):
        batch.shared.write(copies.places, copies.data, batch.warp[copies.threads])


def take_copies(batch: Batch, groups: Integers) -> list[Copies]:
    """Remove and return the copies in each active thread's first `groups` commit groups."""
    groups = groups if batch.active is None else np.where(batch.active, groups, 0)
    under_way, batch.copies, taken = batch.copies, [], []
    for copies in under_way:
        due = copies.groups < groups[copies.threads]
        if due.any():
            taken.append(Copies._make(x[due] for x in copies))
        if not due.all():
            batch.copies.append(Copies._make(x[~due] for x in copies))
    return taken


@functools.cache
def _fragment_order(matrices: int, transposed: bool) -> Integers:
    """Return the index in memory of each element that a warp holds, lane by lane.

    Register m of lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of row l // 4 of matrix m, or of
    that matrix's transpose.
    """
    elements = np.arange(matrices * 64).reshape(matrices, 8, 8)
    elements = elements.swapaxes(1, 2) if transposed else elements
    return elements.reshape(matrices, WARP, 2).swapaxes(0, 1).flatten()


@handles("ldmatrix stmatrix", "sync|aligned|m8n8|x[124]|trans|shared", together=WARP)
def move_matrices(
    batch: Batch, instruction: Instruction, first: Vector | Address, second: Vector | Address
) -> None:
    """Lanes 8m to 8m + 7 give the addresses of matrix m's rows."""
    batch.require_whole(WARP)
    loading = instruction.name == "ldmatrix"
    operands = (first, second) if loading else (second, first)
    registers, address = cast(tuple[Vector, Address], operands)
    order = _fragment_order(len(registers), "trans" in instruction.modifiers)
    lanes = batch.lane < 8 * len(registers)
    lanes = lanes if batch.active is None else lanes & batch.active
    places, warps = shared_places(batch, address, 16, lanes), batch.warp[lanes]
    if loading:
        halves = (
            batch.shared.read(places, 16, warps, instruction).view("u2").reshape(-1, len(order))
        )
        batch.set_chosen(
            registers, halves.take(order, axis=1).view("u4").reshape(-1, len(registers))
        )
    else:
        halves = batch.get_chosen(registers, "b32").view("u2").reshape(-1, len(order))
        batch.shared.write(
            places, halves.take(order.argsort(), 1).view("u1").reshape(-1, 16), warps
        )
