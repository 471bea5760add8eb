"""Turns a call into launches of the Hopper kernels. It reads no device memory."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import Structure, c_char, c_float, c_void_p
from typing import Any

import torch
from cuda.bindings.driver import CUresult, CUtensorMapDataType
from torch import Tensor

from varattn.backends import late_errors
from varattn.backends.call import (
    LOG2_E,
    BackwardPass,
    Call,
    ForwardPass,
    Gradients,
    Memo,
    Outputs,
    Upstream,
)
from varattn.backends.cuda import placement
from varattn.backends.cuda.codes import fail
from varattn.backends.cuda.driver import Gpu
from varattn.backends.cuda.launch import gpu_of
from varattn.backends.hopper import tensor_maps
from varattn.backends.hopper.loading import SHARED_BYTES, loaded
from varattn.backends.hopper.variants import DKV, DQ, FORWARD, KERNELS, ROWS, Tile, Variant
from varattn.backends.hopper.work_lists import WorkLists
from varattn.backends.params import Params, ParamsBuilder

_THREADS = 384
_MAX_TOKENS = tensor_maps.REACH - 1024  # the margin keeps a tile's overhang inside int32
_MAPPED = {
    FORWARD: ("q", "k", "v", "out"),
    DQ: ("q", "k", "v", "out", "dout", "dq"),
    DKV: ("q", "k", "v", "dout", "dk", "dv"),
}
_ELEMENT = int(CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16)
_ALIGNMENT = 64  # of a tensor map


class _Arguments(Structure):
    """The struct of csrc/cuda/hopper/transfers.cuh, whose size is a multiple of 64."""

    _fields_ = (
        *((name, c_char * 128) for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv")),
        ("p", Params),
        ("list", c_void_p),
        ("offset", c_void_p),
        *((name, c_float) for name in ("to_log2", "cap", "over_cap")),
        ("padding", c_char * (-(ctypes.sizeof(Params) + 28) % _ALIGNMENT)),
    )


_Room = c_char * (ctypes.sizeof(_Arguments) + _ALIGNMENT)


def prepare_forward(call: Call, tiles: Sequence[Tile] | None) -> ForwardPass:
    gpu = gpu_of(call.q)
    launch = _Kernels(gpu, call, (FORWARD,), tiles).launch
    build = ParamsBuilder(late_error=late_errors.mailbox_of(call.q.device).tensor)
    copies = not all(map(tensor_maps.fits, (call.q, call.k, call.v)))

    def forward(call: Call, outputs: Outputs, memo: Memo | None = None) -> None:
        rows = {"q": call.q, "k": call.k, "v": call.v, "out": outputs.out}
        if copies:
            rows = {name: tensor_maps.readable(x) for name, x in rows.items()}
        launch(call, build(call, outputs.stats, rows, {"lse": outputs.lse}), rows, None, memo)

    return functools.partial(gpu.run, forward)


def prepare_backward(call: Call, upstream: Upstream, tiles: Sequence[Tile] | None) -> BackwardPass:
    """The dQ kernel also writes delta and the offsets, which the dK/dV kernel reads."""
    gpu, build = gpu_of(call.q), ParamsBuilder()
    launch = _Kernels(gpu, call, (DQ, DKV), tiles).launch
    copies = not all(map(tensor_maps.fits, (call.q, call.k, call.v, upstream.out, upstream.dout)))

    def backward(
        call: Call, upstream: Upstream, grads: Gradients, memo: Memo | None = None
    ) -> None:
        rows = {"q": call.q, "k": call.k, "v": call.v, "out": upstream.out, "dout": upstream.dout}
        if copies:
            rows = {name: tensor_maps.readable(x) for name, x in rows.items()}
        rows.update(dq=grads.dq, dk=grads.dk, dv=grads.dv)
        params = build(call, upstream.stats, rows, {"dlse": upstream.dlse, "delta": grads.delta})
        launch(call, params, rows, torch.empty_like(grads.delta), memo)

    return functools.partial(gpu.run, backward)


class _Kernels:
    """One pass's kernels, loaded. They share one struct of arguments."""

    def __init__(
        self, gpu: Gpu, call: Call, names: tuple[str, ...], tiles: Sequence[Tile] | None
    ) -> None:
        if (tokens := max(call.q.shape[0], call.k.shape[0])) > _MAX_TOKENS:
            raise ValueError(
                f"the batch has {tokens} tokens; the 'hopper' backend takes at most "
                f"{_MAX_TOKENS}. Split the batch"
            )
        self._gpu, self._work_lists, group = gpu, WorkLists(gpu, call), call.group
        self._factors = (call.scale * LOG2_E, 0.0, 0.0)
        if call.softcap:
            self._factors = (self._factors[0], call.softcap / call.scale, call.scale / call.softcap)
        kind = call.q.dtype == torch.bfloat16, call.q.shape[2], group, call.softcap > 0
        self._kernels: list[tuple[Any, bool, list[tuple[str, int, int, int]]]] = []
        encoded: dict[str, tuple[int, int]] = {}  # the box of each map that a kernel has left
        for name in names:
            tile = None if tiles is None else tiles[KERNELS.index(name)]
            variant, by_keys, maps = Variant.of(name, *kind, call.is_forest, tile), name == DKV, []
            kernel = loaded(gpu, variant)
            if not self._work_lists.blocks[by_keys]:
                continue
            for field in _MAPPED[name]:
                of_keys = field in ("k", "v", "dk", "dv")
                box = (variant.tile.step, 1) if of_keys else (ROWS // group, group)
                # An empty tensor has no address, and the kernels never reach it.
                if encoded.get(field) != box and self._work_lists.blocks[of_keys]:
                    encoded[field] = box
                    maps.append((field, getattr(_Arguments, field).offset, *box))
            self._kernels.append((kernel, by_keys, maps))
        self._layouts: dict[tuple[str, int], tuple[Any, ...]] = {}

    def launch(
        self,
        call: Call,
        params: Params,
        rows: dict[str, Tensor],
        offset: Tensor | None,
        memo: Memo | None,
    ) -> None:
        gpu, room, layouts = self._gpu, _Room(), self._layouts
        stream, encode = placement.current_stream(gpu.index), gpu.encode_tiled
        lists = self._work_lists(call, params, stream, memo)
        start = ctypes.addressof(room) + -ctypes.addressof(room) % _ALIGNMENT
        arguments = _Arguments.from_address(start)
        arguments.p, arguments.offset = params, None if offset is None else offset.data_ptr()
        arguments.to_log2, arguments.cap, arguments.over_cap = self._factors
        for kernel, by_keys, maps in self._kernels:
            for field, place, tokens, heads in maps:
                x = rows[field]
                if (layout := layouts.get((field, tokens))) is None:
                    layout = tensor_maps.layout_of(x.shape, x.stride(), tokens, heads)
                    layouts[field, tokens] = layout
                if code := encode(start + place, _ELEMENT, tensor_maps.RANK, x.data_ptr(), *layout):
                    fail("cuTensorMapEncodeTiled", CUresult(code))
            arguments.list = lists[by_keys].data_ptr()
            grid = (self._work_lists.blocks[by_keys], 1)
            gpu.launch(kernel, grid, _THREADS, stream, arguments, SHARED_BYTES)
