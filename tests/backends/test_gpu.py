"""What only a real GPU can show. The other tests also move to it when there is one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import varattn
from tests.accuracy import check
from tests.cases import CAUSAL
from tests.problem import Case, boundaries, draw
from tests.targets import Target, late_error, needs_gpu, target_named
from varattn.cli.bench.peers import PEERS
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import Runner

pytestmark = needs_gpu


@pytest.fixture(params=["triton", "cuda", "hopper"], autouse=True)
def backend(request, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", request.param)
    with target_named(request.param):
        yield request.param


def step(q, cu, **how):
    out = varattn.varlen_attention(q, q, q, cu, cu[1], causal=True, **how)
    return out.detach(), torch.autograd.grad(out, q, torch.ones_like(out))[0]


def inputs():
    q = torch.randn(512, 4, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    return q, boundaries([256, 256]).cuda()


def captured(q, cu, **how):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(q, cu, **how)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(q, cu, **how)
    return graph, results


def test_a_graph_replays_on_other_lengths():
    q, cu = inputs()
    graph, results = captured(q, cu)
    cu.copy_(boundaries([500, 12]))
    graph.replay()
    assert all(map(torch.equal, results, step(q, cu)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_graph_replays_a_plan_that_was_made_and_used_before_it(dtype):
    q, cu = inputs()
    cu = cu.to(dtype)
    plan, graph = varattn.Plan(cu, causal=True), torch.cuda.CUDAGraph()
    with torch.no_grad():
        plan(q, q, q)
        with torch.cuda.graph(graph):
            out = plan(q, q, q)
    cu.copy_(boundaries([500, 12]))
    graph.replay()
    assert torch.equal(out, step(q, cu)[0])


def test_the_torch_backend_refuses_capture_even_with_a_ready_launch():
    q, cu = inputs()
    plan = varattn.Plan(cu, backend="torch")
    plan(q, q, q)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(ValueError, match="cannot capture"),
    ):
        plan(q + 0, q, q)


@pytest.mark.compiles_ahead
def test_real_lengths_from_2_to_16000_with_grouped_heads():
    for lengths in ([300, 200], [3000] * 4, [1100], [2], [16_000, 2]):
        problem = Problem(lengths, Shape(8, 2, 128, torch.float16, torch.device("cuda")))
        problem.check(Runner(PEERS["varattn"](problem), problem).both())


@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
def test_a_graph_draws_new_dropout():
    graph, (out, _) = captured(*inputs(), dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_the_first_use_of_a_kernel_may_be_captured(backend):
    q, cu = inputs()
    step(q, cu)
    graph = torch.cuda.CUDAGraph()
    size = 256 if backend == "hopper" else 56
    q = torch.randn(512, 4, size, device="cuda", dtype=torch.float16, requires_grad=True)
    with torch.cuda.graph(graph):  # no other test has this kind of layer
        results = step(q, cu)
    graph.replay()
    assert all(map(torch.equal, results, step(q, cu)))


def test_a_new_thread_on_its_own_stream():
    q, cu = inputs()
    want = step(q, cu)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(q)
            torch.cuda._sleep(10**8)  # a launch on another stream would read the zeros
            return [x.cpu() for x in step(late.copy_(q.detach()).requires_grad_(), cu)]

    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(work).result()
    assert all(torch.equal(x, y.cpu()) for x, y in zip(got, want, strict=True))


def test_nothing_waits_for_the_device(backend):
    q, cu = inputs()
    how = {"dropout_p": 0.1 * (backend != "hopper"), "sinks": torch.ones(4, device="cuda")}
    step(q, cu, **how)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(q, cu, **how)
        with pytest.raises(RuntimeError, match="synchronizing"):  # the control
            cu[0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graphs_replay_reports_bad_boundaries():
    q, cu = inputs()
    graph, _ = captured(q, cu)
    cu[2] = 9999
    graph.replay()
    assert "ends at 9999" in late_error()


@pytest.mark.parametrize("way", ["current", "stream"])
def test_in_a_green_context(way):
    from torch.cuda.green_contexts import GreenContext

    q, cu = inputs()
    want, green = step(q, cu)[0], GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if way == "stream":
            stack.enter_context(torch.cuda.stream(green.Stream()))
        else:
            green.set_context()
            stack.callback(green.pop_context)
        late = torch.zeros_like(q)
        torch.cuda._sleep(10**8)  # a launch on another stream would read the zeros
        late.copy_(q.detach())
        got = varattn.varlen_attention(late, late, late, cu, causal=True).cpu()
    assert torch.equal(got, want.cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_the_second_gpu(backend):
    case = Case([70, 9], size=64, dtype=torch.float16, options=CAUSAL)
    with torch.cuda.device(0):
        check(draw(case), Target(backend, "cuda:1"))
