"""Turns a call into kernel launches. It reads no device memory."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from varattn.backends import dropout, gpu
from varattn.backends.call import UNBOUNDED, Call, Gradients, Outputs, Upstream
from varattn.backends.triton.card import Card, current_card, why_unusable
from varattn.backends.triton.kernels.arguments import Pack, Rows, Scoring
from varattn.backends.triton.kernels.backward import (
    varattn_bwd_dkv,
    varattn_bwd_dq,
    varattn_reduce_splits,
)
from varattn.backends.triton.kernels.forward import varattn_fwd
from varattn.backends.triton.tiles import Tile, Tiles, length_class
from varattn.backends.triton.variants import family_of, power_of_two

_ALWAYS_FITS = 2**22  # programs in a grid
# A tile of keys is heavy if more queries see it than both 1/48 of the pack's and 256.
_HEAVY_SHARE, _LEAST_HEAVY = 48, 256

_ABSENT = Rows(None, 0, 0, None)


def why_not(call: Call) -> str | None:
    return _on_device_of(call.q, why_unusable)


def forward(call: Call, outputs: Outputs) -> None:
    _on_device_of(call.q, lambda: Launcher(call).forward(outputs))


def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
    upstream = upstream._replace(dout=gpu.aligned(upstream.dout))  # at most one copy for both

    def both() -> None:
        launcher = Launcher(call)
        launcher.dq(upstream, grads)
        launcher.dkv(upstream, grads)

    _on_device_of(call.q, both)


class Launcher:
    """The three kernels for one call. Each method returns the tile that it used."""

    def __init__(self, call: Call) -> None:
        q, k, v, dtype = call.q, call.k, call.v, call.q.dtype
        self.queries, heads, head_size = q.shape
        self.keys, self.kv_heads, value_size = v.shape
        self.group = heads // self.kv_heads
        self.sequences = call.cu_q.numel() - 1
        self.call, self.card = call, current_card()

        dropping = call.seed is not None
        self.arguments = (
            _rows(q, self.group),
            _rows(k),
            _rows(v),
            Pack(
                call.cu_q.contiguous(),
                call.cu_k.contiguous(),
                _dense(call.used_q),
                _dense(call.used_k),
            ),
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
        self.family = family_of(
            self.card,
            dtype,
            dtype == torch.float32 and _tf32_allowed(self.card),
            heads,
            self.kv_heads,
            head_size,
            value_size,
            length_class(self.keys, self.sequences, call.longest_k, call.left + call.right),
            call.left != UNBOUNDED,
            0 if call.slopes is None else call.slopes.stride(0),
            call.slopes is not None,
            call.softcap > 0,
            dropping,
        )
        self.tiles: Tiles = self.family.tiles

    def forward(self, outputs: Outputs) -> Tile:
        out, lse, stats = outputs
        return self._launch(varattn_fwd, self.tiles.forward, (), _rows(out, self.group), lse, stats)

    def dq(self, upstream: Upstream, grads: Gradients) -> Tile:
        dout, dlse, out, stats = upstream
        arguments = (
            _rows(dout, self.group),
            stats,
            grads.delta,
            _rows(out, self.group),
            dlse,
            _rows(grads.dq, self.group),
        )
        return self._launch(varattn_bwd_dq, self.tiles.dq, (), *arguments)

    def dkv(self, upstream: Upstream, grads: Gradients) -> Tile:
        """It reads the delta that `dq` wrote."""
        splits = gpu.splits(self.call, self.tiles.dkv.keys, self.card.multiprocessors)
        dk, dv = gpu.split_workspace(grads.dk, splits), gpu.split_workspace(grads.dv, splits)
        # A heavy tile that starts late leaves the chip idle, so heavy tiles get a round first.
        heavy = min(max(self.queries // _HEAVY_SHARE, _LEAST_HEAVY), self.queries)
        rounds = 2 if min(self.call.longest_q or self.queries, self.queries) > heavy else 1
        inputs = _rows(upstream.dout, self.group), upstream.stats, grads.delta
        shared = (varattn_bwd_dkv, self.tiles.dkv, (splits, rounds), *inputs)
        heavy_rows = heavy * self.group
        if self.tiles.dkv.launches == 1:
            tile = self._launch(*shared, _rows(dk), _rows(dv), heavy_rows)
        else:
            self._launch(*shared, _ABSENT, _rows(dv), heavy_rows)
            tile = self._launch(*shared, _rows(dk), _ABSENT, heavy_rows)
        if splits > 1:
            _reduce_splits(dk, grads.dk, splits)
            _reduce_splits(dv, grads.dv, splits)
        return tile

    def _launch(
        self, kernel: Any, wanted: Tile, more_axes: tuple[int, ...], *arguments: Any
    ) -> Tile:
        by_keys = kernel is varattn_bwd_dkv
        extent = self.keys if by_keys else self.queries * self.group
        while True:
            tile, variant = self.family.fitted(kernel.fn, wanted)
            if not extent:
                return tile
            whole_tiles = extent // (tile.keys if by_keys else tile.rows)
            programs = (whole_tiles + self.sequences + 2) * self.kv_heads
            if programs > _ALWAYS_FITS:
                gpu.check_grid(programs, _most_programs(self.card, tile), self.card.arch)
            try:
                kernel.run(
                    *self.arguments,
                    *arguments,
                    variant,
                    grid=(programs, *more_axes),
                    warmup=False,
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    enable_fp_fusion=True,
                    **({"maxnreg": tile.registers} if tile.registers else {}),
                )
                return tile
            except triton.OutOfResources:
                if not self.family.step_down(kernel.fn, wanted):
                    raise


def _on_device_of(x: Tensor, action: Callable[[], Any]) -> Any:
    """Triton launches on the current device's current stream."""
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return action()
    return action()


def _most_programs(card: Card, tile: Tile) -> int:
    """CUDA counts a grid in blocks, and HIP in threads."""
    return gpu.MOST_BLOCKS if card.arch.startswith("sm_") else (2**32 - 1) // (64 * tile.warps)


def _tf32_allowed(card: Card) -> bool:
    has_tf32 = card.arch.startswith("sm_") or card.arch == "gfx942"
    return has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _rows(x: Tensor, group: int = 1) -> Rows:
    """A tile spans `group` of the tensor's heads."""
    x = gpu.aligned(x)
    token_stride, head_stride, _ = x.stride()
    far_apart = (token_stride + 1) * 256 + head_stride * group >= 2**31
    return Rows(x, token_stride, head_stride, 1 if far_apart else None)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _reduce_splits(splits: Tensor, total: Tensor, count: int) -> None:
    tokens, heads, size = total.shape
    width = heads * size
    block = min(power_of_two(width), 1024)
    grid = (tokens * triton.cdiv(width, block),)
    varattn_reduce_splits[grid](splits, total, count, width, block, enable_fp_fusion=True)
