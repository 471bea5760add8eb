"""Atomic operations on 32-bit integers. The active threads take their turns in order."""

from collections.abc import Callable

import numpy as np

from tools.gpusim.ptx.batch import Batch, handles
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import Address, Instruction
from tools.gpusim.ptx.transfers import addresses_of, global_elements, shared_places

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": lambda old, amount: (old + amount) % 2**32,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
}


@handles("atom.global atom.shared", "|".join(_OPERATIONS))
def atomic(batch: Batch, instruction: Instruction, result: str, address: Address, x: str) -> None:
    space, operation = instruction.modifiers
    if instruction.types != ("u32",):
        raise EmulationError("unknown instruction")
    if space == "shared":
        index = shared_places(batch, address, 4)
        batch.shared.read(index, 4, batch.warp[batch.chosen], instruction)  # to find a race
        words, index = batch.shared.bytes.view("u4"), index // 4
    else:
        addresses = addresses_of(batch, address, "u64")[batch.chosen]
        elements, index = global_elements(batch, addresses, 4, "atomic")
        words = elements.view("u4")
    before = np.empty((len(index), 1), "u4")
    for turn, (at, value) in enumerate(zip(index, batch.get(x, "u32")[batch.chosen], strict=True)):
        before[turn] = words[at]
        words[at] = _OPERATIONS[operation](int(words[at]), int(value))
    batch.set_chosen([result], before)
