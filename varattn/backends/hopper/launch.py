"""Turns a call into launches of the Hopper kernels. It reads no device memory."""

import ctypes
from collections.abc import Callable
from ctypes import Structure, c_char, c_float, c_void_p

import torch
from torch import Tensor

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
from varattn.backends.cuda.driver import Gpu
from varattn.backends.cuda.launch import gpu_of
from varattn.backends.hopper import tensor_maps
from varattn.backends.hopper.loading import SHARED_BYTES, loaded
from varattn.backends.hopper.variants import DKV, DQ, FORWARD, ROWS, Variant
from varattn.backends.hopper.work_lists import WorkLists
from varattn.backends.params import Params, ParamsBuilder

_THREADS = 384
_MAX_TOKENS = tensor_maps.REACH - 1024  # the margin keeps a tile's overhang inside int32
_MAPPED = {
    FORWARD: ("q", "k", "v", "out"),
    DQ: ("q", "k", "v", "out", "dout", "dq"),
    DKV: ("q", "k", "v", "dout", "dk", "dv"),
}
_TensorMap = ctypes.c_ubyte * 128


class _Arguments(Structure):
    """The struct of csrc/cuda/hopper/transfers.cuh, whose size is a multiple of 64."""

    _fields_ = (
        *((name, _TensorMap) for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv")),
        ("p", Params),
        ("list", c_void_p),
        ("offset", c_void_p),
        *((name, c_float) for name in ("to_log2", "cap", "over_cap")),
        ("padding", c_char * (-(ctypes.sizeof(Params) + 28) % 64)),
    )


# It takes the Params, the tensors by name, the work lists, the offsets and the stream.
_Kernel = Callable[[Params, dict[str, Tensor], list[Tensor], Tensor | None, int], None]


def prepare_forward(call: Call) -> ForwardPass:
    gpu, build = gpu_of(call.q), ParamsBuilder()
    work_lists = _work_lists(gpu, call)
    launch = _prepare(gpu, FORWARD, call, work_lists)
    copies = not all(map(tensor_maps.fits, (call.q, call.k, call.v)))

    def forward(call: Call, outputs: Outputs, memo: Memo | None = None) -> None:
        rows = {"q": call.q, "k": call.k, "v": call.v, "out": outputs.out}
        if copies:
            rows = {name: tensor_maps.readable(x) for name, x in rows.items()}
        params = build(call, outputs.stats, rows, {"lse": outputs.lse})
        stream = placement.current_stream(gpu.index)
        launch(params, rows, work_lists(call, params, stream, memo), None, stream)

    return forward


def prepare_backward(call: Call, upstream: Upstream) -> BackwardPass:
    gpu, build = gpu_of(call.q), ParamsBuilder()
    work_lists = _work_lists(gpu, call)
    launch_dq, launch_dkv = (_prepare(gpu, kernel, call, work_lists) for kernel in (DQ, DKV))
    copies = not all(map(tensor_maps.fits, (call.q, call.k, call.v, upstream.out, upstream.dout)))

    def backward(
        call: Call, upstream: Upstream, grads: Gradients, memo: Memo | None = None
    ) -> None:
        rows = {"q": call.q, "k": call.k, "v": call.v, "out": upstream.out, "dout": upstream.dout}
        if copies:
            rows = {name: tensor_maps.readable(x) for name, x in rows.items()}
        rows.update(dq=grads.dq, dk=grads.dk, dv=grads.dv)
        params = build(call, upstream.stats, rows, {"dlse": upstream.dlse, "delta": grads.delta})
        stream, offset = placement.current_stream(gpu.index), torch.empty_like(grads.delta)
        lists = work_lists(call, params, stream, memo)
        launch_dq(params, rows, lists, offset, stream)  # which also writes delta and the offsets
        launch_dkv(params, rows, lists, offset, stream)

    return backward


def _work_lists(gpu: Gpu, call: Call) -> WorkLists:
    if (tokens := max(len(call.q), len(call.k))) > _MAX_TOKENS:
        raise ValueError(
            f"the pack has {tokens} tokens; the 'hopper' backend takes at most {_MAX_TOKENS}. "
            "Split the pack"
        )
    return WorkLists(gpu, call)


def _prepare(gpu: Gpu, name: str, call: Call, work_lists: WorkLists) -> _Kernel:
    """Load a kernel, and size its grid and the boxes of its tensor maps."""
    bfloat, by_keys = call.q.dtype == torch.bfloat16, name == DKV
    variant = Variant.tuned(
        name, bfloat, call.q.shape[2], call.group, call.softcap > 0, call.is_forest
    )
    kernel, blocks = loaded(gpu, variant), work_lists.blocks[by_keys]
    query_box, key_box = (ROWS // call.group, call.group), (variant.tuning.step, 1)
    boxes = {x: key_box if x in ("k", "v", "dk", "dv") else query_box for x in _MAPPED[name]}
    factors = {"to_log2": call.scale * LOG2_E}
    if call.softcap:
        factors.update(cap=call.softcap / call.scale, over_cap=call.scale / call.softcap)

    def launch(
        params: Params,
        rows: dict[str, Tensor],
        lists: list[Tensor],
        offset: Tensor | None,
        stream: int,
    ) -> None:
        if not blocks:
            return
        arguments = _Arguments(p=params, list=lists[by_keys].data_ptr(), **factors)
        if offset is not None:
            arguments.offset = offset.data_ptr()
        for field, box in boxes.items():
            encoded = tensor_maps.map_of(gpu, rows[field], *box)
            setattr(arguments, field, _TensorMap.from_buffer_copy(encoded))
        gpu.launch(kernel, (blocks, 1), _THREADS, stream, arguments, SHARED_BYTES)

    return launch
