"""The choice of tiles: a pure function of the card and the problem."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    chunk: int = 256


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkv: Tile


class TileClass(NamedTuple):
    arch: str
    bits: int
    head_size: int  # 64, 128 or 256: the least that holds both D and Dv
    long: bool


LONG = 768


def is_long(tokens: int, sequences: int, longest: int, window: int) -> bool:
    """Whether an average token is sure to be in a long sequence, and to see much of it."""
    by_mean = tokens >= LONG * max(sequences, 1)
    return window >= LONG // 2 and (by_mean or min(longest, tokens) ** 2 > LONG * tokens)


def choose(kind: TileClass) -> Tiles:
    element_size, head_block = kind.bits // 8, kind.head_size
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
