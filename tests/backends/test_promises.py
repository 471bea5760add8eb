"""Isolation, determinism and scale, on every backend."""

import dataclasses

import pytest
import torch

import varattn
from tests.accuracy import judge
from tests.backends.hopper.lists import recorded_lists
from tests.cases import CAUSAL
from tests.problem import Case, boundaries, draw, solve
from tests.targets import with_dropout
from tools.gpusim.interpreter import interpreted
from varattn.backends.hopper.variants import DKV, KERNELS
from varattn.backends.triton.kernels.bad_indices import MOST_CHECKERS

ROWS = ("q", "k", "v", "dout")


def by_token(results, rows):
    return {name: x[:, rows] if name == "lse" else x[rows] for name, x in results.items()}


def both_ends(programs):
    """All of a huge grid would take an hour with no GPU."""
    return [x for x in range(programs) if min(x, programs - x) < 16]


def solve_both_ends_on_hopper(problem, target, count):
    """With a block for each entry of the work list, those of the outer sequences can be picked."""
    driver = target.stand_in

    def choose(blocks):
        if (kernel := driver.launches[-1].name) not in KERNELS:
            return None
        (_, busy), *entries = lists[kernel == DKV].tolist()
        assert busy <= blocks
        return [at for at, (_, b) in enumerate(entries[:busy]) if not 4 <= b < count - 4]

    driver.multiprocessors, driver.choose_blocks = 10**6, choose
    with recorded_lists() as lists:
        return solve(problem, target)


def same_bits(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("filler", [3.0, torch.nan, torch.inf])
def test_neighbours_change_no_bit(target, filler):
    case = Case([37, 45, 41], heads=(6, 2), dtype=torch.float16, options=CAUSAL)
    problem = draw(target.fitted(case))
    before = solve(problem, target)
    for name in ROWS:
        getattr(problem, name)[:37] = getattr(problem, name)[82:] = filler
    after = solve(problem, target)
    assert same_bits(by_token(before, slice(37, 82)), by_token(after, slice(37, 82)))
    assert not same_bits(by_token(before, slice(37)), by_token(after, slice(37)))


@pytest.mark.parametrize("sizes", [(160, 160), (192, 192), (320, 320), (576, 512)], ids=str)
def test_large_heads_twice_and_beside_nan_change_no_bit(target, sizes):
    case = Case([5, 37, 3], None, (2, 1), *sizes, torch.bfloat16, options=CAUSAL)
    problem = draw(target.fitted(case))
    judge(before := solve(problem, target), problem, target.device)
    for name in ROWS:
        getattr(problem, name)[:5] = getattr(problem, name)[42:] = torch.nan
    after = solve(problem, target)
    assert same_bits(by_token(before, slice(5, 42)), by_token(after, slice(5, 42)))


@pytest.mark.long
def test_same_bits_twice_and_reordered(target, threads):
    threads(2)
    case = Case([1000, 37, 2048], heads=(1, 1), size=16, dtype=torch.float16, options=CAUSAL)
    problem = draw(target.fitted(case))
    first = solve(problem, target)
    assert same_bits(first, solve(problem, target))

    order = torch.arange(3085).roll(2048 + 37)
    moved = {name: getattr(problem, name)[order] for name in ROWS}
    options = {**CAUSAL, "cu_seqlens": boundaries([37, 2048, 1000])}
    reordered = dataclasses.replace(problem, options=options, **moved)
    results = solve(reordered, target)
    judge(results, reordered)
    if target.backend != "torch":  # which may round differently
        assert same_bits(by_token(first, order), results)


@pytest.mark.parametrize(("count", "length"), [(65_536, 2), (8_192, 34)])
def test_very_many_sequences(target, count, length):
    """The pack repeats four sequences, so every repeat has a known answer."""
    case = Case([length] * 4, heads=(2, 1), size=16, dtype=torch.float16, options=CAUSAL)
    small = draw(target.fitted(case))
    moved = {name: getattr(small, name).repeat(count // 4, 1, 1) for name in ROWS}
    options = {**CAUSAL, "cu_seqlens": boundaries([length] * count)}
    problem = dataclasses.replace(small, options=options, **moved)
    if target.interpreted:
        checkers = MOST_CHECKERS.value  # the forward's last programs, which have no tile
        with interpreted(
            choose_programs=lambda n: sorted({*both_ends(n), *both_ends(n - checkers)})
        ) as run:
            results = solve(problem, target)
        assert all(grid[0] < 2.1 * count for _, grid, _ in run.launches)
    elif target.stand_in and target.backend == "hopper":
        results = solve_both_ends_on_hopper(problem, target, count)
    elif target.stand_in:
        target.stand_in.choose_blocks = both_ends
        results = solve(problem, target)
        assert all(launch.grid[0] < 2.1 * count for launch in target.stand_in.launches)
    else:
        results = solve(problem, target)
        middle = by_token(results, slice(4 * length, None)), by_token(results, slice(-4 * length))
        assert target.backend == "torch" or same_bits(*middle)
        torch.testing.assert_close(*middle)
    judge(by_token(results, slice(4 * length)), small)
    judge(by_token(results, slice(-4 * length, None)), small)


@with_dropout
@pytest.mark.parametrize("p", [0.25, 0.6])
def test_dropout_as_seen_from_outside(target, p):
    """With V the identity, the output is the probabilities. This test knows nothing of the hash."""
    q, k = (torch.randn(64, 4, 16).mul(0.3).to(target.device, target.dtype()) for _ in range(2))
    v = torch.eye(64).to(q)[:, None].repeat(1, 4, 1).requires_grad_()
    plan = varattn.Plan(boundaries([64]).to(target.device), backend=target.backend)
    whole, dropped = plan(q, k, v).detach(), plan(q, k, v, dropout_p=p)
    kept = dropped != 0
    assert abs(kept.float().mean() - (1 - p)) < 4 * (p * (1 - p) / kept.numel()) ** 0.5
    torch.testing.assert_close(dropped, whole * kept / (1 - p), rtol=3e-3, atol=0)
    # dV is P' dO, so with dO the identity it shows the probabilities that the backward kept.
    (dv,) = torch.autograd.grad(dropped, v, v.detach())
    torch.testing.assert_close(dv.permute(2, 1, 0), dropped, rtol=3e-3, atol=0)


@with_dropout
def test_dropout_follows_the_generator(target):
    q = torch.randn(20, 2, 16, device=target.device, dtype=target.dtype())
    cu = boundaries([20]).to(target.device)

    def run():
        return varattn.varlen_attention(q, q, q, cu, dropout_p=0.5, backend=target.backend)

    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    assert torch.equal(run(), first)
    assert not torch.equal(second, first)
