"""Prepares a call's kernel launches, so that a repeat only passes its tensors. Reads no GPU memory.

Groups of arguments go to the kernels as plain tuples, in the order of kernels/arguments.py.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from varattn.backends import decoding, dropout, gpu, late_errors
from varattn.backends.call import (
    UNBOUNDED,
    BackwardPass,
    Call,
    ForwardPass,
    Gradients,
    Outputs,
    Upstream,
    length_class,
)
from varattn.backends.triton import compiler
from varattn.backends.triton.card import current_card, why_unusable
from varattn.backends.triton.kernels.bad_indices import MOST_CHECKERS
from varattn.backends.triton.shapes import CacheClass, ShapeClass, made_safe, tiles_for
from varattn.backends.triton.tiles import Tile, Tiles

# A tile of keys is heavy if more queries see it than both 1/48 of the pack's and 256.
_HEAVY_SHARE, _LEAST_HEAVY = 48, 256
_MOST_TILE_ROWS = 256


def why_not(call: Call) -> str | None:
    return _on_device(call.q.get_device(), why_unusable) if call.q.is_cuda else why_unusable()


def table_tiles(call: Call) -> Sequence[Tile]:
    return _Pass(call, None, None).tiles


def prepare_forward(call: Call, tiles: Sequence[Tile] | None) -> ForwardPass:
    if call.q.is_cuda and torch.cuda.device_count() > 1:
        on_its_device = functools.partial(_on_device, call.q.get_device())
        return functools.partial(on_its_device, on_its_device(Forward, call, tiles).run)
    return Forward(call, tiles).run


def prepare_backward(call: Call, upstream: Upstream, tiles: Sequence[Tile] | None) -> BackwardPass:
    if call.q.is_cuda and torch.cuda.device_count() > 1:
        on_its_device = functools.partial(_on_device, call.q.get_device())
        return functools.partial(on_its_device, on_its_device(Backward, call, upstream, tiles).run)
    return Backward(call, upstream, tiles).run


def _on_device(index: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Triton compiles for the current device and launches there, whatever the tensors' is."""
    if torch.cuda.current_device() == index:
        return function(*arguments)
    with torch.cuda.device(index):
        return function(*arguments)


class _Pass:
    """What both passes work out once. A tuning record gives `tiles`, or else the table does."""

    def __init__(self, call: Call, upstream: Upstream | None, tiles: Sequence[Tile] | None) -> None:
        q, k, v, cu_q, cu_k, used_q, used_k, parents, bidirectional, table, slots, *rest = call
        (queries, heads, head_size), (kv_heads, value_size) = q.shape, v.shape[-2:]
        (slopes, sinks, seed, *_), keys, cache = rest, k.shape[0], None
        if table is not None:
            keys, slots_dtype = call.key_slots, None if slots is None else slots.dtype
            cache = CacheClass(table.dtype, slots_dtype, one_page=table.shape[1] == 1)
        self.card = card = current_card()
        self.group, sequences = heads // kv_heads, cu_q.numel() - 1
        self.stream = functools.partial(card.driver.get_current_stream, card.device)
        self.lengths = (sequences, queries, keys, call.left, call.right)
        self.numbers: tuple[Any, ...] = (call.scale, call.softcap or None, None, None)
        if seed is not None:
            dropping = (dropout.threshold(call.dropout_p), 1 / (1 - call.dropout_p))
            self.numbers = self.numbers[:2] + dropping

        inputs = (q, k, v) if upstream is None else (q, k, v, upstream.dout, upstream.out)
        self.strides, self.copies = gpu.row_strides(*inputs)
        # Upper bounds in elements, over the inputs and the dense results.
        token_strides, head_strides = zip(*self.strides, strict=True)
        token_stride = max(*token_strides, heads * head_size, heads * value_size)
        head_stride = max(*head_strides, head_size, value_size)

        tf32 = q.dtype == torch.float32 and (card.is_nvidia or card.arch == "gfx942")
        self.shape = ShapeClass(
            arch=card.arch,
            dtype=q.dtype,
            tf32=tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            value_size=value_size,
            index_dtypes=(
                cu_q.dtype,
                cu_k.dtype,
                (cu_q if used_q is None else used_q).dtype,
                (cu_k if used_k is None else used_k).dtype,
            ),
            parents_dtype=None if parents is None else parents.dtype,
            bidirectional=bidirectional is not None,
            cache=cache,
            windowed=call.left != UNBOUNDED,
            slopes_stride=None if slopes is None else call.slopes_stride,
            softcap=call.softcap > 0,
            sinks=sinks is not None,
            dropout=seed is not None,
            dlse=upstream is not None and upstream.dlse is not None,
            far_apart=(token_stride + 1) * _MOST_TILE_ROWS + head_stride * self.group >= 2**31,
            over_2gb=not card.is_nvidia and (cache is not None or _spans_2gb(call, inputs)),
        )
        if tiles is not None:
            self.tiles = made_safe(self.shape, Tiles(*tiles))
        elif cache is not None:  # one tile for all lengths, so no batch changes a sequence's bits
            self.tiles = tiles_for(self.shape, "short")
        else:
            self.tiles = tiles_for(self.shape, length_class(call))

    def common_arguments(self, call: Call) -> tuple[Any, ...]:
        """Those that the three attention kernels start with."""
        q, k, v, cu_q, cu_k, used_q, used_k, parents, bidirectional = call[:9]
        if self.copies:
            q, k, v = map(gpu.aligned, (q, k, v))
        cu_q, cu_k, strides = cu_q.contiguous(), cu_k.contiguous(), self.strides
        pack = (
            cu_q,
            cu_k,
            cu_q if used_q is None else used_q.contiguous(),
            cu_k if used_k is None else used_k.contiguous(),
            0 if used_q is None else 1,
            0 if used_k is None else 1,
            None if parents is None else parents.contiguous(),
            None if bidirectional is None else bidirectional.contiguous(),
        )
        scale, softcap, drop_below, kept_scale = self.numbers
        scoring = (scale, softcap, call.slopes, call.sinks, call.seed, drop_below, kept_scale)
        return (q, *strides[0]), (k, *strides[1]), (v, *strides[2]), pack, scoring, *self.lengths


