"""What stays the same from call to call of one layer, worked out once."""

import functools

import torch
import triton.language as tl

from varattn.backends.triton.card import Card
from varattn.backends.triton.kernels.arguments import Columns, Variant
from varattn.backends.triton.tiles import Tile, TileClass, Tiles, choose, smaller, without_wgmma


class Family:
    """The compiled kernels of all calls that differ only in their tensors' lengths and values."""

    def __init__(
        self,
        card: Card,
        dtype: torch.dtype,
        tf32: bool,
        heads: int,
        kv_heads: int,
        head_size: int,
        value_size: int,
        length: str,
        windowed: bool,
        slopes_stride: int,
        *features: bool,  # they change what fits, so each combination is a family of its own
    ) -> None:
        precision = "half" if dtype != torch.float32 else "tf32" if tf32 else "float32"
        size = power_of_two(max(head_size, value_size, 64))
        self.tile_class = TileClass(card.arch, precision, size, length)
        rdna3 = card.arch.startswith("gfx11")
        self._fixed = (heads // kv_heads, kv_heads, windowed, slopes_stride, tf32, rdna3)
        self._sizes = (head_size, value_size)
        self._nvidia = card.arch.startswith("sm_")
        self.tiles = choose(self.tile_class)
        if any(features):  # they need the registers
            self.tiles = Tiles(*(tile._replace(registers=0) for tile in self.tiles))
        if card.arch == "sm_90" and (tf32 or head_size % 8 or value_size % 8):
            self.tiles = without_wgmma(self.tiles)
        self._fitted: dict[tuple[object, Tile], tuple[Tile, Variant]] = {}

    def fitted(self, kernel: object, wanted: Tile) -> tuple[Tile, Variant]:
        """The tile to use in place of the one wanted, and its compile-time arguments."""
        return self._fitted.get((kernel, wanted)) or self._use(kernel, wanted, wanted)

    def step_down(self, kernel: object, wanted: Tile) -> bool:
        """Note that the fitted tile is too large for the card. False if there is none smaller."""
        tile = smaller(self.fitted(kernel, wanted)[0])
        if tile is not None:
            self._use(kernel, wanted, tile)
        return tile is not None

    def _use(self, kernel: object, wanted: Tile, tile: Tile) -> tuple[Tile, Variant]:
        # Triton 3.6 passes a nested tuple on to a helper only if it is marked as a constant.
        qk, vo = (tl.constexpr(_columns(size, tile.chunk)) for size in self._sizes)
        stats_together = self._nvidia and 4 * tile.rows >= 32 * tile.warps
        variant = Variant(*self._fixed, stats_together, tile.rows, tile.keys, qk, vo)
        self._fitted[kernel, wanted] = tile, variant
        return self._fitted[kernel, wanted]


family_of = functools.cache(Family)


def power_of_two(size: int) -> int:
    """The least that holds `size`, and at least the 16 that a product needs."""
    return max(16, 1 << (size - 1).bit_length())


def _columns(size: int, widest: int) -> Columns:
    """Chunks that waste little: 96 is 64 + 32, and 192 is 128 + 64."""
    width = min(power_of_two(size), widest)
    if 32 < size <= width * 3 // 4:
        width //= 2
    whole = (size - 1) // width
    return Columns(size, (*[width] * whole, power_of_two(size - whole * width)))
