"""varattn and the other ways to compute the same attention.

Where SDPA's fused kernels cannot take grouped heads, K and V are repeated inside the timing.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from varattn import backends, internals
from varattn.api.attention import varlen_attention
from varattn.api.packing import pad_input
from varattn.cli.bench.problem import Problem

_MOST_MASK_ELEMENTS = 2**29


class Unavailable(Exception):
    """A peer that is missing, or that cannot take this problem."""


def _as_is(x: Tensor) -> Tensor:
    return x


class Peer(NamedTuple):
    """Only `attend` is timed. A model built for this peer would have its layout and masks ready."""

    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    from_pack: Callable[[Tensor], Tensor] = _as_is
    to_pack: Callable[[Tensor], Tensor] = _as_is


def _varattn(problem: Problem, backend: str | None = None) -> Peer:
    cu, longest = problem.cu_seqlens, problem.longest
    return Peer(
        lambda q, k, v: varlen_attention(q, k, v, cu, longest, causal=True, backend=backend)
    )


def _varattn_by_name(backend: str, problem: Problem) -> Peer:
    """One of our backends, on a card where another is the first choice."""
    if reason := backends.BACKENDS[backend].why_not(problem.call()):
        raise Unavailable(reason)
    if backends.chosen_name(problem.call()) == backend:
        raise Unavailable(f"the {OURS} row has this backend already")
    return _varattn(problem, backend)


def _flash_attn(module: str, problem: Problem) -> Peer:
    """Versions 2, 3 and 4 order their arguments differently, and some also return the LSE."""
    try:
        function = importlib.import_module(module).flash_attn_varlen_func
    except (ModuleNotFoundError, AttributeError) as error:
        raise Unavailable(f"not installed ({error})") from error
    cu, longest = problem.cu_seqlens, problem.longest
    options = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "causal": True}
    if "max_seqlen_q" in inspect.signature(function).parameters:
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = function(q, k, v, **options)
        return result[0] if isinstance(result, tuple) else result

    return Peer(attend)


def _torch_varlen(problem: Problem) -> Peer:
    """PyTorch's own copy of flash-attn 2."""
    from torch.nn.attention import varlen

    require_kernel("flash_attention_forward", problem.shape.device)
    cu, longest = problem.cu_seqlens, problem.longest
    options: dict[str, Any] = {"window_size": (-1, 0)}
    if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
        options["enable_gqa"] = True
    attend: Any = varlen.varlen_attn
    return Peer(lambda q, k, v: attend(q, k, v, cu, cu, longest, longest, **options))


def _sdpa_efficient(problem: Problem) -> Peer:
    """SDPA's memory-efficient kernel at its best: on the pack, as it runs for nested tensors."""
    require_kernel("efficient_attention_forward", problem.shape.device)
    cu, longest = problem.cu_seqlens, problem.longest
    causal, keep_lse = 1, True

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (_repeated(x, q.shape[1]) for x in (k, v))
        return internals.aten_op("efficient_attention_forward")(
            q[None], k[None], v[None], None, cu, cu, longest, longest, 0.0, causal, keep_lse
        )[0][0]

    return Peer(attend)


def _cudnn(problem: Problem) -> Peer:
    """cuDNN's kernel for a pack, or its dense one where all the lengths are equal."""
    require_kernel("cudnn_attention_forward", problem.shape.device)
    cu, longest = problem.cu_seqlens, problem.longest
    if min(problem.lengths) == longest:
        return Peer(
            _cudnn_dense,
            lambda x: x.unflatten(0, (-1, longest)).transpose(1, 2),
            lambda x: x.transpose(1, 2).flatten(0, 1),
        )
    if longest <= 128:
        raise Unavailable("its kernel for packs needs a sequence of over 128 tokens")
    kernel, keep_lse, causal = internals.aten_op("cudnn_attention_forward"), True, True
    return Peer(
        lambda q, k, v: kernel(q, k, v, None, cu, cu, longest, longest, keep_lse, 0.0, causal)[0]
    )


