"""The Function and the ops under opcheck, torch.compile, export, checkpointing and autocast."""

import contextlib
import dataclasses
import functools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import varattn
from tests.accuracy import check, judge
from tests.cases import CAUSAL, EVERYTHING, every_feature
from tests.problem import Case, boundaries, draw, solve
from tests.targets import Target, with_dropout
from varattn import reference
from varattn.plan.describe import describe_batch, describe_call


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def leaves(*shapes, **how):
    return [torch.randn(shape, requires_grad=True, **how) for shape in shapes]


def with_gradients(function, *inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.float().square().sum(), inputs)


@pytest.mark.parametrize("features", [False, True])
def test_opcheck(target, features):
    shapes = (9, 4, target.size(16)), (9, 2, target.size(16)), (9, 2, target.size(8)), (4,)
    q, k, v, sinks = leaves(*shapes, device=target.device, dtype=target.dtype())
    cu = boundaries([4, 5]).to(target.device)
    used = cu[1:] - cu[:-1] if features else None
    batch = describe_batch(cu, 5, seqused_k=used, causal=True, backend=target.backend)
    scoring = {"sinks": sinks, "softcap": 3.0}
    if target.backend != "hopper":
        scoring |= {"slopes": sinks.detach(), "dropout_p": 0.2}
    call = describe_call(batch, q, k, v, **(scoring if features else {}))
    report = torch.library.opcheck(torch.ops.varattn.attention_forward, call)
    assert set(report.values()) == {"SUCCESS"}

    call = [x.detach() if isinstance(x, torch.Tensor) else x for x in call]
    out, lse, stats = torch.ops.varattn.attention_forward(*call)
    upstream = (torch.randn_like(out), torch.randn_like(lse) if features else None, out, stats)
    report = torch.library.opcheck(torch.ops.varattn.attention_backward, (*upstream, *call))
    assert set(report.values()) == {"SUCCESS"}


def compile_whole(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def test_ten_packs_compile_once(target):
    compiled, rng = compile_whole(varattn.varlen_attention), random.Random(0)
    for pack in range(10):
        lengths = [rng.randint(1, 30) for _ in range(pack % 4 + 4)]
        case = Case(lengths, heads=(2, 1), size=16, max_seqlen=max(lengths), options=CAUSAL)
        with torch.compiler.set_stance("fail_on_recompile" if pack else "default"):
            check(draw(target.fitted(case)), target, attention=compiled)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="recomp"),
    ):
        solve(
            draw(dataclasses.replace(target.fitted(case), options={})), target, compiled
        )  # the control


def test_every_feature_compiles(target):
    compiled = compile_whole(varattn.varlen_attention)
    check(draw(target.fitted(every_feature(torch.float32))), target, attention=compiled)


def test_layers_that_share_their_options_compile():
    options = {"softmax_scale": 0.3, "softcap": 2.0, "window_size": (2, 0)}

    def layers(x):
        for _ in range(2):
            x = varattn.varlen_attention(x, x * 2, x + 1, CU, **options)
        return x

    inputs = leaves((9, 2, 8))
    got = with_gradients(compile_whole(layers), *inputs)
    torch.testing.assert_close(got, with_gradients(layers, *inputs))


def test_inductor():
    compiled = torch.compile(varattn.varlen_attention, fullgraph=True, dynamic=True)
    case = every_feature(torch.float32, options={**EVERYTHING, "dropout_p": 0.0})
    case.layout, case.max_seqlen = "heads first", torch.tensor(90)
    check(draw(case), Target("cpu"), attention=compiled)


CU, USED = boundaries([4, 5]), torch.tensor([3, 5])
REPEATS = {
    "boundaries": lambda q, k: varattn.flash_attn_varlen_func(q, k, k + 1, CU, CU, 5, 5),
    "seqused": lambda q, k: varattn.varlen_attention(
        q, k, k + 1, CU, seqused_q=USED, seqused_k=USED
    ),
    "k is v": lambda q, k: varattn.varlen_attention(q, k, k, CU),
    "q is k is v": lambda q, k: varattn.varlen_attention(q, q, q, CU) + k,
    "apply": lambda q, k: varattn.VarlenAttention.apply(q, k, k + 1, CU, 5, True, None),
    "batched": lambda q, k: varattn.flash_attn_func(q[None], k[None], k[None], causal=True),
}


@pytest.mark.parametrize("name", REPEATS)
def test_one_tensor_twice_under_fullgraph(name):
    inputs = leaves((9, 2, 8), (9, 2, 8))
    compiled = compile_whole(REPEATS[name])
    torch.testing.assert_close(
        with_gradients(compiled, *inputs), with_gradients(REPEATS[name], *inputs)
    )


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data_under_fullgraph():
    def layer(x, real, starts):
        x, cu = x[real.nonzero()[:, 0]], starts.nonzero()[:, 0]
        return varattn.varlen_attention(x, x * 2, x + 1, cu, cu[-1].item(), causal=True)

    inputs = torch.randn(9, 2, 8), torch.arange(9) > 1, torch.tensor([1, 0, 0, 1, 0, 0, 0, 1])
    torch.testing.assert_close(compile_whole(layer)(*inputs), layer(*inputs))


