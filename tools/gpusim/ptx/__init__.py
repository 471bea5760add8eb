"""A PTX emulator. It runs a batch of blocks at a time, on NumPy arrays with one element a thread.

It gives results and counts, not times, and cannot see a bug in ptxas. It stops on any instruction
or modifier that it does not know, on a deadlock, and on a race between warps in shared memory.
"""

import functools

import numpy as np

from tools.gpusim.ptx import arithmetic, matrix, transfers  # noqa: F401  (they add instructions)
from tools.gpusim.ptx.batch import Batch
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import parse
from tools.gpusim.ptx.schedule import Schedule
from tools.gpusim.ptx.shared import SharedMemory

_BATCH_THREADS = 4096  # more would waste time on the blocks that finish early

parsed = functools.lru_cache(maxsize=16)(parse)


def run_grid(
    ptx, grid, threads, shared_bytes, parameters, bounds, counts, blocks=None, twin_writes=False
):
    """`parameters` are the bytes of the kernel's arguments. `counts` is a Counter to add to.

    `shared_bytes` is the dynamic shared memory. `blocks` picks some by their numbers in the grid.
    """
    program = parsed(ptx)
    sizes = [len(x) for x in parameters]
    if sizes != list(program.parameters.values()):
        raise EmulationError(f"arguments of {sizes} bytes for {program.parameters}")
    blocks = np.arange(np.prod(grid)) if blocks is None else np.array(blocks)
    step = _BATCH_THREADS // threads
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), step):
            some = blocks[first : first + step]
            shared = SharedMemory(len(some), program.shared_bytes + shared_bytes, twin_writes)
            batch = Batch(program, some, grid, threads, shared, parameters, bounds, counts)
            Schedule(program, batch).run()
