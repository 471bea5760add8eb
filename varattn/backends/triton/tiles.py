"""The choice of tiles: a pure function of the card and the problem."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkv: Tile


def choose(arch: str, head_block: int, element_size: int, typical_length: int) -> Tiles:
    if element_size == 4 or head_block > 128:
        return Tiles(Tile(64, 32, 8, 2), Tile(64, 32, 8, 1), Tile(16, 64, 8, 1))
    if head_block <= 64:
        return Tiles(Tile(128, 64, 4, 3), Tile(128, 32, 4, 3), Tile(32, 64, 4, 2))
    return Tiles(Tile(128, 64, 8, 3), Tile(128, 32, 8, 2), Tile(32, 64, 4, 2))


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
