"""Turns a call into kernel launches. It reads no device memory."""

import contextlib
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from varattn import dropout
from varattn.backends.triton.arguments import Columns, Pack, Rows, Scoring, Variant
from varattn.backends.triton.backward_kernels import add_parts, key_gradients, query_gradients
from varattn.backends.triton.card import Card, current_card, why_unusable
from varattn.backends.triton.forward_kernel import attend
from varattn.backends.triton.tiles import Tile, TileClass, Tiles, choose, length_class, smaller
from varattn.call import UNBOUNDED, Call, Gradients, Outputs, Upstream

_MAX_PARTS = 8  # of one key tile's rows
_ROWS_A_PART = 256  # fewer would not pay for the launch that adds the parts

# The tiles that turned out too large for a card, and the smaller ones to use instead.
_stepped_down: dict[tuple[Any, ...], Tile] = {}
_ABSENT = Rows(None, 0, 0, None)
_NO_SWITCH = contextlib.nullcontext()


def why_not(call: Call) -> str | None:
    with on_device_of(call.q):
        return why_unusable()


def forward(call: Call, outputs: Outputs) -> None:
    with on_device_of(call.q):
        Launcher(call).forward(outputs)


def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
    with on_device_of(call.q):
        launcher = Launcher(call)
        upstream = upstream._replace(dout=_rows(upstream.dout).data)  # at most one copy for both
        launcher.dq(upstream, grads)
        launcher.dkv(upstream, grads)


