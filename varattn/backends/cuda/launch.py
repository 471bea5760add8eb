"""Turns a call into kernel launches. It reads no device memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from varattn.backends import decoding, late_errors
from varattn.backends import gpu as shared
from varattn.backends.call import BackwardPass, Call, ForwardPass, Gradients, Outputs, Upstream
from varattn.backends.cuda import compiler, placement
from varattn.backends.cuda.driver import Gpu
from varattn.backends.cuda.variants import DECODING_KERNELS, KERNELS, Tile, Variant, size_unit
from varattn.backends.params import Params, ParamsBuilder

_FORWARD, _DQ, _DKV = KERNELS
# Blocks for each multiprocessor: two run at once, and a second wave evens out the heavy tiles.
_BLOCKS_WANTED = 4
_MAX_STRIDE = 2**32 - 1  # elements; offsets have 64 bits

_gpu_at = functools.cache(Gpu)


def gpu_of(x: Tensor) -> Gpu:
    return _gpu_at(placement.device_index(x))


def why_unusable(x: Tensor) -> str | None:
    """Why this tensor's GPU cannot run our kernels, with the cure; None if it can."""
    try:
        gpu = gpu_of(x)
    except RuntimeError as error:
        shared.raise_if_out_of_memory(error)
        return f"NVIDIA's driver does not answer ({error}); check that nvidia-smi works"
    return _try_out(gpu)


def table_tiles(call: Call) -> Sequence[Tile]:
    return [_variant(kernel, call, None).tile for kernel in KERNELS]


def prepare_forward(call: Call, tiles: Sequence[Tile] | None) -> ForwardPass:
    gpu, variant = gpu_of(call.q), _variant(_FORWARD, call, tiles)
    launches = [_prepare(gpu, variant, call)]
    grids = decoding.grids(call, gpu.multiprocessors, shared.MOST_BLOCKS)
    if grids is not None:
        for kernel, grid in zip(DECODING_KERNELS, (grids.splits, grids.merge), strict=True):
            launches.append(_launcher(gpu, variant._replace(kernel=kernel), grid))
    late_error = late_errors.mailbox_of(call.q.device).tensor
    build = ParamsBuilder(0 if grids is None else grids.rows, late_error)
    copies, unit = _needs_copies(call), _unit(call)

    def forward(call: Call, outputs: Outputs) -> None:
        rows = {"q": call.q, "k": call.k, "v": call.v}
        if copies:
            rows = {name: _readable(x, unit) for name, x in rows.items()}
        rows["out"] = _padded(outputs.out, unit) if copies else outputs.out
        if grids is not None:
            rows["partials"] = grids.workspace(rows["out"])
        params = build(call, outputs.stats, rows, {"lse": outputs.lse})
        for launch in launches:
            launch(params)
        if copies:
            _deliver(rows["out"], outputs.out)

    return functools.partial(gpu.run, forward)


def prepare_backward(call: Call, upstream: Upstream, tiles: Sequence[Tile] | None) -> BackwardPass:
    gpu, dkv = gpu_of(call.q), _variant(_DKV, call, tiles)
    splits = shared.splits(call, dkv.tile.rows, _BLOCKS_WANTED * gpu.multiprocessors)
    launch_dq = _prepare(gpu, _variant(_DQ, call, tiles), call)
    launch_dkv, build = _prepare(gpu, dkv, call, splits), ParamsBuilder()
    copies, unit = _needs_copies(call, upstream.out, upstream.dout), _unit(call)

    def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
        rows = {"q": call.q, "k": call.k, "v": call.v, "out": upstream.out, "dout": upstream.dout}
        dq, dk, dv, delta = grads
        if copies:
            rows = {name: _readable(x, unit) for name, x in rows.items()}
            dq, dk, dv = (_padded(x, unit) for x in (dq, dk, dv))
        rows.update(dq=dq, dk=dk, dv=dv)
        if splits > 1:
            rows["dk_sum"], rows["dv_sum"] = (shared.split_workspace(x, splits) for x in (dk, dv))
        params = build(call, upstream.stats, rows, {"dlse": upstream.dlse, "delta": delta})
        launch_dq(params)  # which also writes delta
        launch_dkv(params)
        if splits > 1:
            dk, dv = (rows[x].unflatten(1, (splits, -1)).sum(1) for x in ("dk_sum", "dv_sum"))
        if copies or splits > 1:
            for written, grad in zip((dq, dk, dv), grads[:3], strict=True):
                _deliver(written, grad)

    return functools.partial(gpu.run, backward)


