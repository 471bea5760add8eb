"""Turns a call into kernel launches. It reads no device memory."""

import contextlib
import functools
from typing import Any

import torch
import triton
from torch import Tensor

from varattn import dropout
from varattn.backends.triton import tiles
from varattn.backends.triton.arguments import Pack, Rows, Scoring, Variant
from varattn.backends.triton.backward_kernels import add_parts, key_gradients, query_gradients
from varattn.backends.triton.card import Card, current_card, why_unusable
from varattn.backends.triton.forward_kernel import attend
from varattn.backends.triton.tiles import Tile, Tiles
from varattn.call import UNBOUNDED, Call, Gradients, Outputs, Upstream

_MAX_PARTS = 8  # of one key tile's rows
_ROWS_A_PART = 256  # fewer would not pay for the launch that adds the parts

# The tiles that turned out too large for a card, and the smaller ones to use instead.
_stepped_down: dict[tuple[Any, ...], Tile] = {}


def why_not(call: Call) -> str | None:
    with _on_device(call.q):
        return why_unusable()


def forward(call: Call, outputs: Outputs) -> None:
    if not call.q.shape[0]:
        return
    with _on_device(call.q):
        launcher = _Launcher(call)
        out, lse, stats = outputs
        launcher.over_queries(attend, launcher.tiles.forward, _rows(out), lse, stats)


def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
    with _on_device(call.q):
        launcher = _Launcher(call)
        shared = (_rows(upstream.dout), upstream.stats, grads.delta)
        if call.q.shape[0]:
            own = (_rows(upstream.out), upstream.dlse, _rows(grads.dq))
            launcher.over_queries(query_gradients, launcher.tiles.dq, *shared, *own)
        if not call.k.shape[0]:
            return
        parts = launcher.parts()
        dk, dv = (_room_for_parts(grad, parts) for grad in (grads.dk, grads.dv))
        launcher.over_keys(key_gradients, launcher.tiles.dkv, parts, *shared, _rows(dk), _rows(dv))
        if parts > 1:
            _add_parts(dk, grads.dk, parts)
            _add_parts(dv, grads.dv, parts)


class _Launcher:
    """What the three kernels have in common for one call."""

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
        head_block, value_block = _block(head_size), _block(value_size)
        self.variant = (
            self.group,
            self.kv_heads,
            head_size,
            value_size,
            head_block,
            value_block,
            call.left != UNBOUNDED,
            0 if call.slopes is None else call.slopes.stride(0),
            self.dtype == torch.float32 and _tf32_allowed(self.card),
        )
        self.tiles: Tiles = tiles.choose(
            self.card.arch,
            max(head_block, value_block),
            q.element_size(),
            _typical_length(self.keys, self.sequences, call.longest_k),
        )

    def over_queries(self, kernel: Any, tile: Tile, *arguments: Any) -> None:
        self._launch(kernel, tile, False, 1, arguments)

    def over_keys(self, kernel: Any, tile: Tile, parts: int, *arguments: Any) -> None:
        self._launch(kernel, tile, True, parts, arguments)

    def parts(self) -> int:
        """How many programs share each key tile's rows, so that few keys still fill the chip."""
        key_tiles = max(self.keys // self.tiles.dkv.keys, self.sequences, 1) * self.kv_heads
        rows = self.queries * self.group // max(self.sequences, 1)
        return max(1, min(self.card.multiprocessors // key_tiles, rows // _ROWS_A_PART, _MAX_PARTS))

    def _launch(
        self, kernel: Any, wanted: Tile, by_keys: bool, parts: int, arguments: tuple[Any, ...]
    ) -> None:
        problem = (kernel.fn, self.card, self.dtype, self.variant, wanted)
        tile = _stepped_down.get(problem, wanted)
        while True:
            whole = self.keys // tile.keys if by_keys else self.queries * self.group // tile.rows
            programs = (whole + self.sequences + 2) * self.kv_heads
            _check_grid(self.card, programs, tile)
            try:
                kernel[programs, parts](
                    *self.arguments,
                    *arguments,
                    Variant(*self.variant, tile.rows, tile.keys),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    enable_fp_fusion=True,
                )
                return
            except triton.OutOfResources:
                smaller = tiles.smaller(tile)
                if smaller is None:
                    raise
                tile = _stepped_down[problem] = smaller


def _check_grid(card: Card, programs: int, tile: Tile) -> None:
    # CUDA counts a grid in blocks, and HIP in threads.
    most = 2**31 - 1 if card.arch.startswith("sm_") else (2**32 - 1) // (64 * tile.warps)
    if programs > most:
        raise ValueError(
            f"the pack needs {programs} programs, (tiles + sequences) x key heads; on {card.arch} "
            f"it must need at most {most}. Split the pack"
        )


def _typical_length(tokens: int, sequences: int, longest: int) -> int:
    """A lower bound on the length of the sequence that an average token is in."""
    return max(tokens // max(sequences, 1), min(longest, tokens) ** 2 // max(tokens, 1))


def _tf32_allowed(card: Card) -> bool:
    has_tf32 = card.arch.startswith("sm_") or card.arch == "gfx942"
    return has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


@functools.cache
def _block(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _rows(x: Tensor) -> Rows:
    """Use a tensor in place, unless that would lose 16-byte loads that a copy would get."""
    token_stride, head_stride, stride = x.stride()
    unit = 16 // x.element_size()
    misaligned = x.data_ptr() % 16 or token_stride % unit or head_stride % unit
    if stride != 1 or (misaligned and x.shape[2] % unit == 0):
        x = x.clone(memory_format=torch.contiguous_format)
        token_stride, head_stride, _ = x.stride()
    return Rows(x, token_stride, head_stride)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _room_for_parts(grad: Tensor, parts: int) -> Tensor:
    tokens, heads, size = grad.shape
    return grad if parts == 1 else grad.new_empty(tokens, parts * heads, size, dtype=torch.float32)


def _add_parts(parts: Tensor, total: Tensor, count: int) -> None:
    tokens, heads, size = total.shape
    block = min(_block(heads * size), 1024)
    add_parts[(tokens * triton.cdiv(heads * size, block),)](
        parts, total, count, heads * size, block
    )


def _on_device(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream."""
    return torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
