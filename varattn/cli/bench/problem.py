"""One causal self-attention problem: its inputs, its useful FLOPs, and the check of an answer."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from varattn.accuracy import WrongResult
from varattn.api.attention import varlen_attention
from varattn.backends.call import Call
from varattn.plan.describe import describe_batch, describe_call

_RESULTS = ("output", "dQ", "dK", "dV")


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    value_size: int | None = None  # where it is not the head size


def allowed_error(dtype: torch.dtype) -> float:
    """Rounding to the dtype gives a quarter of this. A leak or a lost key gives far more."""
    return 2 * torch.finfo(dtype).eps + 2e-5


def drawn(shape: Shape, *sizes: tuple[int, int]) -> list[Tensor]:
    """Seeded q, k, v and the output's gradient, or the first of them, of these tokens and heads."""
    rng = torch.Generator(shape.device).manual_seed(0)
    widths = [shape.head_size] * 2 + [shape.value_size or shape.head_size] * 2
    return [
        torch.randn(*size, width, generator=rng, device=shape.device).to(shape.dtype)
        for size, width in zip(sizes, widths, strict=False)
    ]


def require_close(name: str, got: Tensor, want: Tensor, shape: Shape) -> None:
    """Raise unless `got` is finite, and its last heads match `want`, which has only those."""
    tolerance = allowed_error(shape.dtype)
    if shape.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        tolerance = max(tolerance, 4e-3)
    if not got.isfinite().all():
        raise WrongResult(f"its {name} is not finite")
    difference = got.detach()[:, -want.shape[1] :] - want
    if (error := float(difference.abs().max() / want.abs().max().clamp(1))) > tolerance:
        raise WrongResult(f"its {name} is wrong by {error:.1e} of the largest value")


class Problem:
    def __init__(self, lengths: Sequence[int], shape: Shape) -> None:
        self.lengths, self.shape, self.longest = list(lengths), shape, max(lengths)
        ends = list(itertools.accumulate(lengths, initial=0))
        self.cu_seqlens = torch.tensor(ends, dtype=torch.int32, device=shape.device)
        rows, keys = (ends[-1], shape.heads), (ends[-1], shape.kv_heads)
        self.q, self.k, self.v, self.dout = drawn(shape, rows, keys, keys, rows)
        # Two products forward and five backward, over the scores that the mask leaves.
        scores = shape.heads * sum(n * (n + 1) // 2 for n in lengths)
        by_keys, by_values = (2 * x.shape[2] * scores for x in (self.k, self.v))
        self.forward_flops, self.backward_flops = by_keys + by_values, 3 * by_keys + 2 * by_values

    def call(self) -> Call:
        batch = describe_batch(self.cu_seqlens, self.longest, causal=True)
        return describe_call(batch, self.q, self.k, self.v)

    @functools.cached_property
    def _truth(self) -> tuple[Tensor, ...]:
        q, k, v, dout = (self._last_group(x).double() for x in (self.q, self.k, self.v, self.dout))
        inputs = q.requires_grad_(), k.requires_grad_(), v.requires_grad_()
        out = varlen_attention(*inputs, self.cu_seqlens, causal=True, backend="torch")
        return (out.detach(), *torch.autograd.grad(out, inputs, dout))

    def check(self, results: Sequence[Tensor]) -> None:
        """Raise unless out, dQ, dK and dV are finite, and the last key head's match float64's."""
        for name, got, want in zip(_RESULTS, results, self._truth, strict=True):
            require_close(name, got, want, self.shape)

    def _last_group(self, x: Tensor) -> Tensor:
        return x.detach()[:, -(x.shape[1] // self.shape.kv_heads) :]
