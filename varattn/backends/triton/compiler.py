"""Compiles the kernels of a shape class, all at once, and keeps them ready to launch.

Triton specialises a kernel on its arguments: on whether an integer is 1 or a multiple of 16, and
on a pointer's alignment. A real pack could then start a compile at any step of training. So each
kernel is compiled here for example arguments that promise only what every call will keep.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from varattn import internals
from varattn.backends.call import LENGTH_CLASSES
from varattn.backends.gpu import MOST_BLOCKS
from varattn.backends.triton.card import Card
from varattn.backends.triton.kernels import backward, decode, forward
from varattn.backends.triton.kernels.arguments import Cache, Columns, Pack, Rows, Scoring, Variant
from varattn.backends.triton.shapes import ShapeClass, decode_tile, power_of_two, tiles_for
from varattn.backends.triton.tiles import Tile, smaller

_INT32, _INT64, _FLOAT = 3, 2**31 + 3, 1.0  # values that Triton does not specialise on
ABSENT = Rows(None, _INT32, _INT32)  # a gradient that the dK/dV kernel is not to compute


class Kernel(NamedTuple):
    launch: Callable[..., None]  # (grid, stream, arguments)
    variant: Variant  # the last of those arguments
    tile: Tile
    parts: int  # `variant.parts`, kept here because a launch has no time to call a property
    most_programs: int


@dataclasses.dataclass
class _Pointer:
    """Stands for a tensor, with the three members that Triton reads."""

    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes
    over_2gb: bool = False

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return 2**31 if self.over_2gb else 0


@functools.cache
def compile_ahead(card: Card, shape: ShapeClass, for_backward: bool) -> None:
    """Compile every kernel that a pack of any lengths could need for one pass."""
    for length in LENGTH_CLASSES:
        tiles = tiles_for(shape, length)
        if for_backward:
            dq_kernel(card, shape, tiles.dq)
            dkv_kernels(card, shape, tiles.dkv)
            reduce_kernel(card, shape)
        else:
            forward_kernel(card, shape, tiles.forward)


@functools.cache
def forward_kernel(card: Card, shape: ShapeClass, tile: Tile) -> Kernel:
    out, stats = _rows(shape, shape.value_size), _floats(shape)
    own = (out, stats, stats, _cache(shape), _INT32, _Pointer(torch.int64))
    return _fitted(card, forward.varattn_fwd, shape, tile, shape.value_size, *own)


@functools.cache
def decode_kernels(card: Card, shape: ShapeClass) -> tuple[Kernel, Kernel]:
    """The kernel that takes the splits, and the one that merges them."""
    out, stats, tile = _rows(shape, shape.value_size), _floats(shape), decode_tile(shape)
    own = (Rows(stats, _INT32, _INT32), _cache(shape), _INT32)
    merging, size = tile._replace(stages=1), shape.value_size
    return (
        _fitted(card, decode.varattn_decode, shape, tile, size, *own),
        _fitted(card, decode.varattn_merge, shape, merging, size, out, stats, stats, *own),
    )


@functools.cache
def dq_kernel(card: Card, shape: ShapeClass, tile: Tile) -> Kernel:
    out, dq, stats = _rows(shape, shape.value_size), _rows(shape, shape.head_size), _floats(shape)
    dout, dlse = out, _floats(shape, aligned=False) if shape.dlse else None
    own = (dout, stats, stats, out, dlse, dq)
    return _fitted(card, backward.varattn_bwd_dq, shape, tile, shape.head_size, *own)


@functools.cache
def dkv_kernels(card: Card, shape: ShapeClass, tile: Tile) -> list[tuple[Kernel, bool, bool]]:
    """Each kernel, and whether it computes dK and dV. A tile may ask for a launch for each."""
    dk, dv, stats = _rows(shape, shape.head_size), _rows(shape, shape.value_size), _floats(shape)
    dout, workspace, kernels = dv, Rows(stats, _INT32, _INT32), []
    for has_dk, has_dv in [(True, True)] if tile.launches == 1 else [(False, True), (True, False)]:
        grads = (dk if has_dk else ABSENT, dv if has_dv else ABSENT)
        own = (dout, stats, stats, *grads, workspace, workspace, _INT32)
        size = max(has_dk * shape.head_size, has_dv * shape.value_size)
        kernel = _fitted(card, backward.varattn_bwd_dkv, shape, tile, size, *own)
        kernels.append((kernel, has_dk, has_dv))
    return kernels


@functools.cache
def reduce_kernel(card: Card, shape: ShapeClass) -> tuple[Callable[..., None], tuple[int, ...]]:
    """Its launcher and its constants: the width of dK, that of dV, and a program's columns."""
    widths = shape.kv_heads * shape.head_size, shape.kv_heads * shape.value_size
    constants = (*widths, min(power_of_two(max(widths)), 1024))
    workspace, grad = _Pointer(torch.float32), _Pointer(shape.dtype)  # only small packs are split
    examples = (workspace, workspace, grad, grad, _INT32, *constants)
    return _compile(backward.varattn_reduce_splits, examples), constants


