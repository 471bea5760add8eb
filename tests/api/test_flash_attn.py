"""The flash-attn drop-ins."""

import inspect

import pytest
import torch

import varattn
from tests.problem import boundaries
from varattn import reference

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
BOTH_SIDES = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_varlen_func": f"q, k, v, {BOTH_SIDES}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOTH_SIDES}, {TAIL}",
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "pad_input": "hidden_states, indices, batch, seqlen",
    "cu_seqlens_from_position_ids": "position_ids",
}
CU = boundaries([7, 7])
# Each drop-in's leading arguments, from qkv of shape (2, 7, 3, H, D).
LEADING = {
    "flash_attn_varlen_func": lambda x: (*x.flatten(0, 1).unbind(1), CU, CU, 7, 7),
    "flash_attn_varlen_qkvpacked_func": lambda x: (x.flatten(0, 1), CU, 7),
    "flash_attn_varlen_kvpacked_func": lambda x: (
        *(x.flatten(0, 1)[:, 0], x.flatten(0, 1)[:, 1:]),
        *(CU, CU, 7, 7),
    ),
    "flash_attn_func": lambda x: x.unbind(2),
    "flash_attn_qkvpacked_func": lambda x: (x,),
    "flash_attn_kvpacked_func": lambda x: (x[:, :, 0], x[:, :, 1:]),
}


def test_the_public_names_and_signatures():
    assert set(varattn.__all__) == {
        *SIGNATURES,
        "varlen_attention",
        "VarlenAttention",
        "Plan",
        "autopack",
        "balance",
        "check_packing",
        "context_parallel",
        "context_parallel_attention",
        "context_parallel_batch",
        "flash_attn_with_kvcache",  # its signature is in test_kvcache.py
        "merge",
        "partition",
        "PerformanceWarning",
        "stats",
    }
    for name, want in SIGNATURES.items():
        parameters = inspect.signature(getattr(varattn, name)).parameters.values()
        assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == want


@pytest.mark.parametrize("name", LEADING)
@pytest.mark.parametrize("causal", [False, True])
def test_every_option_reaches_the_kernel(name, causal):
    qkv, slopes = torch.randn(2, 7, 3, 4, 8, requires_grad=True), torch.rand(2, 4)
    function, leading = getattr(varattn, name), LEADING[name](qkv)
    torch.manual_seed(1)
    out, lse, probs = function(*leading, 0.2, 0.3, causal, (3, 1), 2.0, slopes, True, True)
    torch.manual_seed(1)
    want, want_lse = reference.attention(
        *qkv.flatten(0, 1).unbind(1), CU, dropout_p=0.2, seed=torch.randint(2**62, (1,)),
        softmax_scale=0.3, causal=causal, window_size=(3, 1), softcap=2.0, alibi_slopes=slopes,
    )  # fmt: skip
    if "varlen" not in name:
        want, want_lse = want.view(2, 7, 4, 8), want_lse.view(4, 2, 7).transpose(0, 1)
    assert probs is None
    assert function(*leading).shape == want.shape
    torch.testing.assert_close((out, lse), (want, want_lse))
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), qkv) for x in (out, want)))


def test_a_batch_with_more_keys_than_queries():
    q, k = torch.randn(2, 3, 4, 8), torch.randn(2, 9, 2, 8)
    flat = (x.flatten(0, 1) for x in (q, k, k))
    cu_k = boundaries([9, 9])
    want, _ = reference.attention(*flat, boundaries([3, 3]), cu_seqlens_k=cu_k, causal=True)
    torch.testing.assert_close(varattn.flash_attn_func(q, k, k, causal=True), want.view_as(q))


def test_refusals():
    q = torch.ones(14, 2, 8)
    with pytest.raises(ValueError, match="block_table"):
        varattn.flash_attn_varlen_func(q, q, q, CU, CU, 7, 7, block_table=CU)
    with pytest.raises(ValueError, match=r"qkv has shape \(14, 2, 2, 8\)"):
        varattn.flash_attn_varlen_qkvpacked_func(torch.ones(14, 2, 2, 8), CU, 7)
    with pytest.raises(ValueError, match="one batch size"):
        varattn.flash_attn_func(q.view(2, 7, 2, 8), q[None], q[None])


@pytest.mark.parametrize("name", LEADING)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_changes_nothing(name, dtype):
    qkv = torch.randn(2, 7, 3, 4, 8, dtype=dtype)
    qkv[:, :, 2] *= 2**17  # past float16's range
    function, leading = getattr(varattn, name), LEADING[name](qkv)
    with torch.autocast("cpu", torch.float16):
        got = function(*leading)
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(got, function(*leading), rtol=0, atol=0)


def test_autocast_when_compiled_and_with_mixed_dtypes():
    q = torch.randn(2, 7, 4, 8, dtype=torch.bfloat16)
    compiled = torch.compile(varattn.flash_attn_func, fullgraph=True, backend="aot_eager")
    want = varattn.flash_attn_func(q, q, q)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(compiled(q, q, q), want)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(varattn.flash_attn_func(q.float(), q, q), want)


@pytest.mark.parametrize("name", LEADING)
def test_none_is_false(name):
    function, leading = getattr(varattn, name), LEADING[name](torch.randn(2, 7, 3, 4, 8))
    got = function(*leading, causal=None, deterministic=None, return_attn_probs=None)
    assert torch.equal(got, function(*leading))
