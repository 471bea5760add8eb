"""Bad arguments get an error that names them."""

import re

import numpy as np
import pytest
import torch

import varattn
from tests.targets import BACKENDS, target_named


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def call(size=8, keys=6, **changes):
    q, k = torch.ones(6, 4, size), torch.ones(keys, 2, size)
    arguments = {"q": q, "k": k, "v": k}
    return varattn.varlen_attention(**{**arguments, "cu_seqlens": ints(0, 2, 6), **changes})


HUGE = torch.ones(1, 4, 8).expand(2**30, 4, 8)
BAD_ARGUMENTS = [
    ({"q": np.ones((6, 4, 8))}, TypeError, "q is a ndarray"),
    ({"q": torch.ones(1, 6, 4, 8)}, ValueError, "q has shape (1, 6, 4, 8)"),
    ({"q": torch.ones(6, 4, 8, dtype=torch.int32)}, TypeError, "q is torch.int32"),
    ({"q": torch.ones(6, 3, 8)}, ValueError, "q has 3 heads and k has 2"),
    ({"q": HUGE}, ValueError, "q has 1073741824 tokens x 2 heads"),
    ({"k": torch.ones(6, 2, 4)}, ValueError, "k has head size 4"),
    ({"k": torch.ones(6, 2, 8, device="meta")}, ValueError, "k is on meta"),
    ({"v": torch.ones(5, 2, 8)}, ValueError, "v has shape (5, 2, 8)"),
    ({"v": torch.ones(6, 2, 0)}, ValueError, "head sizes 8 and 0"),
    ({"v": torch.ones(6, 2, 8).bfloat16()}, TypeError, "torch.autocast"),
    ({"cu_seqlens": [0, 6]}, TypeError, "cu_seqlens is a list"),
    ({"cu_seqlens": ints()}, ValueError, "cu_seqlens has 0 entries"),
    ({"cu_seqlens": ints(0, 6).float()}, TypeError, "cu_seqlens is torch.float32"),
    ({"cu_seqlens": ints(0, 6)[None]}, ValueError, "cu_seqlens has shape (1, 2)"),
    ({"cu_seqlens": ints(0, 6).to("meta")}, ValueError, "cu_seqlens is on meta"),
    ({"cu_seqlens_k": ints(0, 6)}, ValueError, "cu_seqlens_k has 2 entries"),
    ({"seqused_q": ints(1)}, ValueError, "seqused_q has 1 entries"),
    ({"max_seqlen": -1}, ValueError, "max_seqlen is -1"),
    ({"max_seqlen": 4.5}, TypeError, "max_seqlen is 4.5"),
    ({"max_seqlen_k": ints(2, 4)}, TypeError, "max_seqlen_k is a torch.int32 tensor"),
    ({"causal": "no"}, TypeError, "causal is 'no'"),
    ({"return_lse": None}, TypeError, "return_lse is None"),
    ({"window_size": 4}, TypeError, "window_size is 4"),
    ({"window_size": (-2, 0)}, ValueError, "window_size is (-2, 0)"),
    ({"window_size": (1.5, 0)}, TypeError, "window_size[0] is 1.5"),
    ({"softmax_scale": float("nan")}, ValueError, "softmax_scale is nan"),
    ({"softmax_scale": torch.tensor(1.0)}, TypeError, "softmax_scale is tensor"),
    ({"softcap": False}, TypeError, "softcap is False"),
    ({"softcap": [1.0]}, TypeError, "softcap is [1.0]"),
    ({"return_lse": 0.0}, TypeError, "return_lse is 0.0"),
    ({"v": None}, TypeError, "v is a NoneType"),
    ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
    ({"softcap": float("inf")}, ValueError, "softcap is inf"),
    ({"dropout_p": 1.0}, ValueError, "dropout_p is 1.0"),
    ({"alibi_slopes": torch.ones(3, 4)}, ValueError, "must be (4,) or (2, 4)"),
    ({"sinks": torch.ones(2)}, ValueError, "sinks has shape (2,)"),
    ({"sinks": ints(1, 1, 1, 1)}, TypeError, "sinks is torch.int32"),
    ({"backend": "flash"}, ValueError, "backend is 'flash'"),
    ({"backend": 3}, TypeError, "backend is 3"),
]
BAD_BOUNDARIES = [
    ({"cu_seqlens": ints(0, 4, 2)}, "cu_seqlens falls from 4 to 2"),
    ({"cu_seqlens": ints(-1, 2, 6)}, "cu_seqlens starts at -1"),
    ({"cu_seqlens": ints(0, 2, 7)}, "cu_seqlens ends at 7"),
    ({"cu_seqlens": torch.tensor([0, 2, 2**32 + 6])}, "cu_seqlens ends at 4294967302"),
    ({"cu_seqlens_k": ints(0, 2, 9)}, "cu_seqlens_k ends at 9"),
    ({"keys": 5}, "cu_seqlens (also the keys') ends at 6"),
    ({"seqused_q": ints(3, 4)}, "seqused_q[0] is 3"),
    ({"seqused_k": ints(2, -1)}, "seqused_k[1] is -1"),
]


@pytest.mark.parametrize(("changes", "kind", "words"), BAD_ARGUMENTS)
def test_bad_argument(changes, kind, words):
    call()  # a launch that is ready for a like call must not let it through
    with pytest.raises(kind, match=re.escape(words)):
        call(**changes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("changes", "words"), BAD_BOUNDARIES)
def test_bad_boundaries_on_the_cpu(backend, changes, words):
    with (
        target_named(backend) as target,
        torch.autocast("cpu", torch.float16),
        pytest.raises(ValueError, match=re.escape(words)),
    ):
        call(target.size(8), backend=backend, **changes)


def test_bad_environment(monkeypatch):
    monkeypatch.setenv("VARATTN_CHECK", "yes")
    with pytest.raises(ValueError, match="VARATTN_CHECK is 'yes'"):
        call()


def test_numpy_scalars_lists_and_strided_indices_are_taken(target):
    q = torch.randn(9, 2, target.size(8), device=target.device, dtype=target.dtype())
    cu = ints(0, -1, 4, -1, 9).to(target.device)[::2]
    got = varattn.varlen_attention(
        q, q, q, cu, np.int64(5), window_size=[np.int32(2), 0], softmax_scale=np.float32(0.5),
        backend=target.backend,
    )  # fmt: skip
    want = varattn.varlen_attention(
        q, q, q, cu.clone(), 5, window_size=(2, 0), softmax_scale=0.5, backend=target.backend
    )
    assert torch.equal(got, want)


def test_the_public_function_checks_too():
    with pytest.raises(ValueError, match="q has shape"):
        varattn.VarlenAttention.apply(*[torch.ones(3, 8)] * 3, ints(0, 3), 3, True, None)
