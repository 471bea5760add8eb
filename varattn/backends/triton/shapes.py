"""The shape class: all that a compiled kernel depends on. No length is a part of it."""

import functools
from typing import NamedTuple

import torch

from varattn.backends import decoding
from varattn.backends.triton.tiles import Tile, TileClass, Tiles, choose, without_wgmma


class CacheClass(NamedTuple):
    table_dtype: torch.dtype
    slots_dtype: torch.dtype | None
    one_page: bool


class ShapeClass(NamedTuple):
    arch: str
    dtype: torch.dtype
    tf32: bool
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    index_dtypes: tuple[torch.dtype, ...]  # of the boundaries and `seqused` in a Pack
    parents_dtype: torch.dtype | None
    bidirectional: bool
    cache: CacheClass | None
    windowed: bool  # the window has a left side
    slopes_stride: int | None  # None without ALiBi
    softcap: bool
    sinks: bool
    dropout: bool
    dlse: bool  # the LSE has a gradient
    far_apart: bool  # offsets within a tile need 64 bits
    over_2gb: bool  # some tensor spans that much. Only AMD's code depends on it.


def tile_class(shape: ShapeClass, length: str) -> TileClass:
    precision = "half" if shape.dtype != torch.float32 else "tf32" if shape.tf32 else "float32"
    size = min(power_of_two(max(shape.head_size, shape.value_size, 64)), 512)
    return TileClass(shape.arch, precision, size, length)


@functools.cache
def tiles_for(shape: ShapeClass, length: str) -> Tiles:
    """The table's tiles, adjusted for what the table leaves out."""
    tiles = choose(tile_class(shape, length))
    if shape.slopes_stride is not None or shape.softcap or shape.dropout:  # they need registers
        tiles = Tiles(*(tile._replace(registers=0) for tile in tiles))
    return made_safe(shape, tiles)


def made_safe(shape: ShapeClass, tiles: Tiles) -> Tiles:
    loads_may_block = shape.tf32 or shape.head_size % 8 or shape.value_size % 8 or shape.cache
    loads_may_block = loads_may_block or any(tile.part for tile in tiles)
    return without_wgmma(tiles) if shape.arch == "sm_90" and loads_may_block else tiles


def decode_tile(shape: ShapeClass) -> Tile:
    """A stage of its pipeline holds up to 32 KB of keys and values."""
    size = power_of_two(max(shape.head_size, shape.value_size, 128))
    stages = 3 if shape.arch.startswith("sm_") else 1
    if size > 256:  # in one part, so that each cached byte is loaded once
        return Tile(decoding.TILE_ROWS, 64 // shape.dtype.itemsize, 4, stages, 128, part=512)
    return Tile(decoding.TILE_ROWS, 2**14 // (size * shape.dtype.itemsize), 4, stages)


def power_of_two(size: int) -> int:
    """The least that holds `size`, and at least the 16 that a product needs."""
    return max(16, 1 << (size - 1).bit_length())
