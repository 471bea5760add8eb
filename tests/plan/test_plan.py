"""A plan gives the plain call's bits, works once for many layers, and never goes stale."""

import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import varattn
from tests.accuracy import check, judge
from tests.cases import CAUSAL, every_feature
from tests.problem import LAYOUTS, Case, boundaries, draw, solve
from tools.call_counts import as_on_a_gpu, python_calls
from tools.gpusim import fresh_launches
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import StandInDriver, active
from varattn import backends, reference
from varattn.backends import launch
from varattn.plan import boundaries as checked

BATCH_ARGUMENTS = {"cu_seqlens", "max_seqlen", "cu_seqlens_k", "seqused_q", "seqused_k"}
BATCH_ARGUMENTS |= {"causal", "window_size", "backend"}


class OnePlan:
    """Takes `varlen_attention`'s arguments, and runs every call through the first one's plan."""

    plan = None

    def __call__(self, q, k, v, **options):
        batch = {name: options.pop(name) for name in BATCH_ARGUMENTS & options.keys()}
        self.plan = self.plan or varattn.Plan(**batch)
        return self.plan(q, k, v, **options)


def same_bits(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def test_every_layer_gets_the_plain_calls_bits(target):
    attention = OnePlan()
    for seed in range(2):  # the second layer finds its launch ready
        problem = draw(target.fitted(every_feature(torch.float32)), seed)
        got = check(problem, target, attention=attention)
    with fresh_launches():
        assert same_bits(got, solve(problem, target))


def test_one_plan_serves_layers_that_differ(target):
    """Each differs from the first in one thing that its ready launch assumes."""
    layers = [{}, {"heads": (2, 2)}, {"value_size": 16}, {"unused": (0, 3)}, {"sinks": True}]
    layers += [{"layout": name} for name in LAYOUTS if name not in ("dense", "far apart")]
    layers += [{"alibi": "head"}, {"alibi": "sequence"}, {"loss": "both"}, {}]
    layers += [{"options": {**CAUSAL, "softmax_scale": x}} for x in (0.1, -0.1)]
    layers += [{"dtype": target.dtype(torch.bfloat16)}]
    attention = OnePlan()
    for changes in layers:
        case = Case([9, 4], **{"dtype": torch.float16, "options": CAUSAL, **changes})
        check(draw(target.fitted(case)), target, attention=attention)


def test_plans_of_equal_shapes_keep_their_own_masks():
    q, cu = torch.randn(9, 2, 8), boundaries([4, 5])
    options = [{}, CAUSAL, {"window_size": (1, 0)}, {"cu_seqlens_k": boundaries([5, 4])}]
    options += [{"seqused_q": torch.tensor([1, 2])}, {"seqused_k": torch.tensor([1, 2])}]
    for how in options * 2:
        want, _ = reference.attention(q, q, q, cu, **how)
        torch.testing.assert_close(varattn.Plan(cu, **how)(q, q, q), want)


def test_a_later_layer_checks_chooses_and_reads_nothing(monkeypatch):
    q, plan = torch.randn(9, 2, 8, requires_grad=True), varattn.Plan(boundaries([4, 5]))
    want = plan(q, q, q)
    want.sum().backward()
    monkeypatch.setenv("VARATTN_BACKEND", "none")
    monkeypatch.setenv("VARATTN_CHECK", "maybe")
    calls = python_calls(lambda: plan(q, q, q).sum().backward())
    repeats = ("plan.checks", "describe", "choose", "why_not", "prepare_", "read_boundaries")
    assert [name for name in calls if any(word in name for word in repeats)] == []
    assert torch.equal(plan(q, q, q), want)
    with pytest.raises(ValueError, match="VARATTN_CHECK is 'maybe'"):  # a new plan reads them
        varattn.Plan(boundaries([4, 5]))


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_the_python_calls_of_both_passes(backend):
    q, k, v = (torch.zeros(64, h, 64, dtype=torch.float16, requires_grad=True) for h in (4, 2, 2))
    cu, dout = boundaries([20, 44]), torch.zeros_like(q)

    def count(attend):
        return python_calls(lambda: torch.autograd.grad(attend(), (q, k, v), dout)).total()

    with (
        active(StandInDriver("sm_80")),
        attached(CudaDriver("sm_80"), runs=False),
        as_on_a_gpu(backend),
    ):
        plan = varattn.Plan(cu, 44, causal=True)
        assert count(lambda: plan(q, k, v)) > 70  # the control: the first call prepares it all
        assert 0 < count(lambda: plan(q, k, v)) <= 45
        assert count(lambda: varattn.varlen_attention(q, k, v, cu.clone(), 44, causal=True)) <= 70
        if backend == "triton":  # even where no launch is ready for these lengths
            assert count(lambda: varattn.varlen_attention(q, k, v, cu, 45, causal=True)) <= 70


@pytest.mark.parametrize("form", ["int32", "int64", "strided"])
def test_an_edit_in_place_takes_effect(target, form):
    """The kernels read a converted copy of some forms, which must not be kept."""
    dtype = torch.int64 if form == "int64" else torch.int32
    cu, used = (torch.zeros(n, 2, dtype=dtype, device=target.device)[:, 0] for n in (3, 2))
    cu, used = (cu, used) if form == "strided" else (cu.clone(), used.clone())
    plan = varattn.Plan(cu, seqused_k=used, causal=True, backend=target.backend)
    attention = OnePlan()
    attention.plan = plan
    for lengths, used_k in (([4, 9], [4, 2]), ([11, 2], [1, 2])):
        problem = draw(target.fitted(Case(lengths, used_k=used_k, options=CAUSAL)))
        cu.data.copy_(problem.options["cu_seqlens"])  # `data` hides it from the version counter
        used.data.copy_(problem.options["seqused_k"])
        check(problem, target, attention=attention)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_boundaries_are_checked_once_and_again_after_an_edit(mode):
    with mode(), mock.patch.object(checked, "Sequences", wraps=checked.Sequences) as spy:
        q, cu = torch.randn(9, 2, 8), boundaries([4, 5])
        plan = varattn.Plan(cu)
        assert torch.equal(plan(q, q, q), plan(q, q, q))
        assert spy.call_count == 1
        with pytest.raises(ValueError, match="ends at 9; it must not pass the 8 rows"):
            plan(q[:8], q, q)
        cu.numpy()[1] = 11
        for _ in range(2):
            with pytest.raises(ValueError, match="cu_seqlens falls from 11 to 9"):
                plan(q, q, q)


def test_a_resize_takes_effect_or_raises():
    q, cu, used = torch.randn(9, 2, 8), boundaries([4, 5]), torch.tensor([4, 5])
    plans = varattn.Plan(cu), varattn.Plan(cu, seqused_q=used)
    assert torch.equal(*(plan(q, q, q) for plan in plans))
    cu.set_(boundaries([2, 3, 4]))
    torch.testing.assert_close(plans[0](q, q, q), reference.attention(q, q, q, cu)[0])
    with pytest.raises(ValueError, match="seqused_q has 2 entries"):
        plans[1](q, q, q)


def under_a_mode(layer, *inputs):
    with torch.device("cpu"):
        return layer(*inputs)


ROUTES = {
    "direct": lambda layer, *_: layer,
    "under a mode": lambda layer, *_: functools.partial(under_a_mode, layer),
    "compiled": lambda layer, *_: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "inductor": lambda layer, *_: torch.compile(layer, fullgraph=True),
    "exported": lambda layer, *inputs: torch.export.export(layer, inputs).module(),
}


@pytest.mark.parametrize("route", [*ROUTES, "vjp"])
def test_an_edit_between_the_passes_does_not_reach_the_backward(route):
    class Layer(torch.nn.Module):
        def forward(self, q, cu, used):
            return varattn.varlen_attention(q, q * 2, q + 1, cu, seqused_k=used)

    q, cu, used = torch.randn(9, 2, 8, requires_grad=True), boundaries([4, 5]), torch.tensor([4, 4])
    dout = torch.randn(9, 2, 8)
    want = torch.autograd.grad(Layer()(q, cu, used), q, dout)
    if route == "vjp":
        backward = torch.func.vjp(lambda q: Layer()(q, cu, used), q)[1]
    else:
        out = ROUTES[route](Layer(), q, cu, used)(q, cu, used)
        backward = functools.partial(torch.autograd.grad, out, q)
    cu.numpy()[1], used.numpy()[0] = 2, 1
    torch.testing.assert_close(backward(dout), want)
    assert not torch.allclose(torch.autograd.grad(Layer()(q, cu, used), q, dout)[0], want[0])


def test_where_boundaries_are_not_read_an_edit_between_the_passes_raises():
    q, cu = torch.randn(9, 2, 8, requires_grad=True), boundaries([4, 5])
    with as_on_a_gpu("cpu"):
        out = varattn.Plan(cu)(q, q, q)
    cu[1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"cu_seqlens": torch.tensor([0, 4, 2])}, "falls from 4 to 2"),
        ({"cu_seqlens": torch.tensor([], dtype=torch.int32)}, "has 0 entries"),
        ({"max_seqlen": -1}, "max_seqlen is -1"),
        ({"seqused_k": torch.tensor([5, 5])}, r"seqused_k\[0\] is 5"),
        ({"cu_seqlens_k": boundaries([4, 5]).to("meta")}, "cu_seqlens_k is on meta"),
    ],
)
def test_a_bad_batch_is_refused_before_any_layer(arguments, words):
    with pytest.raises(ValueError, match=words):
        varattn.Plan(**{"cu_seqlens": boundaries([4, 5]), **arguments})


