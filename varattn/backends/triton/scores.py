"""Device helpers: from q.k to logits and dropout, for a tile either way up.

Logits stay in the units of q.k. Callers subtract the row's maximum before they scale: the compiler
would fuse `x * c - m` into an FMA whose rounding error overflows exp2 when logits are huge.
"""

import triton
import triton.language as tl

from varattn.backends.triton.arguments import Scoring
from varattn.backends.triton.sequence import Band, keys_of_query

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
_DROPOUT_STEP = tl.constexpr(0x9E3779B9)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """total + a @ b in float32, with a rounded to b's dtype. `total` may be None."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32" if V.tf32 else "ieee")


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
    scoring: Scoring, x: tl.tensor, slope: tl.tensor, position: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Softcap, then ALiBi. Also gives the derivative of the logit by q.k."""
    bend = 1.0
    if scoring.softcap is not None:
        t = _tanh(x * (scoring.scale / scoring.softcap))
        x = t * (scoring.softcap / scoring.scale)
        bend = 1.0 - t * t
    if scoring.slopes is not None:
        x = tl.fma(-slope, tl.abs((position - key).to(tl.float32)), x)
    return x, bend


@triton.jit
def mask_keys(
    x: tl.tensor,
    band: Band,
    query: tl.tensor,
    first_key: tl.tensor,
    inner_begin: tl.tensor,
    inner_end: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """-inf in the unseen cells of a (rows, keys) tile. A tile of inner keys skips the work."""
    on_edge = first_key + V.block_n > inner_end
    if V.windowed:
        on_edge |= first_key < inner_begin
    if on_edge:
        begin, end = keys_of_query(band, query)
        column = tl.arange(0, V.block_n)[None, :]
        seen = column < (end - first_key)[:, None]
        if V.windowed:
            seen &= column >= (begin - first_key)[:, None]
        x = tl.where(seen, x, -INFINITY)
    return x


@triton.jit
def kept(scoring: Scoring, token: tl.tensor, head: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which cells dropout keeps: the generator of varattn/dropout.py."""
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