def _fitted(
    card: Card, function: Any, shape: ShapeClass, tile: Tile, size: int, *own: Any
) -> Kernel:
    """The kernel with this tile, or the next smaller that fits. Its results have `size` columns."""
    parts = -(-size // (tile.part or size))
    while True:
        variant = _variant(card, shape, tile, parts)
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        if tile.registers:
            options["maxnreg"] = tile.registers
        try:
            launch = _compile(function, (*_common_examples(shape), *own, variant), **options)
            # CUDA limits a grid's blocks, and HIP its threads.
            most = MOST_BLOCKS if card.is_nvidia else (2**32 - 1) // (64 * tile.warps)
            return Kernel(launch, variant, tile, parts, min(most, MOST_BLOCKS // parts))
        except triton.OutOfResources:
            if (next_tile := smaller(tile)) is None:
                raise
            tile = next_tile


def _compile(function: Any, examples: tuple[Any, ...], **options: int) -> Callable[..., None]:
    compiled = function.warmup(*examples, grid=(1,), enable_fp_fusion=True, **options)
    return internals.triton_launcher(compiled)


def _common_examples(shape: ShapeClass) -> tuple[Any, ...]:
    """The arguments that the three attention kernels start with."""
    qk, v = _rows(shape, shape.head_size), _rows(shape, shape.value_size)
    cu_q, cu_k, used_q, used_k = (_Pointer(x, False, shape.over_2gb) for x in shape.index_dtypes)
    scoring = Scoring(
        scale=_FLOAT,
        softcap=_FLOAT if shape.softcap else None,
        slopes=None if shape.slopes_stride is None else _floats(shape),
        sinks=_floats(shape) if shape.sinks else None,
        seed=_Pointer(torch.int64, aligned=False) if shape.dropout else None,
        drop_below=_INT32 if shape.dropout else None,
        kept_scale=_FLOAT if shape.dropout else None,
    )
    parents = shape.parents_dtype and _Pointer(shape.parents_dtype, False, shape.over_2gb)
    bidirectional = _Pointer(torch.bool, False, shape.over_2gb) if shape.bidirectional else None
    pack = Pack(cu_q, cu_k, used_q, used_k, _INT32, _INT32, parents, bidirectional)
    return qk, qk, v, pack, scoring, *[_INT32] * 5


def _rows(shape: ShapeClass, size: int) -> Rows:
    """Where rows are whole 16-byte units, the launcher copies a tensor that is not aligned."""
    aligned, stride = size * shape.dtype.itemsize % 16 == 0, _INT64 if shape.far_apart else _INT32
    return Rows(_Pointer(shape.dtype, aligned, shape.over_2gb), stride, stride)


def _cache(shape: ShapeClass) -> Cache | None:
    if shape.cache is None:
        return None
    table, slots = (x and _Pointer(x, False, shape.over_2gb) for x in shape.cache[:2])
    return Cache(table, slots, _INT32, _INT32, _INT32, _INT64, _INT64)


def _floats(shape: ShapeClass, aligned: bool = True) -> _Pointer:
    return _Pointer(torch.float32, aligned, shape.over_2gb)


def _variant(card: Card, shape: ShapeClass, tile: Tile, parts: int) -> Variant:
    # Triton 3.6 passes a nested tuple on to a helper only if it is marked as a constant.
    qk, vo = (
        tl.constexpr(_columns(size, tile, parts, shape.far_apart))
        for size in (shape.head_size, shape.value_size)
    )
    return Variant(
        group=shape.heads // shape.kv_heads,
        kv_heads=shape.kv_heads,
        windowed=shape.windowed,
        forest=shape.parents_dtype is not None or shape.bidirectional,
        cached=shape.cache is not None,
        one_page=shape.cache is not None and shape.cache.one_page,
        slopes_stride=shape.slopes_stride or 0,
        tf32=shape.tf32,
        rdna3=card.arch.startswith("gfx11"),
        stats_together=card.is_nvidia and 4 * tile.rows >= 32 * tile.warps,
        block_m=tile.rows,
        block_n=tile.keys,
        parts=parts,
        qk=qk,
        vo=vo,
    )


def _columns(size: int, tile: Tile, parts: int, far_apart: bool) -> Columns:
    widths = _chunk_widths(-(-size // parts), tile.chunk)
    streamed = tile.part and min(tile.chunk, power_of_two(size))
    return Columns(size, widths, far_apart, parts, sum(widths), streamed)


def _chunk_widths(size: int, widest: int) -> tuple[int, ...]:
    """Chunks that waste little: 96 is 64 + 32, and 192 is 128 + 64."""
    width = min(power_of_two(size), widest)
    if 32 < size <= width * 3 // 4:
        width //= 2
    whole = (size - 1) // width
    return *[width] * whole, power_of_two(size - whole * width)