@pytest.mark.parametrize("layout", ["heads first", "misaligned", "spaced elements"])
def test_a_saved_tensor_hook_may_hand_back_another_layout(target, layout):
    def unpack(x):
        if x.ndim == 4:  # the statistics
            return LAYOUTS["misaligned"](x)[0]
        return LAYOUTS[layout](x)[0] if x.ndim == 3 else x.repeat_interleave(2)[::2]

    problem = draw(target.fitted(Case([20, 9], dtype=torch.float16, options=CAUSAL)))
    want = check(problem, target)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        got = solve(problem, target)
    judge(got, problem)
    assert target.backend == "torch" or same_bits(got, want)


def test_autocast_and_tf32_may_change_under_a_live_plan(matmul):
    q, plan = torch.zeros(9, 2, 32), varattn.Plan(boundaries([9]), backend="triton")
    with active(StandInDriver("sm_80")) as driver:
        for matmul.fp32_precision in ("ieee", "tf32", "ieee"):
            assert plan(q, q, q).dtype == torch.float32
            assert (".tf32" in driver.launches[-1].assembly) == (matmul.fp32_precision == "tf32")
        with torch.autocast("cpu", torch.float16):
            assert plan(q, q, q).dtype == torch.float16
        assert ".f16.f16" in driver.launches[-1].assembly


