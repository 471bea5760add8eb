"""`varattn bench --tiles`: the fastest tiles on the card at hand, starting from the table's."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from varattn.backends.call import Gradients, Outputs, Upstream
from varattn.backends.triton.launch import Backward, Forward
from varattn.backends.triton.shapes import tile_class
from varattn.backends.triton.tiles import Tile, Tiles
from varattn.cli.bench.measure import median_seconds
from varattn.cli.bench.peers import Unavailable
from varattn.cli.bench.problem import Problem
from varattn.cli.bench.race import why_failed

_WORTH_IT = 0.98  # a smaller gain is noise


def tune(problem: Problem, seconds_each: float, log: Callable[[str], None]) -> str | None:
    """The winners as a row of the tile table; None if a kernel gave no right result."""
    start = Forward(problem.call())
    winners = []
    for kernel, tile in zip(Tiles._fields, start.tiles, strict=True):
        job = functools.partial(_checked_job, problem, start.tiles, kernel)
        winners.append(_climb(kernel, tile, job, problem, seconds_each, log))
    if None in winners:
        return None
    arch, precision, size, length = tile_class(start.shape, start.length)
    tiles = ", ".join(_written(tile) for tile in winners if tile)
    return f'("{arch}", "{precision}", {size}, "{length}"): ({tiles}),'


def neighbours(tile: Tile) -> Iterator[Tile]:
    """One change at a time, but for a side that changes along with the warps."""
    rows, keys, warps, stages, chunk, _, registers = tile
    changes = [{"stages": stages + 1}, {"stages": stages - 1}]
    changes += [{"chunk": width} for width in (32, 64, 256) if width != chunk]
    if not torch.version.hip:  # room for four blocks of four warps, for three, and no limit
        changes += [{"registers": most} for most in (128, 168, 0) if most != registers]
    for factor in (2, 0.5):
        more = {"rows": int(rows * factor)}, {"keys": int(keys * factor)}
        with_warps = {"warps": int(warps * factor)}
        changes += [*more, with_warps, *(change | with_warps for change in more)]
    for change in changes:
        other = tile._replace(**change)
        sides = (other.rows, other.keys)
        if (
            min(sides) >= 16
            and max(sides) <= 128
            and other.warps in (4, 8)
            and 1 <= other.stages <= 4
        ):
            yield other


def _climb(
    kernel: str,
    first: Tile,
    job_for: Callable[[Tile], Callable[[], object]],
    problem: Problem,
    seconds_each: float,
    log: Callable[[str], None],
) -> Tile | None:
    """Race a tile against its untried neighbours, and move to the winner, until it stays."""
    best, tried = first, set()
    while True:
        jobs = {}
        for tile in (best, *(x for x in neighbours(best) if x not in tried)):
            tried.add(tile)
            try:
                jobs[tile] = job_for(tile)
            except Exception as error:  # the compiler may refuse a tile in any way
                log(f"{kernel} {_written(tile)}: not timed: {why_failed(error)}")
        if not jobs:
            return None
        seconds = median_seconds(jobs, problem.shape.device, seconds_each)
        for tile, time in seconds.items():
            log(f"{kernel} {_written(tile)}: {time * 1e3:.3f} ms")
        winner = min(seconds, key=seconds.__getitem__)
        if seconds[winner] >= _WORTH_IT * seconds.get(best, math.inf):
            return best
        best = winner


def _checked_job(problem: Problem, tiles: Tiles, kernel: str, tile: Tile) -> Callable[[], object]:
    """Run both passes with this tile in one kernel, check them, and return that kernel's launch."""
    call, tiles = problem.call(), tiles._replace(**{kernel: tile})
    outputs, grads = Outputs.empty(call), Gradients.empty(call)
    for result in (*outputs, *grads):
        result.fill_(math.nan)  # the allocator may hand back the last candidate's right answer
    upstream = Upstream(problem.dout, None, outputs.out, outputs.stats)
    forward, backward = Forward(call, tiles), Backward(call, upstream, tiles)
    dq, dkv = backward.dq_launches[0][0], backward.dkv_launches[-1][0]
    if getattr(Tiles(forward.kernel.tile, dq.tile, dkv.tile), kernel) != tile:
        raise Unavailable("it does not fit the card")
    forward.run(call, outputs)
    backward.run(call, upstream, grads)
    problem.check([outputs.out, grads.dq, grads.dk, grads.dv])
    if kernel == "forward":
        return functools.partial(forward.run, call, outputs)
    other_kernel = backward.dkv_launches if kernel == "dq" else backward.dq_launches
    other_kernel.clear()
    return functools.partial(backward.run, call, upstream, grads)


def _written(tile: Tile) -> str:
    """Without the defaults at its end."""
    return next(str(tile[:n]) for n in range(4, len(tile) + 1) if Tile(*tile[:n]) == tile)
