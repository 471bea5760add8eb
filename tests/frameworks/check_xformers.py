"""xformers' flash operator on the stand-in. With no GPU, it is told that it runs on a CPU too."""

import pytest
import torch
import xformers.ops
from xformers.ops.fmha import attn_bias, flash

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    flash.FwOp.SUPPORTED_DEVICES.add("cpu")
    for op in (flash._flash_fwd, flash._flash_bwd):
        op.register_kernel("cpu")(op._init_fn)

PACK = attn_bias.BlockDiagonalMask.from_seqlens([9, 20, 3])
BIASES = {
    "none": None,
    "causal": attn_bias.LowerTriangularMask(),
    "packed": PACK,
    "packed and causal": PACK.make_causal(),
    "packed with a window": PACK.make_local_attention(4),
}


def plainly(q, k, v, bias):
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    mask = bias and bias.materialize((1, 1, q.shape[2], k.shape[2]), device=DEVICE)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).half()


def draw(*shape):
    return torch.randn(*shape, 4, 32, dtype=torch.float16, device=DEVICE)


@pytest.mark.parametrize("name", BIASES)
def test_outputs_and_gradients(name):
    assert "varattn" in flash.FwOp.VERSION
    *qkv, dout = (x.clone().requires_grad_() for x in draw(4, 1, 32))
    got = xformers.ops.memory_efficient_attention(*qkv, BIASES[name], op=(flash.FwOp, flash.BwOp))
    want = plainly(*qkv, BIASES[name])
    got, want = ([x, *torch.autograd.grad(x, qkv, dout)] for x in (got, want))
    torch.testing.assert_close(got, want, rtol=0, atol=4e-3)


@pytest.mark.parametrize("paged", [False, True])
def test_decoding_over_a_cache(paged):
    kind = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
    bias, q, (k, v) = kind.from_seqlens([1, 2], 512, [300, 7]), draw(1, 3), draw(2, 1, 1024)
    want = plainly(q, k, v, bias)
    if paged:
        table = torch.tensor([[3, 2], [1, 0]], dtype=torch.int32, device=DEVICE)
        bias = bias.make_paged(
            table, 256, attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        )
        k, v = (x.unflatten(1, (4, 256)).flip(1).flatten(1, 2) for x in (k, v))
    got = xformers.ops.memory_efficient_attention_forward(q, k, v, bias, op=flash.FwOp)
    torch.testing.assert_close(got, want, rtol=0, atol=4e-3)
