"""Score elements that tiles compute, beside those that causal self-attention needs."""

from varattn.backends.triton.tiles import Tile, Tiles

# flash-attn 2's causal tiles on an A100 or H100, by head size: (forward, backward).
_FLASH = {
    64: (Tile(128, 128, 4, 1), Tile(128, 128, 8, 1)),
    128: (Tile(128, 64, 4, 1), Tile(64, 128, 8, 1)),
}


def useful_scores(length: int, group: int) -> int:
    return group * length * (length + 1) // 2


def scores_by_rows(length: int, group: int, tile: Tile) -> int:
    """Each tile of rows walks the keys up to its last token."""
    rows = length * group
    ends = (min(first + tile.rows, rows) for first in range(0, rows, tile.rows))
    return sum(_whole(_whole(end, group) // group, tile.keys) for end in ends) * tile.rows


def scores_by_keys(length: int, group: int, tile: Tile) -> int:
    """Each tile of keys walks the rows from its first token on."""
    starts = range(0, length, tile.keys)
    return sum(_whole((length - start) * group, tile.rows) for start in starts) * tile.keys


def our_products(length: int, group: int, tiles: Tiles) -> tuple[int, int]:
    """Score elements times products, forward and backward. The least products are 2 and 5."""
    dkv = (3 + tiles.dkv.launches) * scores_by_keys(length, group, tiles.dkv)
    dq = 3 * scores_by_rows(length, group, tiles.dq)
    return 2 * scores_by_rows(length, group, tiles.forward), dq + dkv


def flash_products(length: int, group: int, head_size: int) -> tuple[int, int]:
    """The same for flash-attn 2, whose tiles hold one head and whose backward is one pass."""
    forward, backward = _FLASH[head_size]
    scores = scores_by_rows(length, 1, forward), scores_by_keys(length, 1, backward)
    return 2 * group * scores[0], 5 * group * scores[1]


def _whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit
