"""Block tables and decoding, on every backend that has them."""

import dataclasses
import random

import pytest
import torch

import varattn
from tests.accuracy import judge
from tests.backends.test_clamping import GUARD, guarded
from tests.cases import CASES, CAUSAL, random_case
from tests.paging import forward, paged
from tests.problem import Case, boundaries, draw
from tests.targets import late_error, needs_gpu, target_named, with_caches
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import active
from tools.gpusim.emulator import EmulatingDriver
from varattn.backends import BACKENDS, decoding
from varattn.backends.call import Outputs
from varattn.plan.describe import describe_batch, describe_call

DECODING = [name for name in CASES if name.startswith("decoding")]
FORWARD = ("out", "lse")


@with_caches
@pytest.mark.parametrize(
    ("name", "page_size"), [*zip(DECODING, [16, 1, 7, 999, 48, 64], strict=True)]
)
def test_table(target, name, page_size):
    problem = draw(target.fitted(CASES[name]))
    results = forward(problem, target, page_size, heads_first=page_size == 7)
    judge(results, problem, target.device, FORWARD)


@with_caches
@pytest.mark.parametrize("seed", range(6))
def test_random(target, seed):
    problem = draw(target.fitted(random_case(seed)), seed)
    results = forward(problem, target, random.Random(seed).choice([1, 3, 16, 50, 256]))
    judge(results, problem, target.device, FORWARD)


def test_control_two_pages_in_the_wrong_order_fail():
    problem = draw(Case([3], [40], options={"window_size": (20, 0)}))
    k, v, table = paged(problem, 16)
    table[0, :2] = table[0, :2].flip(0)
    out = varattn.varlen_attention(problem.q, k, v, block_table=table, **problem.options)
    with pytest.raises(AssertionError, match="out is off"):
        judge({"out": out}, problem, names=("out",))


def alone(problem, b):
    cu_q, cu_k = (problem.options[x][b : b + 2] for x in ("cu_seqlens", "cu_seqlens_k"))
    rows, keys = slice(*cu_q.tolist()), slice(*cu_k.tolist())
    options = problem.options | {"cu_seqlens": cu_q - cu_q[0], "cu_seqlens_k": cu_k - cu_k[0]}
    tensors = {"q": problem.q[rows], "k": problem.k[keys], "v": problem.v[keys]}
    return dataclasses.replace(problem, options=options, **tensors), rows


@with_caches
@pytest.mark.parametrize("page_size", [None, 16])
def test_a_sequences_bits_depend_on_no_batch_page_size_or_thread_count(target, page_size, threads):
    problem = draw(target.fitted(Case([1, 30, 2, 1], [530, 40, 70, 5], options=CAUSAL)))
    together = forward(problem, target, page_size)
    threads(3)
    for b in (0, 2, 3):
        one, rows = alone(problem, b)
        got = forward(one, target, page_size and 5)
        assert torch.equal(got["out"], together["out"][rows])
        assert torch.equal(got["lse"], together["lse"][:, rows])


@pytest.mark.long
@pytest.mark.parametrize("target", ["triton", "cuda", "cpu"], indirect=True)
def test_more_keys_than_the_splits_have_units(target):
    """A program then takes several splits, each of two units, and the merge has two rounds."""
    problem = draw(Case([1], [17000], (2, 1), 16, dtype=torch.float16))
    judge(forward(problem, target, 256), problem, target.device, FORWARD)


def test_many_queries_do_not_enlarge_a_gpus_workspace():
    def rows(queries):
        q, k = (torch.empty(*x, 32, 128, device="meta") for x in ([256 * queries], [512, 256]))
        table = torch.empty(256, 512, dtype=torch.int32, device="meta")
        call = describe_call(describe_batch(table.new_empty(257), block_table=table), q, k, k)
        return decoding.grids(call, 132, 2**31 - 1).partials

    assert rows(1) == rows(32) == (256 * 64, 32)


@pytest.mark.parametrize("target", ["triton", "cuda", "cpu"], indirect=True)
def test_sequences_whose_queries_share_the_splits(target):
    """With 16 queries, 1,100 keys have three splits where one query has five."""
    problem = draw(Case([16, 1], [1100, 1100], (1, 1), 16, dtype=torch.float16, options=CAUSAL))
    judge(forward(problem, target, 999), problem, target.device, FORWARD)


def test_hopper_refuses_a_cache():
    with target_named("hopper") as target, pytest.raises(ValueError, match="it reads no cache"):
        forward(draw(target.fitted(Case([1], [9]))), target, 4)


@with_caches
def test_seqused_k_needs_no_key_boundaries(target):
    problem = draw(target.fitted(Case([1, 2], [300, 9], options=CAUSAL)))
    want = forward(problem, target, 16)["out"]
    q, k, v, table, cu, used = (
        x.to(target.device)
        for x in (problem.q, *paged(problem, 16), boundaries([1, 2]), boundaries([300, 9]).diff())
    )
    plan = varattn.Plan(cu, seqused_k=used, causal=True, block_table=table, backend=target.backend)
    assert torch.equal(plan(q, k, v).cpu(), want)


