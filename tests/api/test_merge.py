import pytest
import torch

import varattn
from tests.problem import boundaries


def attend(q, k, v, **options):
    cu_q, cu_k = boundaries([len(q)]), boundaries([len(k)])
    return varattn.varlen_attention(
        q, k, v, cu_q, cu_seqlens_k=cu_k, return_lse=True, backend="torch", **options
    )


@pytest.mark.parametrize("sizes", [[9], [4, 5], [0, 6, 0, 3]], ids=str)
@pytest.mark.parametrize("spread", [1, 100])
def test_parts_give_the_whole_and_its_gradients(sizes, spread):
    inputs = [(torch.randn(n, 2, 8).double() * spread).requires_grad_() for n in (5, 9, 9)]
    q, k, v = inputs
    parts = [attend(q, *kv) for kv in zip(k.split(sizes), v.split(sizes), strict=True)]
    got, want = varattn.merge(*zip(*parts, strict=True)), attend(q, k, v)
    torch.testing.assert_close(got, want)
    upstream = [torch.randn_like(x) for x in want]
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, upstream) for x in (got, want)))


def test_a_row_with_no_keys_in_any_part_is_zero_and_passes_nothing_on():
    outs = torch.full((2, 1, 1, 4), torch.nan, requires_grad=True)
    lses = torch.full((2, 1, 1), -torch.inf, requires_grad=True)
    out, lse = varattn.merge(outs, lses)
    assert (out.tolist(), lse.tolist()) == ([[[0] * 4]], [[-torch.inf]])
    grads = torch.autograd.grad((out, lse), (outs, lses), [*map(torch.ones_like, (out, lse))])
    assert all((grad == 0).all() for grad in grads)


def test_batches_in_16_bits_and_compiled():
    q, k = torch.randn(2, 3, 4, 8).bfloat16(), torch.randn(2, 10, 4, 8).bfloat16()
    parts = [varattn.flash_attn_func(q, x, x, return_attn_probs=True)[:2] for x in k.split(6, 1)]
    merge = torch.compile(varattn.merge, fullgraph=True, backend="aot_eager")
    out, lse = merge(*zip(*parts, strict=True))
    want_out, want_lse, _ = varattn.flash_attn_func(q, k, k, return_attn_probs=True)
    torch.testing.assert_close(lse, want_lse)
    torch.testing.assert_close(out, want_out, rtol=0, atol=2**-6)


OUT, LSE = torch.ones(3, 2, 4), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least one"),
        ([OUT, OUT], [LSE], "outs has 2 parts and lses has 1"),
        ([OUT], [LSE.T], r"lses\[0\] has shape \(3, 2\); it must be \(2, 3\)"),
        ([OUT, OUT[:1]], [LSE, LSE[:, :1]], r"outs\[1\] has shape"),
        ([OUT, OUT.half()], [LSE, LSE], r"outs\[1\] is torch.float16"),
        ([OUT], [None], r"lses\[0\] is a NoneType"),
    ],
)
def test_refusals(outs, lses, message):
    with pytest.raises((ValueError, TypeError), match=message):
        varattn.merge(outs, lses)