def test_tf32_in_one_backward_does_not_reach_the_next(matmul):
    q, plan = (
        torch.zeros(9, 2, 32, requires_grad=True),
        varattn.Plan(boundaries([9]), backend="triton"),
    )
    with active(StandInDriver("sm_80")) as driver:
        for precision in ("tf32", "ieee"):
            matmul.fp32_precision = "ieee"
            out = plan(q, q, q)
            matmul.fp32_precision = precision
            out.backward(q)
            assert (".tf32" in driver.launches[-1].assembly) == (precision == "tf32")


def test_ready_launches_are_few_and_keep_no_tensor(target):
    size = target.size(16)
    q = torch.randn(9, 2, size, device=target.device, dtype=target.dtype(), requires_grad=True)
    cu = boundaries([9]).to(target.device)
    varattn.Plan(cu, backend=target.backend)(q, q, q).sum().backward()
    alive = [weakref.ref(x) for x in (q, cu, q.grad)]
    del q, cu
    if target.interpreted or target.stand_in:  # they note the last launch's tensors
        q = torch.ones(1, 2, size, dtype=target.dtype())
        varattn.varlen_attention(q, q, q, boundaries([1]), backend=target.backend)
    gc.collect()
    assert (bool(launch.ready), [x() for x in alive]) == (True, [None] * 3)

    q = torch.ones(1, 1, 8)
    for hint in range(600):
        varattn.varlen_attention(q, q, q, boundaries([1]), hint)
    assert len(launch.ready) <= 256


def test_the_backward_keeps_the_forwards_backend(monkeypatch):
    q = torch.randn(9, 2, 8, requires_grad=True)
    out = varattn.varlen_attention(q, q, q, boundaries([9]))
    monkeypatch.setenv("VARATTN_BACKEND", "torch")
    with mock.patch.object(backends.cpu, "_run", wraps=backends.cpu._run) as kernel:
        out.sum().backward()
    assert kernel.call_count == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_plan_can_be_copied(clone):
    q, cu = torch.randn(9, 2, 8), boundaries([4, 5])
    plan = varattn.Plan(cu, causal=True)
    want, other = plan(q, q, q), clone(plan)
    cu[1] = 2
    assert torch.equal(other(q, q, q), want)
    assert not torch.equal(plan(q, q, q), want)


@pytest.mark.parametrize("context", [torch.enable_grad, lambda: torch.device("cpu")])
def test_forward_mode_is_refused_and_not_ignored(context):
    q = torch.randn(9, 2, 8)
    with context(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        varattn.Plan(boundaries([9]))(forward_ad.make_dual(q, q), q, q)


class TestCompiled:
    @pytest.fixture(autouse=True)
    def _fresh(self):
        torch.compiler.reset()

    @staticmethod
    def layers(plan, x):
        for _ in range(2):
            x = plan(x, x, x * 2, softmax_scale=0.3, softcap=5.0)
        return x

    @pytest.mark.parametrize("made", ["inside", "outside"])
    def test_new_packs_compile_nothing(self, made):
        def inside(cu, hint, x):
            return self.layers(varattn.Plan(cu, hint, window_size=(3, 0)), x)

        how = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
        compiled = torch.compile(inside if made == "inside" else self.layers, **how)
        for number, lengths in enumerate([[5, 6], [3, 9, 11], [20, 3, 3, 6]]):
            x, cu = torch.randn(sum(lengths), 2, 8, requires_grad=True), boundaries(lengths)
            plan = varattn.Plan(cu, max(lengths), window_size=(3, 0))
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                got = compiled(cu, max(lengths), x) if made == "inside" else compiled(plan, x)
            want = self.layers(plan, x)
            assert torch.equal(got, want)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))

    def test_a_plan_made_in_a_graph_is_checked_when_it_is_called_outside(self):
        make = torch.compile(lambda cu: varattn.Plan(cu + 0), backend="eager", fullgraph=True)
        q, cu = torch.randn(9, 2, 8), boundaries([4, 5])
        assert torch.equal(make(cu)(q, q, q), varattn.varlen_attention(q, q, q, cu))
        with pytest.raises(ValueError, match="falls from 9 to 4"):
            make(cu.flip(0))(q, q, q)
