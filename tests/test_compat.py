"""The flash-attn drop-ins and the packing helpers."""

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
    assert set(varattn.__all__) == {*SIGNATURES, "varlen_attention", "VarlenAttention"}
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


def test_unpad_and_pad():
    x = torch.randn(3, 4, 2, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    packed, indices, cu, longest, used = varattn.unpad_input(x, mask)
    assert (indices.tolist(), cu.tolist(), used.tolist()) == (
        [0, 1, 9, 10, 11],
        [0, 2, 2, 5],
        [2, 0, 3],
    )
    assert (longest, cu.dtype, used.dtype) == (3, torch.int32, torch.int32)
    padded = varattn.pad_input(packed, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(
        torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float()
    )

    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, _, cu, _, used = varattn.unpad_input(x, mask, unused)
    assert (cu.tolist(), used.tolist()) == ([0, 3, 4, 7], [2, 0, 3])


def test_bad_packing_arguments():
    x, mask = torch.ones(1, 3, 2), torch.tensor([[0, 1, 1]])
    with pytest.raises(ValueError, match="attention_mask has shape"):
        varattn.unpad_input(x, mask.T)
    with pytest.raises(ValueError, match="values other than 0 and 1"):
        varattn.unpad_input(x, mask * 2)
    with pytest.raises(ValueError, match="unused_mask marks a slot at or before"):
        varattn.unpad_input(x, mask, 1 - mask)
    with pytest.raises(ValueError, match="indices run from 0 to 3"):
        varattn.pad_input(x[0], torch.tensor([0, 1, 3]), 1, 3)
    with pytest.raises(ValueError, match=r"position_ids has shape \(3, 1, 256\)"):
        varattn.cu_seqlens_from_position_ids(torch.arange(256).expand(3, 1, 256))


@pytest.mark.parametrize(
    ("ids", "cu", "longest"),
    [
        ([0, 1, 2, 0, 1], [0, 3, 5], 3),
        ([5, 6, 7], [0, 3], 3),
        ([2, 3, 4, 2, 3], [0, 3, 5], 3),
        ([0, 1, 2, 10, 11], [0, 5], 5),
        ([0, 0, 0], [0, 1, 2, 3], 1),
        ([[0, 1, 2], [3, 4, 0]], [0, 3, 5, 6], 3),
        ([], [0], 0),
    ],
)
def test_boundaries_from_position_ids(ids, cu, longest):
    got, got_longest = varattn.cu_seqlens_from_position_ids(torch.tensor(ids, dtype=torch.int64))
    assert (got.tolist(), got.dtype, got_longest, type(got_longest)) == (
        cu,
        torch.int32,
        longest,
        int,
    )