def test_an_exported_graph_differentiates():
    class Layer(torch.nn.Module):
        def forward(self, q, k):
            return varattn.varlen_attention(q, k, k + 1, CU, causal=True)

    inputs = leaves((9, 2, 8), (9, 2, 8))
    exported = torch.export.export(Layer(), tuple(inputs))
    assert "varattn.attention_forward" in str(exported.graph)
    got = with_gradients(exported.module(), *inputs)
    torch.testing.assert_close(got, with_gradients(Layer(), *inputs))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_takes_every_tensor_as_an_input():
    def layer(q, cu_q, cu_k, used, slopes):
        options = {"cu_seqlens_k": cu_k, "seqused_q": used, "alibi_slopes": slopes}
        return varattn.varlen_attention(q, q * 2, q + 1, cu_q, **options)

    def inputs(first):
        cu = boundaries([first, 9 - first])
        return (
            torch.randn(9, 2, 8),
            cu,
            boundaries([9 - first, first]),
            cu.diff() - 1,
            torch.rand(2),
        )

    traced, others = torch.jit.trace(layer, inputs(4)), inputs(2)
    assert torch.equal(traced(*others), layer(*others))


def test_torch_func_under_compile_is_right_or_raises():
    def loss(q):
        return varattn.varlen_attention(q, q * 2, q + 1, CU).square().sum()

    (q,) = leaves((9, 2, 8))
    compiled = torch.compile(torch.func.grad(loss), backend="aot_eager")
    torch.testing.assert_close(compiled(q.detach()), torch.autograd.grad(loss(q), q)[0])
    tangent = torch.compile(lambda q: torch.func.jvp(loss, (q,), (q,))[1], backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"jvp"):
        tangent(q.detach())


def test_a_tensor_that_outlived_a_torch_func_transform():
    kept = []
    torch.func.grad(lambda x: kept.append(x * 2) or x.sum())(q := torch.randn(9, 2, 8))
    got = varattn.varlen_attention(kept[0], q, q, CU)
    assert torch.equal(got, varattn.varlen_attention(q * 2, q, q, CU))


def test_the_public_function():
    inputs = leaves((9, 4, 8), (9, 2, 8), (9, 2, 8))
    got = with_gradients(lambda *x: varattn.VarlenAttention.apply(*x, CU, 5, True, 0.2), *inputs)
    plain = functools.partial(
        varattn.varlen_attention, cu_seqlens=CU, causal=True, softmax_scale=0.2
    )
    assert all(map(torch.equal, got, with_gradients(plain, *inputs)))


@with_dropout
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(target, reentrant):
    def layer(x):
        cu = CU.to(x.device)
        return varattn.varlen_attention(x, x * 2, x + 1, cu, dropout_p=0.4, backend=target.backend)

    (x,), grads = leaves((9, 2, 16), device=target.device, dtype=target.dtype()), []
    for run in (layer, functools.partial(checkpoint, layer, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x.grad = None
        run(x).square().sum().backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(target, compiled):
    attention = varattn.varlen_attention
    if compiled:
        attention = compile_whole(attention)
    dtype = target.dtype(torch.bfloat16)
    problem = draw(target.fitted(Case([30, 9], dtype=dtype, options=CAUSAL)))
    mixed = dataclasses.replace(problem, q=problem.q.float(), k=problem.k.float())
    with torch.autocast(target.device, dtype):
        results = solve(mixed, target, attention)
    assert results["dq"].dtype == results["dk"].dtype == torch.float32
    judge({**results, "dq": results["dq"].to(dtype), "dk": results["dk"].to(dtype)}, problem)


@pytest.mark.parametrize("mode_in", ["forward", "backward"])
def test_checkpointing_may_recompute_a_layer_by_the_other_route(mode_in):
    """Under a mode a layer goes through the dispatcher, and otherwise it launches directly."""

    def layer(x):
        return varattn.varlen_attention(x, x * 2, x + 1, CU, causal=True)

    def mode(step):
        return torch.device("cpu") if step == mode_in else contextlib.nullcontext()

    (x,) = leaves((9, 2, 8))
    with mode("forward"):
        out = checkpoint(layer, x, use_reentrant=False)
    with mode("backward"):
        got = torch.autograd.grad(out.square().sum(), x)
    assert torch.equal(got[0], with_gradients(layer, x)[1])


def test_autocast_leaves_float64():
    q = torch.randn(9, 2, 8, dtype=torch.float64)
    with torch.autocast("cpu"):
        got = varattn.varlen_attention(q, q, q, CU, backend="torch")
    torch.testing.assert_close(got, reference.attention(q, q, q, CU)[0], rtol=0, atol=1e-14)


def test_gradcheck():
    def attention(q, k, v, sinks):
        return varattn.varlen_attention(
            q, k, v, CU, causal=True, softcap=2.0, sinks=sinks, return_lse=True, backend="torch"
        )

    inputs = leaves((9, 2, 3), (9, 1, 3), (9, 1, 2), (2,), dtype=torch.float64)
    assert torch.autograd.gradcheck(attention, inputs)


def test_slopes_get_no_gradient_and_sinks_keep_their_dtype():
    q, slopes = leaves((9, 2, 8), (2,))
    (sinks,) = leaves((2,), dtype=torch.bfloat16)
    varattn.varlen_attention(q, q, q, CU, alibi_slopes=slopes, sinks=sinks).sum().backward()
    assert slopes.grad is None
    assert sinks.grad.dtype == torch.bfloat16


def test_a_second_derivative_raises():
    """Even where the loss has another path to q, which would hide a missing term."""
    (q,) = leaves((9, 2, 8))
    (dq,) = torch.autograd.grad(varattn.varlen_attention(q, q, q, CU).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()


def test_meta_tensors_and_inference_mode():
    q = torch.ones(9, 2, 8, device="meta")
    assert varattn.varlen_attention(q, q, q[..., :4], CU.to("meta")).shape == (9, 2, 4)
    with torch.inference_mode():
        q = torch.ones(9, 2, 8)
        torch.testing.assert_close(varattn.varlen_attention(q, q, q, CU), q)
