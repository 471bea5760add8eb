"""Each private API that we use does what we rely on. `make test-oldest` runs this too."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests import ROOT
from tests.targets import needs_gpu, one_process
from tools.gpusim import libcuda
from tools.gpusim.driver import StandInDriver, active
from tools.gpusim.emulator import EmulatingDriver
from varattn import internals, tracing


def test_an_environment_variable(monkeypatch):
    read = internals.environment_variable("VARATTN_EXAMPLE")
    assert read() == ""
    monkeypatch.setenv("VARATTN_EXAMPLE", "é")
    assert read() == "é"
    monkeypatch.setattr(os, "environ", {"VARATTN_EXAMPLE": "a plain dict"})
    assert read() == "a plain dict"


@pytest.mark.filterwarnings("ignore")
def test_whatever_intercepts_ops_is_noticed():
    seen, x = [], torch.ones(2)

    def look(x):
        seen.append(bool(tracing.needs_dispatcher()))
        return x.sum()

    for context in (contextlib.nullcontext(), FlopCounterMode(display=False), torch.device("cpu")):
        with context:
            look(x)
    torch.jit.trace(look, x, check_trace=False)
    torch.func.grad(look)(x)
    assert seen == [False, True, True, True, True]


def test_a_function_that_is_only_inlined():
    graphs = []

    def backend(graph, _):
        graphs.append([x.target for x in graph.graph.nodes if x.op == "call_method"])
        return graph

    def inner(x, breaks):
        x = x.sin()
        if breaks:
            internals.break_graph("on purpose")
        return x

    internals.only_inlined(inner)
    for breaks in (False, True):
        torch.compiler.reset()
        torch.compile(lambda x, breaks=breaks: inner(x, breaks).cos(), backend=backend)(
            torch.ones(1)
        )
    assert graphs == [["sin", "cos"], ["cos"]]


def test_a_modules_parts_and_hooks():
    left, right = torch.nn.Sequential(torch.nn.ReLU()), torch.nn.Tanh()
    root = torch.nn.Sequential(left, right)
    assert set(internals.modules_in(root)) == set(root.modules())
    assert (internals.modules_in(root, but=left), internals.hook_tables([root])) == (
        [root, right],
        [],
    )
    left.compile()
    assert [internals.is_compiled(x) for x in (left, right)] == [True, False]
    for whole in (False, True):
        left.compile(fullgraph=whole)
        others = torch.compile(right, fullgraph=whole), right
        assert [internals.is_one_graph(x) for x in (left, *others)] == [whole, whole, False]
    kinds = ("forward_pre", "forward", "full_backward_pre", "full_backward")
    for owner, prefix in ((right, "register_"), (torch.nn.modules.module, "register_module_")):
        for kind in kinds:
            with getattr(owner, f"{prefix}{kind}_hook")(print):
                assert [[*x.values()] for x in internals.hook_tables([right])] == [[print]]
                assert internals.has_backward_hooks(right) == (owner is right and "back" in kind)


def test_tensors_with_no_memory_to_read():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 1
    y.register_hook(
        lambda g: seen.append((internals.is_lazy_zero(g), internals.is_batched_gradient(g)))
    )
    for out in (y.sum(), y.sgn().sum()):
        torch.autograd.grad(out, x, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [(False, False), (True, False), (False, True)]


def test_forward_mode_is_noticed():
    with torch.autograd.forward_ad.dual_level():
        assert internals.forward_mode_is_active()
    assert not internals.forward_mode_is_active()


def test_tensors_with_no_values():
    fake = torch._subclasses.FakeTensorMode().from_tensor(x := torch.ones(2))
    assert list(map(internals.has_values, (x, x.to("meta"), fake))) == [True, False, False]


def test_edits_in_place_are_counted():
    x = torch.ones(2)
    before = internals.edit_count(x)
    x[:1].add_(1)
    with torch.inference_mode():
        uncounted = torch.ones(2).add_(1)
    assert (internals.edit_count(x) - before, internals.edit_count(uncounted)) == (1, 0)


def test_mapped_tensors():
    seen, ones = [], torch.ones(2)

    def look(x):
        seen.extend(map(internals.is_mapped, (x * 2, ones * 2)))
        return x.sum()

    torch.func.grad(look)(ones)
    torch.vmap(torch.func.grad(look))(ones)
    assert seen == [False, False, True, False]


def test_vmap_is_noticed_while_dynamo_traces():
    def look(x):
        return x + (internals.active_transforms() == ("Vmap",))

    for function, want in ((look, 0), (torch.vmap(look), 1)):
        assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)) == want


def test_a_graph_break():
    with pytest.raises(RuntimeError, match="the reason"):
        torch.compile(lambda x: internals.break_graph("the reason") or x + 1, fullgraph=True)(
            torch.ones(1)
        )


@pytest.mark.parametrize("fullgraph", [False, True])
def test_leaving_the_graph_and_going_back(fullgraph):
    graphs = []

    def double(x):
        return 2 * x

    def outside(x):
        tracing.let_vary([y := x[: int(x.sum())] + 1])
        return tracing.inside_the_graph(double, y)

    def function(x):
        return tracing.outside_the_graph(outside, x) if tracing.can_leave_the_graph() else x + 1

    torch.compiler.reset()
    run = torch.compile(function, backend=lambda x, _: graphs.append(x) or x, fullgraph=fullgraph)
    for ones in (3, 5):
        x = (torch.arange(8) < ones).long()
        assert run(x).tolist() == ((x + 1).tolist() if fullgraph else [4] * ones)
    assert ["2 *" in graph.code for graph in graphs] == [not fullgraph]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_knows_its_forward_pass(reentrant):
    def function(x):
        seen.append(internals.running_node_number())
        if internals.running_backward_id() >= 0:
            internals.after_this_backward(lambda: seen.append("ended"))
        return x.sin()

    seen, first = [], internals.next_node_number()
    out = checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=reentrant)
    nodes = range(first, internals.next_node_number())
    out.exp().sum().backward()
    assert (seen[0], seen[1] in nodes, seen[2]) == (None, True, "ended")


def test_weights_that_each_call_gathers():
    layer = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with one_process():
        assert not internals.gathers_weights([layer])
        fully_shard(layer[0], mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        assert internals.gathers_weights([layer])
        (other := torch.nn.Linear(2, 2)).weight.ds_id = 0  # as DeepSpeed's ZeRO-3 marks it
        assert internals.gathers_weights([other])


def test_views_from_unbind_are_told_from_others():
    x = torch.ones(2, 3, requires_grad=True) * 2
    views = (x, x[0], x.unbind()[0], x.chunk(2)[1].T)
    assert list(map(internals.is_one_of_several_views, views)) == [False, False, True, True]


def test_context_parallel_is_noticed():
    with one_process() as mesh:
        with context_parallel(mesh, buffers=[torch.ones(1, 4)], buffer_seq_dims=[1]):
            assert internals.context_parallel_is_active()
        assert not internals.context_parallel_is_active()


def test_an_assertion_on_the_device():
    internals.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")


def test_a_wrapper_subclass_sees_ops_at_the_dispatcher():
    class Wrapper(torch.Tensor):
        __torch_function__ = internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(func is torch.ops.aten.neg.default)

    huge = internals.make_wrapper_subclass(Wrapper, (2**20, 2**20), dtype=torch.int8)
    answer = -huge
    assert (type(answer), answer.item(), huge.shape) == (torch.Tensor, True, (2**20, 2**20))


def test_the_profiler_keeps_memory_events_alone():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with internals.ops_unrecorded():
            torch.ones(99).neg()
        torch.ones(99).exp()
    names = {event.name() for event in profile.kineto_results.events()}
    assert ({"[memory]", "aten::exp"} <= names, "aten::neg" in names) == (True, False)


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_torchs_own_attention_kernels(kind):
    """tests/cli/test_peers.py holds our calls of them to their schemas."""
    name = f"{kind}_attention_forward"
    assert "Tensor query" in str(internals.aten_op(name).default._schema)
    assert not internals.has_aten_kernel(name, torch.device("cpu"))
    if torch.version.cuda:
        assert internals.has_aten_kernel(name, torch.device("cuda"))


def test_the_cuda_functions_exist_in_a_cuda_build():
    assert hasattr(torch._C, "_cuda_getCurrentRawStream") == torch.backends.cuda.is_built()
    assert callable(torch.cuda._sleep)


@needs_gpu
@pytest.mark.gpu
def test_the_current_stream_and_a_busy_gpu():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream(stream.device_index) == stream.cuda_stream
        internals.keep_gpu_busy(10**9)
        assert not stream.query()
    stream.synchronize()


def test_tritons_driver_is_seen_without_being_started():
    before = internals.triton_driver_if_started()
    with active(StandInDriver("sm_80")) as driver:
        assert internals.triton_driver_if_started() is driver
    assert internals.triton_driver_if_started() is before is not driver


@triton.jit
def fill(group, SIZE: tl.constexpr):
    tl.store(group[0] + tl.program_id(0) * SIZE + tl.arange(0, SIZE), group[1])


@pytest.mark.parametrize("route", ["direct", "an untested version", "a profiler's hook"])
def test_a_compiled_triton_kernel_is_launched(route, monkeypatch):
    x, names = torch.zeros(64, dtype=torch.int32), []
    with active(EmulatingDriver("sm_80")):
        compiled = fill.warmup((x, 3), 32, grid=(1,))
        if route == "an untested version":
            monkeypatch.setattr(triton, "__version__", "9.0.0")
        launch = internals.triton_launcher(compiled)
        if route == "a profiler's hook":
            chain = triton.knobs.runtime.launch_enter_hook
            monkeypatch.setattr(chain, "calls", [lambda about: names.append(about.get()["name"])])
        launch((2, 1, 1), 0, ((x, 16), 32))
    assert x.tolist() == [16] * 64
    assert launch.__name__ == ("publicly" if route == "an untested version" else "directly")
    assert names == ["fill"] * (route == "a profiler's hook")


THROUGH_THE_C_LAUNCHER = """
import sys, torch, varattn
from tests import accuracy, cases, problem, targets
from tools import call_counts
from tools.gpusim import driver, triton_launcher
from varattn.backends.triton import compiler
compiler.LENGTH_CLASSES = ()
with driver.active(triton_launcher.ThroughTritonsLauncher("sm_80", sys.argv[1])) as card:
    case = cases.every_feature(torch.float16, 16)
    accuracy.check(problem.draw(case), targets.Target("triton"))
    print(*(launch.name for launch in card.launches))
    q = torch.ones(9, 2, 16, dtype=torch.float16, requires_grad=True)
    with call_counts.as_on_a_gpu("triton"):
        plan = varattn.Plan(problem.boundaries([9]))
        for _ in range(2):
            calls = call_counts.python_calls(lambda: torch.autograd.grad(plan(q, q, q), q, q))
    print(any("nvidia.driver" in name for name in calls), calls.total() <= 45)
"""


def test_our_kernels_through_tritons_own_c_launcher(tmp_path):
    """It parses the arguments that we pass directly, and its Python counts towards our budget."""
    library = str(libcuda.build(tmp_path))
    environment = os.environ | {"LD_PRELOAD": library, "TRITON_LIBCUDA_PATH": str(tmp_path)}
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "cache")  # its launcher is linked to ours
    command = [sys.executable, "-c", THROUGH_THE_C_LAUNCHER, library]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    launched = "varattn_probe varattn_fwd varattn_bwd_dq varattn_bwd_dkv"
    assert done.stdout == f"{launched}\nTrue True\n", done.stderr