class Forward(_Pass):
    def __init__(self, call: Call, tiles: Sequence[Tile] | None = None) -> None:
        super().__init__(call, None, tiles)
        if tiles is None and self.shape.cache is None:
            compiler.compile_ahead(self.card, self.shape, for_backward=False)
        shape, rows = self.shape, call.q.shape[0] * self.group
        self.kernel = kernel = compiler.forward_kernel(self.card, shape, self.tiles.forward)
        checkers = min(call.cu_q.numel(), MOST_CHECKERS.value)
        programs = gpu.programs(rows, kernel.tile.rows, call, kernel.most_programs - checkers)
        self.grid = (programs and programs + checkers, kernel.parts, 1)
        self.out_strides = (shape.heads * shape.value_size, shape.value_size)
        self.late_error = late_errors.mailbox_of(call.q.device).tensor
        grids = None
        if shape.cache or call.k.shape[0] > call.q.shape[0]:  # training's steps need not ask
            grids = decoding.grids(call, self.card.multiprocessors, kernel.most_programs)
        self.decoding = grids
        self.decode_rows = 0 if grids is None else grids.rows
        if grids is not None:
            self.decode_kernels = compiler.decode_kernels(self.card, shape)
            self.most_splits = decoding.most_splits(call)

    def run(self, call: Call, outputs: Outputs) -> None:
        if not self.grid[0]:
            return
        (out, lse, stats), (launch, variant, *_) = outputs, self.kernel
        shared, stream = self.common_arguments(call), self.stream()
        cache = None if call.block_table is None else _cache(call, call.block_table, shared)
        results = ((out, *self.out_strides), lse, stats)
        own: tuple[Any, ...] = (cache, self.decode_rows, self.late_error)
        launch(self.grid, stream, (*shared, *results, *own, variant))
        if (grids := self.decoding) is not None:
            (split, merge), partials = self.decode_kernels, grids.workspace(out)
            own = ((partials, *partials.stride()[:2]), cache, self.most_splits)
            split.launch((*grids.splits, 1), stream, (*shared, *own, split.variant))
            merge.launch((*grids.merge, 1), stream, (*shared, *results, *own, merge.variant))


