"""diffusers' flash backends on the stand-in, with flash-attn 4 installed beside it."""

import importlib.util

import pytest
import torch
from diffusers import FluxTransformer2DModel
from diffusers.models import attention_dispatch

from varattn import ops


def test_flash_attn_4_is_still_found():
    assert importlib.util.find_spec("flash_attn.cute").origin.endswith("cute/__init__.py")


@pytest.mark.parametrize("backend", ["flash", "flash_varlen"])
def test_a_transformer_gives_its_native_result(backend, monkeypatch):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    inputs = [torch.randn(2, 12, 4), torch.randn(2, 5, 8), torch.randn(2, 8), torch.rand(2)]
    inputs += [torch.rand(12, 3), torch.rand(5, 3)]

    def results(name):
        model.set_attention_backend(name)
        out = model(*inputs).sample
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))

    want, calls, attend = results("native"), [], ops.attend
    monkeypatch.setattr(ops, "attend", lambda *x: calls.append(x) or attend(*x))
    torch.testing.assert_close(results(backend), want, rtol=0, atol=1e-5)
    assert len(calls) == 2


def test_the_two_passes_of_its_context_parallelism():
    class Attend(torch.autograd.Function):
        forward = staticmethod(attention_dispatch._flash_attention_forward_op)
        backward = staticmethod(attention_dispatch._flash_attention_backward_op)

    *qkv, dout = (torch.randn(2, 9, 4, 16, requires_grad=True) for _ in range(4))
    native = attention_dispatch.dispatch_attention_fn(*qkv, backend="native")
    got, want = ([x, *torch.autograd.grad(x, qkv, dout)] for x in (Attend.apply(*qkv), native))
    torch.testing.assert_close(got, want)
