"""Turns a call into kernel launches. It reads no device memory."""

import functools
from typing import Any

import torch
from torch import Tensor

from varattn.backends import gpu as shared
from varattn.backends.call import Call, Gradients, Outputs, Upstream
from varattn.backends.cuda import compiler, placement
from varattn.backends.cuda.driver import Gpu
from varattn.backends.cuda.variants import Tile, Variant
from varattn.backends.params import Params, params_of

_CHUNK = 8  # elements in 16 bytes
# For each multiprocessor. Two fit at once, and the heaviest tile has twice the mean work.
_BLOCKS_WANTED = 4
_MAX_STRIDE = 2**32 - 1  # elements; offsets have 64 bits

_gpu_at = functools.cache(Gpu)


def gpu_of(x: Tensor) -> Gpu:
    return _gpu_at(placement.device_index(x))


def why_unusable(x: Tensor) -> str | None:
    """Why this tensor's GPU cannot run our kernels, with the cure; None if it can."""
    try:
        gpu = gpu_of(x)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"NVIDIA's driver does not answer ({error}); check that nvidia-smi works"
    return _try_out(gpu)


def forward(call: Call, outputs: Outputs) -> None:
    out = _room_for(outputs.out)
    rows = {"q": _readable(call.q), "k": _readable(call.k), "v": _readable(call.v), "out": out}
    params = params_of(call, outputs.stats, rows, {"lse": outputs.lse})
    _launch(gpu_of(call.q), _variant("varattn_fwd", call, rows), params)
    _deliver(out, outputs.out)


def backward(call: Call, upstream: Upstream, grads: Gradients) -> None:
    gpu = gpu_of(call.q)
    read = {"q": call.q, "k": call.k, "v": call.v, "out": upstream.out, "dout": upstream.dout}
    rows = {name: _readable(x) for name, x in read.items()}
    rows |= {"dq": _room_for(grads.dq), "dk": _room_for(grads.dk), "dv": _room_for(grads.dv)}
    by_keys = _variant("varattn_bwd_dkv", call, rows)
    splits = shared.splits(call, by_keys.tile.rows, _BLOCKS_WANTED * gpu.multiprocessors)
    rows |= {f"{name}_sum": shared.split_workspace(rows[name], splits) for name in ("dk", "dv")}

    params = params_of(call, upstream.stats, rows, {"dlse": upstream.dlse, "delta": grads.delta})
    _launch(gpu, by_keys._replace(kernel="varattn_bwd_dq"), params)  # which writes delta
    _launch(gpu, by_keys, params, splits)
    _deliver(rows["dq"], grads.dq)
    for total, grad in ((rows["dk_sum"], grads.dk), (rows["dv_sum"], grads.dv)):
        _deliver(total if splits == 1 else total.unflatten(1, (splits, -1)).sum(1), grad)


def _variant(kernel: str, call: Call, rows: dict[str, Tensor]) -> Variant:
    sizes = rows["q"].shape[2], rows["v"].shape[2]
    features = call.softcap > 0, call.slopes is not None, call.seed is not None
    return Variant(kernel, call.q.dtype == torch.bfloat16, *sizes, call.group, *features)


def _launch(gpu: Gpu, variant: Variant, params: Params, splits: int = 1) -> None:
    by_keys = variant.kernel == "varattn_bwd_dkv"
    rows = params.keys.tokens if by_keys else params.queries.tokens * variant.group
    if not rows:
        return
    kernel, tile = _loaded(gpu, variant)
    blocks = (rows // tile.rows + params.sequences + 2) * params.kv_heads
    shared.check_grid(blocks, shared.MOST_BLOCKS, f"sm_{gpu.arch}")
    stream = placement.current_stream(gpu.index)
    gpu.launch(kernel, (blocks, splits), 32 * tile.warps, stream, params)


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
        return f"NVRTC does not work ({error}); install varattn's 'cuda' extra"
    try:
        gpu.load(image, "probe")
    except torch.OutOfMemoryError:
        raise  # which may pass, so it is not remembered
    except RuntimeError as error:
        major, minor = compiler.version()
        return (
            f"the driver does not take NVRTC {major}.{minor}'s code ({error}); update the driver, "
            "or install the cuda-bindings whose major version is that of torch.version.cuda"
        )
    return None


def _readable(x: Tensor) -> Tensor:
    """The kernels move whole 16-byte chunks, so a head that ends inside one gets zeros added."""
    missing = -x.shape[2] % _CHUNK
    if missing:
        x = torch.nn.functional.pad(x, (0, missing))
    return shared.aligned(x if max(x.stride()) <= _MAX_STRIDE else x.contiguous())


def _room_for(result: Tensor) -> Tensor:
    tokens, heads, size = result.shape
    return result.new_empty(tokens, heads, size + -size % _CHUNK) if size % _CHUNK else result


def _deliver(room: Tensor, result: Tensor) -> None:
    if room is not result:
        result.copy_(room[..., : result.shape[2]])