def _cache(call: Call, table: Tensor, common_arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    _, (k, *_), (v, *_), *_ = common_arguments  # they may be aligned copies
    slots = None if call.slots is None else call.slots.contiguous()
    pages, page_size = k.shape[:2]
    return table.contiguous(), slots, table.shape[1], page_size, pages, k.stride(0), v.stride(0)


class Backward(_Pass):
    """The dQ kernel, which also writes delta, and then the dK/dV kernel, which reads it."""

    def __init__(self, call: Call, upstream: Upstream, tiles: Sequence[Tile] | None = None) -> None:
        super().__init__(call, upstream, tiles)
        card, shape, (_, queries, keys, _, _) = self.card, self.shape, self.lengths
        if tiles is None:
            compiler.compile_ahead(card, shape, for_backward=True)
        else:
            compiler.reduce_kernel(card, shape)  # which a later, smaller pack may need
        self.copies |= upstream.stats.data_ptr() % 16 != 0
        self.strides += [
            (shape.heads * shape.head_size, shape.head_size),
            (shape.kv_heads * shape.head_size, shape.head_size),
            (shape.kv_heads * shape.value_size, shape.value_size),
        ]
        kernel = compiler.dq_kernel(card, shape, self.tiles.dq)
        programs = gpu.programs(queries * self.group, kernel.tile.rows, call, kernel.most_programs)
        self.dq_launches = [(kernel, (programs, kernel.parts, 1))] if programs else []

        self.splits = gpu.splits(call, self.tiles.dkv.keys, card.multiprocessors)
        # A heavy tile that starts late leaves the chip idle, so heavy tiles get a round first.
        heavy = min(max(queries // _HEAVY_SHARE, _LEAST_HEAVY), queries)
        self.heavy_rows = heavy * self.group
        most = call.longest_q if call.longest_q and call.parents is None else queries
        rounds = 2 if min(most, queries) > heavy else 1
        self.dkv_launches = []
        for kernel, has_dk, has_dv in compiler.dkv_kernels(card, shape, self.tiles.dkv):
            if programs := gpu.programs(keys, kernel.tile.keys, call, kernel.most_programs):
                # Triton multiplies the axes in a C int, and launches nothing if that overflows.
                fits = programs * self.splits * kernel.parts * rounds <= gpu.MOST_BLOCKS
                grid = (programs, self.splits * kernel.parts, rounds if fits else 1)
                self.dkv_launches.append((kernel, grid, has_dk, has_dv))

    def run(self, call: Call, upstream: Upstream, grads: Gradients) -> None:
        (dout, dlse, out, stats), (dq, dk, dv, delta) = upstream, grads
        if self.copies:
            dout, out = gpu.aligned(dout), gpu.aligned(out)
            stats = stats.clone() if stats.data_ptr() % 16 else stats
        _, _, _, dout_strides, out_strides, dq_strides, dk_strides, dv_strides = self.strides
        shared, stream = self.common_arguments(call), self.stream()
        shared += ((dout, *dout_strides), stats, delta)
        for (launch, variant, *_), grid in self.dq_launches:
            launch(grid, stream, (*shared, (out, *out_strides), dlse, (dq, *dq_strides), variant))

        dk_workspace = dv_workspace = (delta, 0, 0)  # with one split they are not touched
        if self.splits > 1:
            dk_workspace, dv_workspace = (self._workspace(x) for x in (dk, dv))
        for (launch, variant, *_), grid, has_dk, has_dv in self.dkv_launches:
            own = (
                (dk, *dk_strides) if has_dk else compiler.ABSENT,
                (dv, *dv_strides) if has_dv else compiler.ABSENT,
                dk_workspace, dv_workspace, self.heavy_rows, variant,
            )  # fmt: skip
            launch(grid, stream, shared + own)
        if self.splits > 1 and self.dkv_launches:
            launch, constants = compiler.reduce_kernel(self.card, self.shape)
            *widths, block = constants
            grid = (dk.shape[0], -(-max(widths) // block), 1)
            launch(
                grid, stream, (dk_workspace[0], dv_workspace[0], dk, dv, self.splits, *constants)
            )

    def _workspace(self, grad: Tensor) -> tuple[Tensor, int, int]:
        sums = gpu.split_workspace(grad, self.splits)
        return sums, sums.stride(0), sums.stride(1)


def _spans_2gb(call: Call, inputs: tuple[Tensor, ...]) -> bool:
    """Whether any tensor of the pass may. On AMD, Triton gives smaller ones 32-bit offsets."""
    (queries, heads, size), (keys, kv_heads, value_size) = call.q.shape, call.v.shape
    elements = [
        1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) for x in inputs
    ]
    elements.append(max(queries * heads, keys * kv_heads) * max(size, value_size))  # the results
    others = 8 * heads * max(queries, call.cu_q.numel())  # the statistics, slopes and boundaries
    partials = (keys // decoding.SPLIT_UNIT + call.cu_q.numel()) * decoding.most_rows(call)
    others = max(
        others, (keys > queries) * partials * kv_heads * (value_size + decoding.PARTIAL_EXTRAS) * 4
    )
    return max(max(elements) * call.q.itemsize, others) >= 2**31
