"""The stand-in's own functions. tests/project/test_stand_in.py imports them as `flash_attn`."""

import inspect

import pytest
import torch

import varattn
from tests.api.test_kvcache import turned
from tests.problem import boundaries
from tests.targets import one_process, with_dropout
from varattn.integrations.flash_attn import flash_attn_interface as interface
from varattn.integrations.flash_attn.layers import rotary as layers
from varattn.integrations.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from varattn.integrations.flash_attn.ops.triton.rotary import apply_rotary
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


ANGLES = torch.linspace(0, 5, 20).view(5, 4)
TABLE = (ANGLES.cos(), ANGLES.sin())
SOURCES = {
    "a leaf": lambda x: x,
    "a result": lambda x: x * 2,
    "a slice": lambda x: (x * 2)[:1],
    "from unbind": lambda x: torch.stack([x, x * 2]).unbind()[1],
    "from split": lambda x: (x * 2).split(1)[1],
}
IN_PLACE = {
    "apply_rotary_emb": lambda x: apply_rotary_emb(x, *TABLE, inplace=True),
    "apply_rotary": lambda x: apply_rotary(x, *TABLE, inplace=True),
    "qkv": lambda x: layers.apply_rotary_emb_qkv_(x, *TABLE, num_heads_q=6),
    "kv": lambda x: layers.apply_rotary_emb_kv_(x.unflatten(2, (2, 4)), *TABLE).flatten(2, 3),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("name", "heads"), list(zip(IN_PLACE, (8, 8, 7, 4), strict=True)))
def test_rotary_in_place_on_any_tensor(source, name, heads):
    leaf = torch.randn(2, 5, 8, 16, requires_grad=True)
    x = SOURCES[source](leaf).clone()
    want = torch.cat([apply_rotary_emb(x[:, :, :heads], *TABLE), x[:, :, heads:]], 2)
    dout = torch.randn_like(want)
    (want_grad,) = torch.autograd.grad(want, leaf, dout)
    got = IN_PLACE[name](x := SOURCES[source](leaf))
    torch.testing.assert_close((got, x), (want, want))
    torch.testing.assert_close(torch.autograd.grad(got, leaf, dout)[0], want_grad)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_backward_that_needed_the_values_before_a_rotation_raises(needs_grad):
    x, weight = torch.randn(1, 5, 2, 16, requires_grad=needs_grad), torch.ones(16).requires_grad_()
    loss = (x * weight).sum()
    apply_rotary_emb(x, *TABLE, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_rotary_module_ignores_autocast():
    rotary, qkv = RotaryEmbedding(8), torch.randn(1, 5, 3, 2, 16, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.float16):
        got = rotary(qkv.clone()), *rotary(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone())
    want = rotary(qkv)
    assert all(map(torch.equal, got, (want, want[:, :, 0], want[:, :, 1:])))


def test_apply_rotary_inside_a_function_leaves_the_sibling_views_usable():
    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return apply_rotary(x, *TABLE, inplace=True)

        @staticmethod
        def backward(ctx, dout):
            return apply_rotary(dout, *TABLE, conjugate=True)

    def gradient(rotate):
        q, k = (leaf * 2).unbind()
        return torch.autograd.grad((rotate(q) * k).sum(), leaf)

    leaf = torch.randn(2, 1, 5, 3, 16, requires_grad=True)
    want = gradient(lambda q: layers.apply_rotary_emb_torch(q, *TABLE))
    torch.testing.assert_close(gradient(Rotate.apply), want)


def test_rotary_with_a_table_for_the_keys_and_one_for_each_row():
    qkv, of_keys = torch.randn(2, 5, 3, 2, 16), (ANGLES.sin(), ANGLES.cos())
    q, k, v = qkv.unbind(2)
    want = torch.stack(
        [apply_rotary_emb(q, *TABLE, True), apply_rotary_emb(k, *of_keys, True), v], 2
    )
    by_row = [x.expand(2, -1, -1) for x in TABLE]
    torch.testing.assert_close(layers.apply_rotary_emb_torch(q, *by_row, True), want[:, :, 0])
    torch.testing.assert_close(layers.apply_rotary_emb_qkv_(qkv, *TABLE, *of_keys, True), want)


@pytest.mark.parametrize("packed", [False, True])
def test_the_compiled_modules_functions_under_autocast(packed):
    gpu, slopes = interface.flash_attn_gpu, torch.rand(4)
    q, k, v, dout = (torch.randn(2, 6, n, 16) for n in (4, 2, 2, 4))

    def attend(*qkv):
        torch.manual_seed(1)
        return varattn.flash_attn_func(*qkv, 0.2, 0.3, False, (3, 1), 2.0, slopes)

    want = [attend(q, k, v), *by_autograd(attend, (q, k, v), dout)]
    mask, cu = (False, 3, 1, 2.0), boundaries([6, 6])
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.float16):
        if packed:
            q, k, v, dout, *want = (x.flatten(0, 1) for x in (q, k, v, dout, *want))
            rest = (slopes, 6, 6, 0.2, 0.3, False, *mask, False, None)
            out, lse, _, state = gpu.varlen_fwd(q, k, v, None, cu, cu, None, None, None, *rest)
            grads = gpu.varlen_bwd(dout, q, k, v, out, lse, None, None, None, cu, cu, *rest, state)
        else:
            rest, out = (slopes, 0.2, 0.3, *mask, False, None), torch.empty_like(q)
            _, lse, _, state = gpu.fwd(q, k, v, out, *rest)
            grads = gpu.bwd(dout, q, k, v, out, lse, None, None, None, *rest, state)
    torch.testing.assert_close([out, *grads[:3]], want)
    with pytest.raises(NotImplementedError, match="no generator"):
        gpu.fwd(q, k, v, None, slopes, 0.2, 0.3, *mask, False, torch.Generator())


def test_num_splits_changes_only_the_rounding():
    q, k, cu = (
        torch.randn(1, 4, 32),
        torch.randn(1024, 2, 32),
        (boundaries([1]), boundaries([1024])),
    )
    one, four = (
        interface._wrapped_flash_attn_varlen_forward(
            q, k, k, *cu, 1, 1024, **OPTIONS, num_splits=n
        )[0]
        for n in (1, 4)
    )
    assert not torch.equal(one, four)
    torch.testing.assert_close(one, four)


def test_unpadding_rows_of_several_sequences():
    from varattn.integrations.flash_attn import bert_padding

    unpad, x = bert_padding.unpad_input_for_concatenated_sequences, torch.arange(12).view(2, 6)
    packed, indices, cu, longest = unpad(x, torch.tensor([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]]))
    assert packed.tolist() == indices.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert (cu.tolist(), cu.dtype, longest) == ([0, 2, 5, 9], torch.int32, 4)
    with pytest.raises(ValueError, match="at most its 6 slots"):
        unpad(x, torch.full((2, 6), 2))


@pytest.mark.filterwarnings("error")  # torch deprecates some collectives
def test_the_padding_helpers_and_the_gather():
    from varattn.integrations.flash_attn import bert_padding  # `make gpu-check` may lack einops

    x, rows = torch.randn(5, 3, requires_grad=True), torch.tensor([3, 0])
    back = bert_padding.index_put_first_axis(bert_padding.index_first_axis(x, rows), rows, 5)
    assert torch.equal(back, x * torch.tensor([1, 0, 0, 1, 0])[:, None])
    with one_process():
        assert torch.equal(torch.autograd.grad(all_gather(x, None), x, back)[0], back)
