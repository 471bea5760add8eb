"""A PTX emulator. It runs one block at a time, all its threads in step, on NumPy arrays.

It gives results and counts, not times, and cannot see a race or a bug in ptxas. It stops on any
instruction or modifier that it does not know, and on a branch that threads take differently.
"""

import functools
import itertools

import numpy as np

from tests.gpusim.ptx import arithmetic, matrix, transfers  # noqa: F401  (they add instructions)
from tests.gpusim.ptx.block import Block, EmulationError, handler_of
from tests.gpusim.ptx.parse import parse

_parse = functools.lru_cache(maxsize=16)(parse)


def run_grid(ptx, grid, threads, shared_bytes, parameters, bounds, counts):
    """`parameters` are the bits of the kernel's arguments. `counts` is a Counter to add to."""
    program = _parse(ptx)
    if len(parameters) != len(program.parameters):
        raise EmulationError(
            f"{len(parameters)} arguments for {len(program.parameters)} parameters"
        )
    named = dict(zip(program.parameters, parameters, strict=True))
    with np.errstate(all="ignore"):
        for index in itertools.product(*map(range, grid)):
            _run(program, Block(program, index, grid, threads, shared_bytes, named, bounds, counts))


def _run(program, block):
    place = 0
    while True:
        instruction = program.instructions[place]
        place += 1
        try:
            if not block.select(instruction.guard):
                continue
            if instruction.name not in ("bra", "ret"):
                handler_of(instruction)(block, instruction, *instruction.operands)
                continue
            block.require_all_threads()
        except (EmulationError, IndexError) as error:
            raise type(error)(f"{error}, in block {block.index} at `{instruction.text}`") from None
        if instruction.name == "ret":
            return
        place = program.labels[instruction.operands[0]]