class Launcher:
    """The three kernels for one call. Each method returns the tile that it used."""

    def __init__(self, call: Call) -> None:
        q, k, v = call.q, call.k, call.v
        self.queries, heads, head_size = q.shape
        self.keys, self.kv_heads, value_size = v.shape
        self.group = heads // self.kv_heads
        self.sequences = call.cu_q.shape[0] - 1
        self.card = current_card()
        self.dtype = q.dtype

        dropping = call.seed is not None
        self.arguments = (
            _rows(q),
            _rows(k),
            _rows(v),
            Pack(_dense(call.cu_q), _dense(call.cu_k), _dense(call.used_q), _dense(call.used_k)),
            Scoring(
                call.scale,
                call.softcap or None,
                call.slopes,
                call.sinks,
                call.seed,
                dropout.threshold(call.dropout_p) if dropping else None,
                1 / (1 - call.dropout_p) if dropping else None,
            ),
            self.sequences,
            self.queries,
            self.keys,
            call.left,
            call.right,
        )
        precision = _float32_precision(self.card) if self.dtype == torch.float32 else "half"
        self.sizes = head_size, value_size
        self.variant = (
            self.group,
            self.kv_heads,
            call.left != UNBOUNDED,
            0 if call.slopes is None else call.slopes.stride(0),
            precision == "tf32",
        )
        self.tile_class = TileClass(
            self.card.arch,
            precision,
            _block(max(head_size, value_size, 64)),
            length_class(self.keys, self.sequences, call.longest_k, call.left + call.right),
        )
        self.tiles: Tiles = choose(self.tile_class)

    def forward(self, outputs: Outputs) -> Tile:
        out, lse, stats = outputs
        return self._launch(attend, self.tiles.forward, 1, _rows(out), lse, stats)

    def dq(self, upstream: Upstream, grads: Gradients) -> Tile:
        dout, dlse, out, stats = upstream
        arguments = (_rows(dout), stats, grads.delta, _rows(out), dlse, _rows(grads.dq))
        return self._launch(query_gradients, self.tiles.dq, 1, *arguments)

    def dkv(self, upstream: Upstream, grads: Gradients) -> Tile:
        """It reads the delta that `dq` wrote."""
        parts = self._parts()
        dk, dv = _room_for_parts(grads.dk, parts), _room_for_parts(grads.dv, parts)
        shared = (key_gradients, self.tiles.dkv, parts, _rows(upstream.dout), upstream.stats)
        if self.tiles.dkv.launches == 1:
            tile = self._launch(*shared, grads.delta, _rows(dk), _rows(dv))
        else:
            self._launch(*shared, grads.delta, _ABSENT, _rows(dv))
            tile = self._launch(*shared, grads.delta, _rows(dk), _ABSENT)
        if parts > 1:
            _add_parts(dk, grads.dk, parts)
            _add_parts(dv, grads.dv, parts)
        return tile

    def _parts(self) -> int:
        """How many programs share each key tile's rows, so that few keys still fill the chip."""
        if not self.keys or not self.sequences:
            return 1
        key_tiles = max(self.keys // self.tiles.dkv.keys, self.sequences) * self.kv_heads
        rows = self.queries * self.group // self.sequences
        return max(1, min(self.card.multiprocessors // key_tiles, rows // _ROWS_A_PART, _MAX_PARTS))

    def _launch(self, kernel: Any, wanted: Tile, parts: int, *arguments: Any) -> Tile:
        by_keys = kernel is key_gradients
        extent = self.keys if by_keys else self.queries * self.group
        problem = (kernel.fn, self.card, self.dtype, self.variant, self.sizes, wanted)
        tile = _stepped_down.get(problem, wanted)
        while extent:
            whole_tiles = extent // (tile.keys if by_keys else tile.rows)
            programs = (whole_tiles + self.sequences + 2) * self.kv_heads
            _check_grid(self.card, programs, tile)
            try:
                kernel[programs, parts](
                    *self.arguments,
                    *arguments,
                    _variant(self.variant, self.sizes, tile),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    enable_fp_fusion=True,
                )
                break
            except triton.OutOfResources:
                next_tile = smaller(tile)
                if next_tile is None:
                    raise
                tile = _stepped_down[problem] = next_tile
        return tile


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream."""
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        return torch.cuda.device(x.device)
    return _NO_SWITCH


@functools.cache
def _variant(
    fixed: tuple[int, int, bool, int, bool], sizes: tuple[int, int], tile: Tile
) -> Variant:
    head, value = (tl.constexpr(_columns(size, tile.chunk)) for size in sizes)
    return Variant(*fixed, tile.rows, tile.keys, head, value)


def _columns(size: int, widest: int) -> Columns:
    """Chunks that waste little: 96 is 64 + 32, and 192 is 128 + 64."""
    width = min(_block(size), widest)
    if 32 < size <= width * 3 // 4:
        width //= 2
    whole = (size - 1) // width
    return Columns(size, (*[width] * whole, _block(size - whole * width)))


def _check_grid(card: Card, programs: int, tile: Tile) -> None:
    # CUDA counts a grid in blocks, and HIP in threads.
    most = 2**31 - 1 if card.arch.startswith("sm_") else (2**32 - 1) // (64 * tile.warps)
    if programs > most:
        raise ValueError(
            f"the pack needs {programs} programs, (tiles + sequences) x key heads; on {card.arch} "
            f"it must need at most {most}. Split the pack"
        )


def _float32_precision(card: Card) -> str:
    has_tf32 = card.arch.startswith("sm_") or card.arch == "gfx942"
    return "tf32" if has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"


def _block(size: int) -> int:
    return 16 if size <= 16 else 1 << (size - 1).bit_length()


def _rows(x: Tensor) -> Rows:
    """Use a tensor in place, unless that would lose 16-byte loads that a copy would get."""
    token_stride, head_stride, stride = x.stride()
    size = x.itemsize
    misaligned = (x.data_ptr() | token_stride * size | head_stride * size) % 16
    if stride != 1 or (misaligned and x.shape[2] * size % 16 == 0):
        x = x.clone(memory_format=torch.contiguous_format)
        token_stride, head_stride, _ = x.stride()
    far_apart = (token_stride + 1) * 256 + head_stride * x.shape[1] >= 2**31
    return Rows(x, token_stride, head_stride, 1 if far_apart else None)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _room_for_parts(grad: Tensor, parts: int) -> Tensor:
    tokens, heads, size = grad.shape
    return grad if parts == 1 else grad.new_empty(tokens, parts * heads, size, dtype=torch.float32)


def _add_parts(parts: Tensor, total: Tensor, count: int) -> None:
    tokens, heads, size = total.shape
    width = heads * size
    block = min(_block(width), 1024)
    grid = (tokens * triton.cdiv(width, block),)
    add_parts[grid](parts, total, count, width, block, enable_fp_fusion=True)