@with_caches
@pytest.mark.parametrize(("pages", "columns"), [(0, 2), (2, 0)])
def test_a_cache_with_no_room_gives_zeros(target, pages, columns):
    q = torch.ones(2, 4, 32, dtype=target.dtype(), device=target.device)
    cu, k = boundaries([1, 1]).to(q.device), q.new_ones(pages, 4, 2, 32)
    how = {"seqused_k": cu[1:] * 0, "block_table": cu.new_zeros(2, columns)}
    assert not varattn.varlen_attention(q, k, k, cu, backend=target.backend, **how).any()


def run_with_a_bad_table(seed, target):
    """Straight through the backend, which does not check. See test_clamping.py."""
    rng, guards = random.Random(seed), []
    extremes = [-(2**31), 2**31 - 1, -1, 10**6]

    def wild(*shape, most):
        count = torch.Size(shape).numel()
        values = [rng.choice([rng.randint(-2, most)] * 6 + extremes) for _ in range(count)]
        return guarded(
            torch.tensor(values, dtype=torch.int32).view(shape).to(target.device), guards
        )

    q, k = (
        guarded(torch.randn(*x, 32).half().to(target.device), guards) for x in ((30, 4), (5, 60, 2))
    )
    cu = wild(4, most=32) if seed % 3 == 0 else boundaries([1, 27, 2]).to(target.device)
    used = wild(3, most=400) if seed % 2 else None
    batch = describe_batch(
        cu, None, wild(4, most=400), seqused_k=used, block_table=wild(3, 5, most=6)
    )
    call = describe_call(
        batch._replace(slots=wild(3, 280, most=320) if seed > 3 else None), q, k, k
    )
    outputs = Outputs(*(guarded(x.zero_(), guards) for x in Outputs.empty(call)))
    BACKENDS[target.backend].prepare_forward(call)(call, outputs)
    assert all((guard == GUARD).all() for guard in guards), "a store left its tensor"
    assert not outputs.out.isnan().any(), "a load left its tensor"
    assert bool(late_error()) == (target.backend != "cpu")
    return bool(outputs.out.any())


@pytest.mark.parametrize("target", ["triton", "cuda", "cuda-turing", "cpu"], indirect=True)
def test_a_bad_table_touches_nothing_outside(target):
    did_work = [run_with_a_bad_table(seed, target) for seed in range(1, 7)]
    assert any(did_work)


def growing_cache(device):
    problem = draw(Case([1, 1], [600, 300], dtype=torch.float16))
    q, k, v, table = (x.to(device) for x in (problem.q, *paged(problem, 16)))
    used = torch.tensor([1, 255], dtype=torch.int32, device=device)
    return q, k, v, {"cu_seqlens": boundaries([1, 1]).to(device), "seqused_k": used}, table


def test_a_captured_step_follows_the_lengths():
    with attached(CudaDriver("sm_80")) as driver:
        q, k, v, lengths, table = growing_cache("cpu")
        plan = varattn.Plan(**lengths, block_table=table, backend="cuda")
        driver.graph = graph = []
        out = plan(q, k, v)
        driver.graph = None
        for more in (2, 40):
            lengths["seqused_k"] += torch.tensor([more * 10, more], dtype=torch.int32)
            for kernel in graph:
                kernel()
            assert torch.equal(out, plan(q, k, v))


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_cuda_graph_follows_the_lengths_and_appends(name, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", name)
    with target_named(name):
        q, k, v, lengths, table = growing_cache("cuda")
        new, used = torch.randn_like(k[:2, :1]), lengths["seqused_k"]

        def step():
            return varattn.flash_attn_with_kvcache(
                q[:, None], k, v, new, new, cache_seqlens=used, block_table=table
            )

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        for more in (2, 40):
            used += torch.tensor([more * 10, more], dtype=torch.int32, device="cuda")
            graph.replay()
            assert torch.equal(out, step())


COUNTING = {
    "triton sm_80": lambda: active(EmulatingDriver("sm_80")),
    "triton sm_90": lambda: active(EmulatingDriver("sm_90")),
    "cuda sm_75": lambda: attached(CudaDriver("sm_75")),
    "cuda sm_80": lambda: attached(CudaDriver("sm_80")),
}


@pytest.mark.parametrize("name", COUNTING)
@pytest.mark.parametrize("page_size", [None, 16])
def test_compiled_code_loads_each_cached_byte_once_16_at_a_time(name, page_size):
    """The other loads of 16 bytes are the queries, once for each split."""
    problem = draw(Case([1, 1], [512, 48], (8, 2), 128, dtype=torch.float16, options=CAUSAL))
    with COUNTING[name]() as driver, target_named("cpu") as target:
        results = forward(problem, target._replace(backend=name.split()[0]), page_size)
    judge(results, problem, names=FORWARD)
    usual, decode, _ = (launch.counts for launch in driver.launches[-3:])
    cache, queries = problem.k.nbytes + problem.v.nbytes, 3 * problem.q[0].nbytes
    assert (usual["loads of 16 bytes"], usual["flops"]) == (0, 0)
    assert decode["loads of 16 bytes"] == cache + queries