def _variant(kernel: str, call: Call, tiles: Sequence[Tile] | None) -> Variant:
    size, value_size = (x + -x % _unit(call) for x in (call.q.shape[2], call.v.shape[-1]))
    features = call.softcap > 0, call.slopes is not None, call.seed is not None, call.is_forest
    bfloat = call.q.dtype == torch.bfloat16
    cached, tile = call.block_table is not None, tiles[KERNELS.index(kernel)] if tiles else None
    return Variant(kernel, bfloat, size, value_size, call.group, *features, cached, tile)


def _prepare(gpu: Gpu, variant: Variant, call: Call, splits: int = 1) -> Callable[[Params], None]:
    """Load a kernel and size its grid."""
    rows = call.k.shape[0] if variant.kernel == _DKV else call.q.shape[0] * variant.group
    return _launcher(gpu, variant, (shared.programs(rows, variant.tile.rows, call), splits))


def _launcher(gpu: Gpu, variant: Variant, grid: tuple[int, int]) -> Callable[[Params], None]:
    kernel, tile = _loaded(gpu, variant)
    if not grid[0]:
        return lambda params: None
    threads = 32 * tile.warps * variant.parts

    def launch(params: Params) -> None:
        gpu.launch(kernel, grid, threads, placement.current_stream(gpu.index), params)

    return launch


@functools.cache
def _loaded(gpu: Gpu, variant: Variant) -> tuple[Any, Tile]:
    image = compiler.image_of(variant, compiler.target_for(gpu.arch))
    return gpu.load(image, variant.kernel), variant.tile


@functools.cache
def _try_out(gpu: Gpu) -> str | None:
    if gpu.arch < 75:
        return f"this GPU is sm_{gpu.arch}; use sm_75 (a T4 or RTX 20) or newer"
    try:
        image = compiler.probe_image(compiler.target_for(gpu.arch))
    except (RuntimeError, OSError) as error:  # the bindings raise these for a missing library
        shared.raise_if_out_of_memory(error)
        return f"NVRTC does not work ({error}); install varattn's 'cuda' extra"
    try:
        gpu.load(image, "probe")
    except RuntimeError as error:
        shared.raise_if_out_of_memory(error)
        major, minor = compiler.version()
        return (
            f"the driver does not take NVRTC {major}.{minor}'s code ({error}); update the driver, "
            "or install the cuda-bindings whose major version is that of torch.version.cuda"
        )
    return None


def _unit(call: Call) -> int:
    return size_unit(call.q.shape[2], call.v.shape[-1])


def _needs_copies(call: Call, *others: Tensor) -> bool:
    """Whether `_readable` would copy q, k, v or any of the others."""
    strides, copies = shared.row_strides(call.q, call.k, call.v, *others)
    is_uneven = (call.q.shape[2] | call.v.shape[-1]) % _unit(call) != 0
    return copies or is_uneven or max(map(max, strides)) > _MAX_STRIDE


def _readable(x: Tensor, unit: int) -> Tensor:
    """The kernels move whole units of a head, so one that ends inside a unit gets zeros added."""
    missing = -x.shape[-1] % unit
    if missing:
        x = torch.nn.functional.pad(x, (0, missing))
    return shared.aligned(x if max(x.stride()[-3:]) <= _MAX_STRIDE else x.contiguous())


def _padded(result: Tensor, unit: int) -> Tensor:
    """Where a kernel writes this result: in place, unless its heads end inside a unit."""
    tokens, heads, size = result.shape
    return result.new_empty(tokens, heads, size + -size % unit) if size % unit else result


def _deliver(written: Tensor, result: Tensor) -> None:
    if written is not result:
        result.copy_(written[..., : result.shape[2]])
