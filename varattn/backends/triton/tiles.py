"""The choice of tiles: a pure function of the card and the problem."""

import functools
from typing import NamedTuple

from varattn.backends.triton.tile_table import SAME_AS, TABLE


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    # The most columns of a head in one product. With mma.sync, Triton gives each warp whole rows
    # only when an accumulator is at least as tall as it is wide; otherwise P goes through memory.
    chunk: int = 256
    launches: int = 1  # 2 computes dK and dV apart, where registers are too few for both
    registers: int = 0  # NVIDIA's limit for a thread, to fit one more block; 0 sets none
    part: int = 0  # the most columns of a result in one program; 0 for all. See `Columns`.


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkv: Tile


class TileClass(NamedTuple):
    """Calls of one class get the same tiles."""

    arch: str
    precision: str  # "half", "tf32" or "float32"
    head_size: int  # 64, 128 or 256: the least that holds both D and Dv; or else 512
    length: str  # "short" or "long"


@functools.cache
def choose(kind: TileClass) -> Tiles:
    keys = (
        (arch, kind.precision, kind.head_size, length)
        for arch in (kind.arch, SAME_AS.get(kind.arch, "any"), "any")
        for length in (kind.length, "any")
    )
    return Tiles(*(Tile(*numbers) for numbers in next(TABLE[key] for key in keys if key in TABLE)))


def without_wgmma(tiles: Tiles) -> Tiles:
    """Tiles too short for Hopper's 64-row product, so that Triton uses mma.sync.

    Triton stages the operands that it cannot load asynchronously through one shared buffer. For
    those, ptxas 12.8 can leave a wgmma's descriptor unset, and the result is then wrong.
    """
    forward, dq, dkv = (tile._replace(warps=4, registers=0) for tile in tiles)
    return Tiles(
        forward._replace(rows=min(forward.rows, 32)),
        dq._replace(rows=min(dq.rows, 32)),
        dkv._replace(rows=min(dkv.rows, 32), keys=min(dkv.keys, 32)),
    )


def smaller(tile: Tile) -> Tile | None:
    """The next tile to try when this one does not fit the card; None after the smallest."""
    if tile.stages > 2:
        return tile._replace(stages=tile.stages - 1)
    if tile.rows == tile.keys == 16:
        return tile._replace(stages=1) if tile.stages > 1 else None
    warps = min(tile.warps, 4)
    if tile.rows > tile.keys:
        return tile._replace(rows=tile.rows // 2, warps=warps)
    return tile._replace(keys=tile.keys // 2, warps=warps)
