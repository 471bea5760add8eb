"""The stand-in's own functions. tests/project/test_stand_in.py imports them as `flash_attn`."""

import inspect

import pytest
import torch

import varattn
from tests.api.test_kvcache import turned
from tests.problem import boundaries
from tests.targets import one_process, with_dropout
from varattn.integrations.flash_attn import flash_attn_interface as interface
from varattn.integrations.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from varattn.integrations.flash_attn.utils.distributed import all_gather

OPTIONS = {"dropout_p": 0.0, "softmax_scale": 0.2, "causal": False, "softcap": 0.0}
OPTIONS |= {"window_size_left": -1, "window_size_right": -1, "alibi_slopes": None}


def test_ring_attention_can_read_the_signatures():
    """It uses `getfullargspec`, which does not see through a decorator."""
    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        function = getattr(interface, f"_flash_attn_{name}")
        assert set(OPTIONS) < set(inspect.getfullargspec(function).args)


def by_autograd(function, inputs, dout):
    inputs = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*inputs), inputs, dout)


@with_dropout
def test_blocks_of_keys_with_the_merged_output_give_the_whole_gradient(target, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", target.backend)
    q, k, v, dout = (
        torch.randn(2, 24, n, 32).to(target.device, target.dtype()) for n in (4, 2, 2, 4)
    )
    want = by_autograd(lambda *x: varattn.flash_attn_func(*x, softmax_scale=0.2), (q, k, v), dout)
    blocks = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    parts = [interface._flash_attn_forward(q, *x, **OPTIONS, return_softmax=False) for x in blocks]
    out, lse = varattn.merge([x[0] for x in parts], [x[1] for x in parts])
    dq, dk, dv = torch.empty_like(torch.stack([q, q])), torch.empty_like(k), torch.empty_like(v)
    for block, *grads in zip(blocks, dq, dk.chunk(2, 1), dv.chunk(2, 1), strict=True):
        interface._flash_attn_backward(
            dout, q, *block, out, lse, *grads, **OPTIONS, deterministic=False
        )
    tolerance = 4 * torch.finfo(q.dtype).eps + 5e-6
    torch.testing.assert_close((dq.sum(0), dk, dv), want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_a_pack_with_every_option_and_a_query_that_sees_no_key(scale):
    q, k, v, dout = (torch.randn(*x, 16) for x in ((20, 4), (14, 2), (14, 2), (20, 4)))
    sizes = (boundaries([12, 8]), boundaries([5, 9]), 12, 9)
    options = {"dropout_p": 0.3, "softmax_scale": scale, "causal": True, "softcap": 3.0}
    options["alibi_slopes"] = torch.rand(4)
    torch.manual_seed(1)
    want = by_autograd(
        lambda *x: varattn.flash_attn_varlen_func(*x, *sizes, window_size=(3, 0), **options),
        *((q, k, v), dout),
    )
    options |= {"window_size_left": 3, "window_size_right": 0}
    torch.manual_seed(1)
    out, lse, _, state = interface._flash_attn_varlen_forward(q, k, v, *sizes, **options)
    grads, options["deterministic"] = tuple(map(torch.empty_like, (q, k, v))), True

    def backward(lse=lse, **how):
        return interface._flash_attn_varlen_backward(
            dout, q, k, v, out, lse, *grads, *sizes, **options, **how
        )

    torch.testing.assert_close(backward(rng_state=state), (dout * out).sum(2).T)
    torch.testing.assert_close(grads, want)
    with pytest.raises(ValueError, match="rng_state is None"):
        backward()
    with pytest.raises(ValueError, match=r"softmax_lse is \(20, 4\)"):
        backward(lse.T, rng_state=state)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_on_batches_and_packs(interleaved):
    x, angles, offsets = torch.randn(2, 5, 3, 16), torch.rand(9, 6), torch.tensor([4, 1])
    table = (angles.cos(), angles.sin(), interleaved)
    want = torch.stack([turned(x[b], offsets[b] + torch.arange(5), *table) for b in (0, 1)]).float()
    torch.testing.assert_close(apply_rotary_emb(x, *table, seqlen_offsets=offsets), want)
    pack = x.flatten(0, 1)
    assert apply_rotary_emb(pack, *table, True, offsets, boundaries([5, 5]), 5) is pack
    torch.testing.assert_close(x, want)
    with pytest.raises(ValueError, match="cos has 9 positions, and a token's is 9"):
        apply_rotary_emb(x, *table, seqlen_offsets=5)


def test_the_rotary_module_in_each_layout():
    rotary, qkv = RotaryEmbedding(8, base=100.0), torch.randn(1, 5, 3, 2, 16, requires_grad=True)
    angles = torch.arange(7.0)[:, None] * 100.0 ** (-torch.arange(4) / 4)
    q, k, v = qkv.unbind(2)
    q, k = (
        turned(x[0], 2 + torch.arange(5), angles.cos(), angles.sin(), False)[None] for x in (q, k)
    )
    want = torch.stack([q.float(), k.float(), v], 2)
    got = rotary(qkv.clone(), seqlen_offset=2)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, qkv, want)[0], qkv)  # it is orthogonal
    grouped = rotary(qkv.flatten(2, 3).clone(), seqlen_offset=torch.tensor([2]), num_heads_q=2)
    torch.testing.assert_close(grouped, want.flatten(2, 3))
    apart = rotary(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 2)
    torch.testing.assert_close(apart, (want[:, :, 0], want[:, :, 1:]))
    with pytest.raises(NotImplementedError, match="xPos"):
        RotaryEmbedding(8, scale_base=512)


@pytest.mark.filterwarnings("error")  # torch deprecates some collectives
def test_the_padding_helpers_and_the_gather():
    from varattn.integrations.flash_attn import bert_padding  # `make gpu-check` may lack einops

    x, rows = torch.randn(5, 3, requires_grad=True), torch.tensor([3, 0])
    back = bert_padding.index_put_first_axis(bert_padding.index_first_axis(x, rows), rows, 5)
    assert torch.equal(back, x * torch.tensor([1, 0, 0, 1, 0])[:, None])
    with one_process():
        assert torch.equal(torch.autograd.grad(all_gather(x, None), x, back)[0], back)
