"""Unsloth's own attention layers on a packed row, with varattn and with their own SDPA.

With no GPU, varattn's kernels are those of an emulated T4, and Unsloth's Triton kernels for rotary
positions and norms are left out.
"""

import contextlib
import importlib
import os
from unittest import mock

import pytest
import torch

ON_A_GPU = torch.cuda.is_available()
if not ON_A_GPU:
    os.environ["UNSLOTH_ALLOW_CPU"] = "1"
importlib.import_module("unsloth")  # it must come before transformers
WITHOUT_TRITON = {
    "fast_rope_embedding": lambda q, k, *_, **__: (q, k),
    "fast_qk_norm_rope": lambda q_norm, k_norm, q, k, *_: (
        q_norm(q).transpose(1, 2),
        k_norm(k).transpose(1, 2),
    ),
}


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen3", "Gemma2"])
def test_a_packed_row_reaches_the_kernels(family, monkeypatch):
    import transformers
    from unsloth.utils import attention_dispatch

    from tests.targets import target_named
    from varattn import ops
    from varattn.integrations.unsloth import enable

    theirs = importlib.import_module(f"unsloth.models.{family.lower()}")
    sizes = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family.lower(), **sizes)
    config.sliding_window = 12 if family in ("Mistral", "Gemma2") else None
    if family == "Gemma2":
        config.attn_logit_softcapping, config.query_pre_attn_scalar = 0.5, 16
    upstream = importlib.import_module(
        f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    )
    device = "cuda" if ON_A_GPU else "cpu"
    torch.manual_seed(0)
    layer = getattr(upstream, f"{family}Attention")(config, 0).to(device, torch.float16)
    x, dout = torch.randn(2, 1, 64, 128, dtype=torch.float16, device=device)
    cos, sin = x.new_ones(64, 32), x.new_zeros(64, 32)
    layer.rotary_emb = mock.Mock(**{"get_cached.return_value": (cos, sin)})
    layer.apply_qkv = theirs.original_apply_qkv
    layer.apply_o = theirs.original_apply_o

    def results(lengths):
        inputs, lengths = (
            x.clone().requires_grad_(),
            lengths and torch.tensor(lengths, device=device),
        )
        forward = getattr(theirs, f"{family}Attention_fast_forward")
        how = {"packed_seq_lengths": lengths, "use_sliding_window": True}
        out = forward(layer, inputs, position_embeddings=(cos, sin), **how)[0]
        return out.detach().clone(), *torch.autograd.grad(out, inputs, dout.clone())

    def by_transformers(lengths):
        """With no flash-attn, Unsloth's own Gemma 2 does not keep documents apart."""
        sizes, token = torch.tensor([*lengths, 64 - sum(lengths)]), torch.arange(64)
        document, distance = torch.repeat_interleave(sizes), token[:, None] - token
        seen = (document[:, None] == document) & (distance >= 0) & (distance < 12)
        mask, inputs = torch.where(seen, 0, -torch.inf).to(x), x.clone().requires_grad_()
        config._attn_implementation = "eager"
        out = upstream_forward(layer, inputs, (cos[None], sin[None]), mask[None, None])[0]
        return out.detach(), *torch.autograd.grad(out, inputs, dout)

    upstream_forward, right = (
        type(layer).forward,
        by_transformers if family == "Gemma2" else results,
    )
    monkeypatch.setattr(attention_dispatch, "_run_attention", attention_dispatch._run_attention)
    with contextlib.ExitStack() as stack:
        if not ON_A_GPU:
            for name, plain in WITHOUT_TRITON.items():
                monkeypatch.setattr(theirs, name, plain, raising=False)
            monkeypatch.setenv(
                "VARATTN_BACKEND", stack.enter_context(target_named("cuda-turing")).backend
            )
        want, leaking = right([30, 5, 26]), right([64])
        enable()
        spy = stack.enter_context(mock.patch.object(ops, "attend", wraps=ops.attend))
        got = results([30, 5, 26])
        boundaries = spy.call_args.args[0].cu_q.tolist()
        if family == "Gemma2":  # its softcap takes rows that are not packed to varattn too
            torch.testing.assert_close(results(None), leaking, rtol=0, atol=4e-3)
            monkeypatch.setattr(attention_dispatch, "_ring_attention_active", lambda: True)
            with pytest.raises(NotImplementedError, match="would drop this model's softcap"):
                results(None)
    assert boundaries == [0, 30, 35, 61, 64]  # the last are pads
    torch.testing.assert_close(got, want, rtol=0, atol=4e-3)
    assert (leaking[0] - want[0]).abs().max() > 0.1
