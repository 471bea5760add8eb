"""The table and seeded random cases, on every backend, under the accuracy rule."""

import dataclasses

import pytest
import torch

from tests.accuracy import check, check_huge_logits, judge
from tests.cases import CASES, CAUSAL, every_feature, random_case
from tests.problem import Case, draw, solve
from tests.targets import Target
from varattn import backends, diagnostics


@pytest.mark.parametrize("name", CASES)
def test_table(target, name):
    check(draw(target.fitted(CASES[name])), target)


@pytest.mark.parametrize("seed", range(30))
def test_random(target, seed):
    check(draw(target.fitted(random_case(seed)), seed), target)


def test_float64_on_the_torch_backend():
    check(draw(every_feature(torch.float64)), Target("torch"))


def test_the_torch_backend_across_its_tiles():
    case = Case([600, 520, 3], [700, 300, 3], (2, 1), options={"window_size": (300, 20)})
    check(draw(dataclasses.replace(case, alibi="sequence", sinks=True)), Target("torch"))


def test_too_large_a_head_is_refused_by_name_or_else_falls_back(target, monkeypatch):
    problem = draw(Case([20, 9], size=520, dtype=target.dtype(), options=CAUSAL))
    want = check(problem, target._replace(backend="torch"))
    if target.backend == "torch":
        return
    with pytest.raises(ValueError, match="the head size is 520"):
        solve(problem, target)
    monkeypatch.setattr(backends, "kernels_for", lambda x: (target.backend,))
    monkeypatch.setattr(diagnostics, "warned", set())
    with pytest.warns(RuntimeWarning, match=f"'{target.backend}' cannot run: the head size is 520"):
        got = solve(problem, target._replace(backend=None))
    assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (4, 128)])
def test_huge_logits(target, tokens, size):
    check_huge_logits(tokens, size, target)


@pytest.mark.parametrize("queries", [70, 2])
def test_huge_logits_that_round(target, queries):
    dtype = target.dtype(torch.bfloat16)
    spread = 1e5 if dtype == torch.bfloat16 else 1e4
    problem = draw(target.fitted(Case([queries], [70], spread=spread, dtype=dtype)))
    if dtype == torch.float16:
        problem.v /= 1e4  # or dQ and dK would pass float16's range
    results = solve(problem, target)
    assert all(x.isfinite().all() for x in results.values())
    assert results["dv"].abs().max() < 100  # a few rows of the output's gradient
    assert results["dv"].abs().max() > 1


@pytest.mark.parametrize("sinks", [False, True])
def test_a_query_that_sees_no_key_passes_nothing_on(target, sinks):
    problem = draw(target.fitted(Case([5], [2], sinks=sinks, options=CAUSAL)))
    want = check(problem, target)
    problem.dout[:3] = torch.nan
    got = solve(problem, target)
    assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_nan_in_use_is_not_hidden(target, name):
    problem = draw(target.fitted(Case([10], heads=(1, 1))))
    getattr(problem, name)[4] = torch.nan
    assert solve(problem, target)["out"][4].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("window", [(99, 0), (101, 0), (100, 1)])
def test_control_a_mask_wrong_by_one_key_fails(dtype, window):
    problem = draw(Case([200], dtype=dtype, options={"window_size": window}))
    results = check(problem, Target("torch"))
    problem.options["window_size"] = (100, 0)
    with pytest.raises(AssertionError, match="out is off"):
        judge(results, problem)


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv", "dsinks"])
@pytest.mark.parametrize("fault", [1.0001, torch.nan])
def test_control_a_fault_in_any_result_fails(name, fault):
    problem = draw(Case([50], sinks=True))
    results = check(problem, Target("torch"))
    results[name] *= fault
    with pytest.raises(AssertionError, match=f"{name} is off"):
        judge(results, problem)


def test_control_an_unused_row_must_be_exactly_zero():
    problem = draw(Case([5], unused=(0, 1)))
    results = check(problem, Target("torch"))
    results["dk"][-1] = 1e-30
    with pytest.raises(AssertionError, match="dk is not exact"):
        judge(results, problem)
