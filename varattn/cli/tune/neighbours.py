"""The tiles worth trying next to a given one. Some will not fit the card, or not compile."""

from collections.abc import Iterator
from typing import Any

import torch

from varattn.backends import cuda, hopper, triton


def neighbours(kernel: str, tile: Any) -> list[Any]:
    """The likeliest gains come first."""
    changes: Any = {triton.Tile: _of_triton, cuda.Tile: _of_cuda, hopper.Tile: _of_hopper}
    found = (tile._replace(**change) for change in changes[type(tile)](kernel, tile))
    return [other for other in dict.fromkeys(found) if other != tile]


def _of_triton(kernel: str, tile: triton.Tile) -> Iterator[dict[str, int]]:
    """One change at a time, but for a side that changes along with the warps."""
    for factor in (2, 0.5):
        warps = {"warps": int(tile.warps * factor)} if tile.warps * factor in (4, 8) else {}
        for side in ("rows", "keys"):
            if 16 <= (size := int(getattr(tile, side) * factor)) <= 128:
                yield from ({side: size}, {side: size, **warps})
        yield warps
    yield from ({"stages": n} for n in (tile.stages - 1, tile.stages + 1) if 1 <= n <= 4)
    if not torch.version.hip:  # room for four blocks of four warps, for three, and no limit
        yield from ({"registers": most} for most in (128, 168, 0))
    yield from ({"part": n} for n in (256, 512) if tile.part)
    yield from ({"chunk": width} for width in (32, 64, 128 if tile.part else 256))


def _of_cuda(kernel: str, tile: cuda.Tile) -> Iterator[dict[str, int]]:
    yield from ({"step": n} for n in (tile.step * 2, tile.step // 2) if 16 <= n <= 64)
    yield from ({"warp_rows": n} for n in (16, 32) if kernel != "dkv")


def _of_hopper(kernel: str, tile: hopper.Tile) -> Iterator[dict[str, int]]:
    yield {"turns": not tile.turns}
    if kernel != "dkv":  # whose step is always one tile of queries, read from shared memory
        yield from ({"step": n} for n in (tile.step * 2, tile.step // 2) if 64 <= n <= 128)
        yield {"in_registers": not tile.in_registers}
    stages = (tile.item_stages + 1, tile.item_stages - 1)
    yield from ({"item_stages": n} for n in stages if 1 <= n <= 4)
