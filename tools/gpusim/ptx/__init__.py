"""A PTX emulator. It runs blocks in batches, on NumPy arrays with one element per thread.

It gives results and counts, not times, and cannot see a bug in ptxas. It stops on any instruction
or modifier that it does not know, on a deadlock, and on a race between warps in shared memory.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import arithmetic, matrix, transfers  # noqa: F401  (they add instructions)
from tools.gpusim.ptx.batch import Batch
from tools.gpusim.ptx.errors import EmulationError
from tools.gpusim.ptx.parse import parse
from tools.gpusim.ptx.schedule import Schedule
from tools.gpusim.ptx.shared import SharedMemory

_BATCH_THREADS = 4096  # more would waste time on the blocks that finish early

parsed = functools.lru_cache(maxsize=16)(parse)


def run_grid(
    ptx: str,
    grid: tuple[int, ...],
    threads: int,
    shared_bytes: int,
    parameters: Sequence[bytes],
    bounds: Bounds,
    counts: Counter[str],
    blocks: Sequence[int] | None = None,
    twin_writes: bool = False,
) -> None:
    """Run the kernel, and add its FLOPs, bytes and bank conflicts to `counts`.

    `parameters` holds the bytes of each kernel argument, and `shared_bytes` is the size of dynamic
    shared memory. If `blocks` is given, only the blocks with those linear indices run. With
    `twin_writes`, two warps that write the same value to shared memory do not count as a race.
    """
    program = parsed(ptx)
    sizes = [len(x) for x in parameters]
    if sizes != list(program.parameters.values()):
        raise EmulationError(f"arguments of {sizes} bytes for {program.parameters}")
    indices = np.arange(np.prod(grid)) if blocks is None else np.array(blocks)
    step = _BATCH_THREADS // threads
    with np.errstate(all="ignore"):
        for first in range(0, len(indices), step):
            some = indices[first : first + step]
            shared = SharedMemory(len(some), program.shared_bytes + shared_bytes, twin_writes)
            batch = Batch(program, some, grid, threads, shared, parameters, bounds, counts)
            Schedule(program, batch).run()
