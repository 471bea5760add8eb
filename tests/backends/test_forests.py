"""Sequences with parents. The table of cases has forests too."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

import varattn
from tests.accuracy import check, judge
from tests.cases import CASES, CAUSAL, chain, forest_with_every_feature, random_forest
from tests.problem import Case, boundaries, draw, solve
from tests.targets import Target
from tools.gpusim.interpreter import interpreted
from varattn import reference
from varattn.plan import checks


@pytest.mark.parametrize("seed", range(10))
def test_random(target, seed):
    check(draw(target.fitted(random_forest(seed)), seed), target)


@pytest.mark.parametrize("seed", range(10, 16))
def test_random_with_the_keys_own_boundaries(target, seed):
    """As the transformers integration makes them."""
    with mock.patch.object(checks, "require_fit_for_a_forest"):
        check(draw(target.fitted(random_forest(seed, own_key_lengths=True)), seed), target)


def test_the_reference_gives_a_sequence_what_it_gets_after_its_ancestors():
    lengths, parents = [7, 3, 5, 4], [-1, 0, 1, 0]
    options = {"window_size": (8, 2), "alibi_slopes": torch.rand(2), "softcap": 3.0}
    q, k, v = (torch.randn(19, 2, 8, dtype=torch.float64) for _ in "qkv")
    cu = boundaries(lengths)
    got, _ = reference.attention(q, k, v, cu, parents=torch.tensor(parents), **options)
    for path in ([0], [0, 1], [0, 1, 2], [0, 3]):
        rows = torch.cat([torch.arange(cu[b], cu[b + 1]) for b in path])
        want, _ = reference.attention(q[rows], k[rows], v[rows], boundaries([len(rows)]), **options)
        own = slice(-lengths[path[-1]], None)
        torch.testing.assert_close(got[rows[own]], want[own])


def test_control_a_wrong_parent_fails():
    problem = draw(Case([9, 9, 9], parents=[-1, 0, 1], options=CAUSAL))
    results = check(problem, Target("torch"))
    problem.options["parents"][2] = 0
    with pytest.raises(AssertionError, match="out is off"):
        judge(results, problem)


def test_a_sibling_changes_no_bit(target):
    problem = draw(target.fitted(Case([70, 30, 41, 9], parents=[-1, 0, 0, 0], options=CAUSAL)))
    want, sibling = solve(problem, target), slice(100, 141)
    for x in (problem.q, problem.k, problem.v, problem.dout):
        x[sibling] = torch.nan
    got, others = solve(problem, target), [*range(100), *range(141, 150)]
    assert all(torch.equal(got[x][others], want[x][others]) for x in ("out", "dq"))
    assert all(torch.equal(got[x][others[70:]], want[x][others[70:]]) for x in ("dk", "dv"))
    assert got["dk"][:70].isnan().all()  # the parent's sum takes in every child


def test_a_query_that_sees_no_key_passes_nothing_on(target):
    problem = draw(target.fitted(CASES["a window that hidden keys leave empty"]))
    want = solve(problem, target)
    problem.dout[29:150] = problem.dout[162:] = torch.nan
    got = solve(problem, target)
    assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("target", ["triton", "cuda"], indirect=True)
def test_a_walk_up_a_chain_ends_where_the_window_does(target):
    """With no GPU, the bytes that the forward loads show it."""
    loads = []
    for count in (6, 18):
        case = Case(
            [2] * count, heads=(1, 1), parents=chain(count), options={"window_size": (3, 0)}
        )
        problem = draw(target.fitted(case))
        with interpreted() if target.interpreted else contextlib.nullcontext() as run:
            judge(solve(problem, target), problem, target.device)
        if run is not None:
            loads.append(run.launches[0][2]["load"])
        elif target.stand_in is not None:
            loads.append(target.stand_in.launches[-3].counts["load"])
    assert not loads or loads[1] < 3.6 * loads[0]


def test_roots_alone_have_the_dropout_of_a_plain_pack():
    case = Case([70, 9], options={**CAUSAL, "dropout_p": 0.5})
    plain, roots = (
        solve(draw(dataclasses.replace(case, parents=x)), Target("cpu")) for x in (None, [-1, -1])
    )
    assert torch.equal(plain["out"], roots["out"])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
class TestAtScale:
    def test_a_chain_a_thousand_deep_is_one_long_sequence(self, backend):
        problem = draw(
            Case([1, 3] * 500, heads=(2, 1), size=8, parents=chain(1000), options=CAUSAL)
        )
        results = solve(problem, Target(backend))
        problem.options = {"cu_seqlens": boundaries([2000]), **CAUSAL}
        judge(results, problem)

    def test_a_parent_of_ten_thousand_children(self, backend):
        """Each child is one token, so plain PyTorch can take them all as one batch."""
        q, k, v = inputs = [torch.randn(10_020, 1, 8, requires_grad=True) for _ in "qkv"]
        parents = torch.tensor([-1] + [0] * 10_000)
        cu = boundaries([20] + [1] * 10_000)
        got = varattn.varlen_attention(*inputs, cu, causal=True, parents=parents, backend=backend)
        keys, values = (torch.cat([x[:20, 0].expand(10_000, -1, -1), x[20:]], 1) for x in (k, v))
        want = torch.nn.functional.scaled_dot_product_attention(q[20:], keys, values)
        results = [(x, *torch.autograd.grad(x.square().sum(), inputs)) for x in (got[20:], want)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_kernels_threads_add_in_a_fixed_order(threads, dtype):
    lengths, parents = [300, *[5, 130, 0, 70] * 4], [-1]
    for first in range(1, 17, 4):
        parents += [0, first, first + 1, first]
    used = [0 if b % 5 == 3 else n for b, n in enumerate(lengths)]
    case = Case(
        lengths, dtype=dtype, used_k=used, parents=parents, options={"window_size": (200, 0)}
    )
    threads(6)
    want = check(problem := draw(case), Target("cpu"))
    for _ in range(10):
        got = solve(problem, Target("cpu"))
        assert all(torch.equal(got[name], want[name]) for name in want)


def test_float64_on_the_torch_backend():
    check(draw(forest_with_every_feature(torch.float64)), Target("torch"))