def _cudnn_dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _cudnn_repeated(problem: Problem) -> Peer:
    """For a cuDNN whose kernel for packs does not take grouped heads."""
    attend, heads = _cudnn(problem).attend, problem.shape.heads
    if attend is _cudnn_dense or heads == problem.shape.kv_heads:
        raise Unavailable("it is only for uneven lengths with grouped heads")
    return Peer(lambda q, k, v: attend(q, _repeated(k, heads), _repeated(v, heads)))


def require_kernel(op: str, device: torch.device) -> None:
    if not internals.has_aten_kernel(op, device):
        raise Unavailable(f"torch has no kernel for it on the {device.type}")


def _flex(problem: Problem) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask

    document, tokens = _documents(problem), len(problem.q)
    mask = create_block_mask(
        lambda batch, head, i, j: (document[i] == document[j]) & (j <= i),
        *(None, None, tokens, tokens),
        device=document.device,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cpu and q.requires_grad:  # torch.compile would bury the reason
            raise Unavailable("it has no backward on a CPU")
        return _compiled_flex()(q, k, v, block_mask=mask, enable_gqa=True)

    return Peer(attend, _as_one_row, _from_one_row)


@functools.cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True, dynamic=False)


def _sdpa_padded(problem: Problem) -> Peer:
    """Right padding, which under a causal mask needs no mask tensor: padding's best case."""
    rows, width, device = len(problem.lengths), problem.longest, problem.shape.device
    if rows * width > 64 * len(problem.q):
        raise Unavailable("padding would make over 64 times the tokens")
    real = torch.arange(width, device=device) < problem.cu_seqlens.diff()[:, None]
    slots = real.flatten().nonzero().flatten()
    return Peer(
        _causal_sdpa,
        lambda x: pad_input(x, slots, rows, width).transpose(1, 2),
        lambda x: x.transpose(1, 2)[real],
    )


def _sdpa_masked(problem: Problem) -> Peer:
    document = _documents(problem)
    seen = (document[:, None] == document).tril_()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cuda:  # its fused kernels take a mask or grouped heads, not both
            k, v = (_repeated(x, q.shape[1]) for x in (k, v))
        return scaled_dot_product_attention(q, k, v, seen, enable_gqa=not q.is_cuda)

    return Peer(attend, _as_one_row, _from_one_row)


def _sdpa_each(problem: Problem) -> Peer:
    return Peer(functools.partial(causal_sdpa_each, problem.lengths))


def causal_sdpa_each(lengths: list[int], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    sequences = (map(_as_one_row, x.split(lengths)) for x in (q, k, v))
    outs = [_from_one_row(out) for out in map(_causal_sdpa, *sequences)]
    return torch.cat(outs) if len(outs) > 1 else outs[0]


def _causal_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda and lacks_flash(q.device):  # grouped heads would send it to the unfused kernel
        k, v = (_repeated(x, q.shape[1]) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] < q.shape[1])


@functools.cache
def lacks_flash(device: torch.device) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    return not built or torch.cuda.get_device_capability(device) < (8, 0)


def _repeated(x: Tensor, heads: int) -> Tensor:
    """Keys or values with one head for each query head. The heads are the second dimension."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _documents(problem: Problem) -> Tensor:
    """Each token's sequence, for the peers that build a mask over every pair of tokens."""
    if len(problem.q) ** 2 > _MOST_MASK_ELEMENTS:
        raise Unavailable(f"its mask would have {len(problem.q) ** 2:,} elements")
    return torch.repeat_interleave(problem.cu_seqlens.diff())


def _as_one_row(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _from_one_row(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


OURS = "varattn"
PEERS: dict[str, Callable[[Problem], Peer]] = {
    OURS: _varattn,
    **{f"{OURS}-{x}": functools.partial(_varattn_by_name, x) for x in ("triton", "cuda", "hopper")},
    "flash-attn-2": functools.partial(_flash_attn, "flash_attn"),
    "flash-attn-3": functools.partial(_flash_attn, "flash_attn_interface"),
    "flash-attn-4": functools.partial(_flash_attn, "flash_attn.cute"),
    "torch-varlen": _torch_varlen,
    "cudnn": _cudnn,
    "cudnn-repeated": _cudnn_repeated,
    "flex": _flex,
    "sdpa-efficient": _sdpa_efficient,
    "sdpa-padded": _sdpa_padded,
    "sdpa-masked": _sdpa_masked,
    "sdpa-each": _sdpa_each,
}
