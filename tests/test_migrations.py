"""Files that were saved with varattn 0.1.0 still load and run."""

import functools
import importlib
import pickle

import pytest
import torch

import varattn
from tests import ROOT
from tests.problem import boundaries
from varattn import reference


def with_gradients(outputs, inputs):
    return *outputs, *torch.autograd.grad(sum(x.square().sum() for x in outputs), inputs)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_exported_program(compiled):
    """Exported at commit de6b544 with torch 2.11. It makes the call that the reference makes."""
    program = torch.export.load(ROOT / "tests" / "released" / "layer.pt2")
    assert "varattn.forward.default" in str(program.graph)
    layer = program.module()
    if compiled:
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    q, k, v, sinks = inputs = leaves((9, 4, 8), (9, 2, 8), (9, 2, 8), (4,))
    cu = boundaries([7, 2])
    want = reference.attention(q, k, v, cu, sinks, causal=True, window_size=(3, 0), softcap=4.0)
    got = layer(q, k, v, cu, sinks)
    torch.testing.assert_close(with_gradients(got, inputs), with_gradients(want, inputs))


@pytest.mark.parametrize("holes", [False, True])
def test_the_ops_as_an_exported_transformers_model_calls_them(holes):
    importlib.import_module("varattn.hf.traced")  # as transformers does, which such a program needs
    q, k, v = inputs = leaves((9, 2, 8), (9, 2, 8), (9, 2, 8))
    real = torch.arange(9) != 4 if holes else None
    rows = (None if real is None else real[None], *[None] * 5, torch.tensor(0), 1, 9, 9, 0, True)
    table, extent = torch.ops.varattn.cut(*rows, q.device)
    fields = (
        *table[:2],
        *table[2:, :-1],
        *[None] * 3,
        extent,
        real,
        0,
        0,
        2,
        0,
        0.3,
        0.0,
        0.0,
        None,
    )
    out, _, stats = torch.ops.varattn.forward(q, k, v, *fields)

    seen = torch.ones(9, 9, dtype=torch.bool).tril().triu(-2) & (real if holes else True)
    by_head = (x.transpose(0, 1) for x in inputs)
    want = torch.nn.functional.scaled_dot_product_attention(*by_head, seen, scale=0.3)
    want = with_gradients([want.transpose(0, 1)], inputs)
    torch.testing.assert_close(with_gradients([out], inputs), want)
    with torch.no_grad():
        grads = torch.ops.varattn.backward(2 * out, None, out, stats, q, k, v, *fields)
    torch.testing.assert_close(grads[:3], want[1:])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("attention", "varlen_attention"),
        ("attention", "VarlenAttention"),
        ("compat", "flash_attn_varlen_func"),
        ("packing", "pad_input"),
    ],
)
def test_a_pickled_reference_to_a_public_name(module, name):
    assert pickle.loads(f"cvarattn.{module}\n{name}\n.".encode()) is getattr(varattn, name)


def test_the_hooks_that_a_pickled_model_holds():
    from tests.models import assert_close, examples, flattened, one_by_one, pair

    hooks = importlib.import_module("varattn.hf.batches")
    eager, ours = pair("stablelm")  # it needs the hooks to get its boundaries
    for model in (ours, ours.model):
        ((key, enter),) = model._forward_pre_hooks.items()
        model._forward_pre_hooks[key] = functools.partial(hooks._enter, enter.args[0], True)
        assert list(model._forward_hooks.values()) == [hooks._leave]
    rows = examples([4, 5])
    assert_close(ours(**flattened(rows)).logits[0], one_by_one(eager, rows))
