"""The oracle against PyTorch's own attention and against sums worked out one term at a time."""

import math

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tests.accuracy import check
from tests.problem import Case, boundaries, draw
from tests.targets import Target
from varattn import reference


def test_matches_sdpa():
    q, k, v = (torch.randn(n, h, 8, dtype=torch.float64) for n, h in ((5, 6), (9, 2), (9, 2)))
    out, _ = reference.attention(
        q, k, v, boundaries([5]), cu_seqlens_k=boundaries([9]), causal=True
    )
    by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
    want = scaled_dot_product_attention(*by_head, causal_lower_right(5, 9), enable_gqa=True)
    torch.testing.assert_close(out, want[0].transpose(0, 1))


def test_one_query_term_by_term():
    q = torch.tensor([9.0, 2.0, 9.0], dtype=torch.float64).view(3, 1, 1)
    k = torch.tensor([1.0, -1.0, 0.5, 3.0, 2.0], dtype=torch.float64).view(5, 1, 1)
    out, lse = reference.attention(
        q, k, k * 10, boundaries([3]), torch.tensor([0.75]), cu_seqlens_k=boundaries([5]),
        window_size=(1, 1), softmax_scale=0.5, softcap=2.0, alibi_slopes=torch.tensor([0.25]),
    )  # fmt: skip
    # Query 1 is at position 3, so it sees keys 2, 3 and 4.
    terms = {
        key: math.exp(2 * math.tanh(0.5 * 2 * key / 2) - 0.25 * distance)
        for key, distance in ((0.5, 1), (3.0, 0), (2.0, 1))
    }
    total = sum(terms.values()) + math.exp(0.75)
    assert lse[0, 1].item() == pytest.approx(math.log(total), rel=1e-12)
    assert out[1].item() == pytest.approx(
        sum(10 * x * w for x, w in terms.items()) / total, rel=1e-12
    )


def test_the_hash_has_murmurhash3s_published_values():
    """The hash of an empty key is the finaliser of its seed."""
    got = reference.murmur_finaliser(np.array([0, 1, 2**32 - 1]))
    assert got.tolist() == [0, 0x514E28B7, 0x81F16F39]


def test_control_a_fault_in_the_backends_generator_is_caught(monkeypatch):
    problem = draw(Case([20, 9], options={"dropout_p": 0.3}))
    check(problem, Target("torch"))
    monkeypatch.setattr("varattn.backends.dropout._STEP", 0x9E3779B1)
    with pytest.raises(AssertionError, match="out is"):
        check(problem, Target("torch"))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_no_pattern(p):
    seeds = (n * (2**33 + 12345) for n in range(4))
    kept = torch.stack([reference.dropout_mask(x, 4, slice(0, 256), range(256), p) for x in seeds])
    z = (kept.double() - (1 - p)) / math.sqrt(p * (1 - p))
    limit = 4.5 / math.sqrt(z.numel())  # standard errors
    assert abs(z.mean()) < limit
    for dims in (0, 1, 2, 3, (2, 3)):
        shifts = (1, 1) if dims == (2, 3) else 1
        assert abs((z * z.roll(shifts, dims)).mean()) < limit
    square = z * z.roll(1, 2) * z.roll(1, 3) * z.roll((1, 1), (2, 3))
    assert abs(square.mean()) < limit
