"""Instructions that touch memory. Every access is checked for bounds and alignment, and counted."""

import numpy as np

from tests.gpusim.ptx.block import DTYPES, POISON, WARP, EmulationError, handles

_BANKS, _WORD = 32, 4


def _addresses(block, address, kind):
    return block.get(address.base, kind).astype("i8") + address.offset


def _require_aligned(addresses, width, what):
    if (addresses % width).any():
        raise EmulationError(f"misaligned {width}-byte {what}")


def _global_bytes(block, addresses, width, kind):
    """The memory, and a (threads, width) index into it."""
    _require_aligned(addresses, width, f"global {kind}")
    footprint = block.bounds.check(addresses, width, kind)
    block.counts[kind] += addresses.size * width
    return footprint.bytes, (addresses - footprint.start)[:, None] + np.arange(width)


def shared_index(block, addresses, width):
    """An index into shared memory, with one more axis for each address's bytes."""
    _require_aligned(addresses, width, "shared access")
    if addresses.min() < 0 or addresses.max() + width > len(block.shared):
        raise IndexError(f"out-of-bounds shared access of {width} bytes")
    return addresses[..., None] + np.arange(width)


def _count_conflicts(block, addresses, width, active=None):
    """Shared memory serves 128 bytes a cycle, to as many lanes as ask for that much together.

    Lanes that want different words from one bank take turns. Each extra turn is a conflict.
    """
    width = max(width, _WORD)
    slots = _BANKS * _WORD // width
    units = addresses // width if active is None else np.where(active, addresses // width, -1)
    units = np.sort(units.reshape(-1, slots), axis=1)
    distinct = np.diff(units, axis=1, prepend=-1) != 0
    cells = (np.arange(len(units))[:, None] * slots + units % slots)[distinct]
    turns = np.bincount(cells, minlength=units.size).reshape(-1, slots).max(axis=1)
    block.counts["shared_accesses"] += int(np.count_nonzero(turns))
    block.counts["bank_conflicts"] += int(turns.sum() - np.count_nonzero(turns))


def _locate(block, space, address, width, kind):
    """The active threads, the memory, and those threads' bytes in it."""
    threads = slice(None) if block.active is None else block.active
    if space == "global":
        addresses = _addresses(block, address, "u64")[threads]
        return threads, *_global_bytes(block, addresses, width, kind)
    addresses = _addresses(block, address, "u32")
    index = shared_index(block, addresses[threads], width)
    _count_conflicts(block, addresses, width, block.active)
    return threads, block.shared, index


def _listed(operand):
    return operand if isinstance(operand, tuple) else (operand,)


@handles("ld", "param|global|shared|v[248]")
def load(block, instruction, results, address):
    space, results, dtype = instruction.modifiers[0], _listed(results), DTYPES[instruction.types[0]]
    if space == "param":
        bits = block.parameters[address.base] % 2**64 >> 8 * address.offset
        value = np.full(block.threads, bits, "u8").astype(f"u{dtype.itemsize}")
        return block.set(*results, value.view(dtype))
    threads, memory, index = _locate(block, space, address, len(results) * dtype.itemsize, "load")
    values = np.zeros((block.threads, len(results)), dtype)
    values[threads] = memory[index].view(dtype)
    block.set_all(results, values)


@handles("st", "global|shared|v[248]")
def store(block, instruction, address, sources):
    values = block.get_all(_listed(sources), instruction.types[0]).view("u1")
    space = instruction.modifiers[0]
    threads, memory, index = _locate(block, space, address, values.shape[1], "store")
    memory[index] = values[threads]


@handles("cp", "async|c[ag]|shared|global|commit_group|wait_group")
def copy_async(block, instruction, *operands):
    """The data lands only at the wait, so a read that comes too soon finds poison."""
    if "commit_group" in instruction.modifiers:
        return block.copy_groups.append([])
    if "wait_group" in instruction.modifiers:
        while len(block.copy_groups) - 1 > int(operands[0], 0):
            for index, data in block.copy_groups.pop(0):
                block.shared[index] = data
        return

    target, source, width, *given = operands
    width = int(width, 0)
    threads, _, index = _locate(block, "shared", target, width, "store")
    sizes = block.get(given[0], "u32")[threads] if given else np.full(len(index), width)
    if ((sizes != 0) & (sizes != width)).any():
        raise EmulationError("unknown instruction: a partial copy")
    data, reading = np.zeros(index.shape, "u1"), sizes != 0  # the others fill with zeros
    if reading.any():
        addresses = _addresses(block, source, "u64")[threads][reading]
        memory, source_index = _global_bytes(block, addresses, width, "load")
        data[reading] = memory[source_index]
    block.shared[index] = POISON
    block.copy_groups[-1].append((index, data))


@handles("ldmatrix stmatrix", "sync|aligned|m8n8|x[124]|trans|shared")
def move_matrices(block, instruction, first, second):
    """Lanes 8m to 8m + 7 give the addresses of matrix m's rows. Lane l then holds, in register m,
    elements 2 (l % 4) and the next of row l // 4: of the matrix, or with `trans` its transpose."""
    block.require_all_threads()
    loading = instruction.name == "ldmatrix"
    registers, address = (first, second) if loading else (second, first)
    rows = _addresses(block, address, "u32").reshape(-1, WARP // 8, 8)[:, : len(registers)]
    elements = shared_index(block, rows, 16)[..., ::2] // 2  # (warp, matrix, row, column)
    _count_conflicts(block, rows, 16)
    if "trans" in instruction.modifiers:
        elements = elements.swapaxes(2, 3)
    pairs = elements.reshape(-1, len(registers), WARP, 2).swapaxes(1, 2).reshape(block.threads, -1)
    halves = block.shared[: len(block.shared) // 2 * 2].view("u2")
    if loading:
        block.set_all(registers, halves[pairs].view("u4"))
    else:
        halves[pairs] = block.get_all(registers, "b32").view("u2")


@handles("bar barrier fence", "sync|warp|aligned|proxy|async|shared")
def synchronise(block, instruction, *operands):
    """The threads are in step already."""
    block.require_all_threads()
