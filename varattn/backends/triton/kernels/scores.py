"""Device helpers: from q.k to logits and dropout, for a tile either way up.

Logits stay in the units of q.k. Callers subtract the row's maximum before they scale: the compiler
would fuse `x * c - m` into an FMA whose rounding error overflows exp2 when logits are huge.
"""

import triton
import triton.language as tl

from varattn.backends.triton.kernels.arguments import Chunks, Scoring
from varattn.backends.triton.kernels.memory import Operand, first_columns, load_columns

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
_DROPOUT_STEP = tl.constexpr(0x9E3779B9)


@triton.jit
def row_products(
    acc: tl.tensor, a: Operand, b: Operand, COLUMNS: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """acc + a @ b.T in float32. `acc` may be None."""
    if COLUMNS.streamed:
        if acc is None:
            acc = tl.full((a.wanted.shape[0], b.wanted.shape[0]), 0.0, tl.float32)
        a_at, b_at = first_columns(a, COLUMNS), first_columns(b, COLUMNS)
        for first in tl.range(0, COLUMNS.size, COLUMNS.streamed):
            x = load_columns(a_at, a.wanted, first, COLUMNS)
            acc = _dot(x, load_columns(b_at, b.wanted, first, COLUMNS).T, acc, V)
    else:
        for i in tl.static_range(len(a)):
            acc = _dot(a[i], b[i].T, acc, V)
    return acc


@triton.jit
def row_dots(a: Operand, b: Operand, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Of each row of a with the same row of b."""
    dots = tl.full((ROWS,), 0.0, tl.float32)
    if COLUMNS.streamed:
        a_at, b_at = first_columns(a, COLUMNS), first_columns(b, COLUMNS)
        for first in tl.range(0, COLUMNS.size, COLUMNS.streamed):
            x = load_columns(a_at, a.wanted, first, COLUMNS).to(tl.float32)
            dots += tl.sum(x * load_columns(b_at, b.wanted, first, COLUMNS).to(tl.float32), 1)
    else:
        for i in tl.static_range(len(a)):
            dots += tl.sum(a[i].to(tl.float32) * b[i].to(tl.float32), 1)
    return dots


@triton.jit
def add_weighted(acc: "Chunks", weights: tl.tensor, rows: "Chunks", V: tl.constexpr) -> "Chunks":
    """acc + weights @ rows, with the weights rounded to the rows' dtype."""
    rounded = weights.to(rows[0].dtype)
    result = ()  # type: Chunks
    for i in tl.static_range(len(rows)):
        result += (_dot(rounded, rows[i], acc[i], V),)
    return result


@triton.jit
def scaled(chunks: "Chunks", factor: tl.tensor) -> "Chunks":
    result = ()  # type: Chunks
    for i in tl.static_range(len(chunks)):
        result += (chunks[i] * factor,)
    return result


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, acc, input_precision="tf32" if V.tf32 else "ieee")


@triton.jit
def slopes_of(
    scoring: Scoring, b: tl.tensor, head: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Each row's ALiBi slope; 0 without ALiBi, or where the row is not live."""
    if scoring.slopes is None:
        slopes = tl.full(head.shape, 0.0, tl.float32)
    else:
        first = scoring.slopes + b.to(tl.int64) * V.slopes_stride
        slopes = tl.load(first + head, mask=live, other=0.0)
    return slopes


@triton.jit
def logits(
    scoring: Scoring,
    mask: tl.tensor,
    a: Operand,
    b: Operand,
    slope: tl.tensor,
    distance: tl.tensor,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """a @ b.T with softcap, ALiBi and an additive mask, and the derivative of that by a @ b.T."""
    if scoring.softcap is None:
        x, softcap_derivative = row_products(mask, a, b, V.qk, V), 1.0
    else:
        t = _tanh(row_products(None, a, b, V.qk, V) * (scoring.scale / scoring.softcap))
        x, softcap_derivative = tl.fma(t, scoring.softcap / scoring.scale, mask), 1.0 - t * t
    if scoring.slopes is not None:
        x = tl.fma(-slope, tl.abs(distance.to(tl.float32)), x)
    return x, softcap_derivative


@triton.jit
def probabilities(
    scoring: Scoring, x: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor
) -> tl.tensor:
    """P again, from the saved statistics.

    Another tile shape may round q.k differently, and one ulp of a huge logit would overflow exp2.
    """
    return tl.exp2(tl.minimum(x - row_max, 0.0) * (scoring.scale * LOG2_E) - log_sum)


@triton.jit
def kept(scoring: Scoring, token: tl.tensor, head: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which score elements dropout keeps: the generator of varattn/backends/dropout.py."""
    seed = tl.load(scoring.seed)
    row_word = _mix(seed.to(tl.uint32) + token.to(tl.uint32))
    row_word = _mix(row_word + head.to(tl.uint32) * _DROPOUT_STEP)
    key_word = _mix((seed >> 32).to(tl.uint32) + key.to(tl.uint32) * _DROPOUT_STEP)
    return (_mix(row_word ^ key_word) >> 1).to(tl.int32) >= scoring.drop_below


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to float32 near 0 too, where the form with exp cancels. Needs no libdevice."""
    u = x * x
    # A minimax fit of (tanh(x) / x - 1) / x^2 for |x| < 0.625, good to 5e-9.
    fit = ((-5.71704451e-3 * u + 2.06505868e-2) * u - 5.37434979e-2) * u + 0.133314913
    near = x + x * u * (fit * u - 0.333332839)
    far = 1.0 - 2.0 / (tl.exp2(tl.abs(x) * (2 * LOG2_E)) + 1.0)
    return tl.where(u < 0.390625, near, tl.where(x < 0, -far, far))
