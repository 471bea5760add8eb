"""What only the Hopper kernels have: their variants and their machine code."""

import random

import pytest
import torch

import varattn
from tests.accuracy import check
from tests.cases import CAUSAL, every_feature
from tests.problem import Case, draw, solve
from tests.sources import rewrite
from tests.targets import Target
from tools.compiled import hopper_kernels
from varattn.backends.hopper.variants import DKV, DQ, FORWARD, HEAD_SIZES, KERNELS, Variant

HOPPER = Target("hopper")


def faults(kernel, size=128, forest=False, **changes):
    variant = Variant.of(kernel, True, size, 4, False, forest)
    variant = variant._replace(tile=variant.tile._replace(**changes))
    return hopper_kernels.faults(hopper_kernels.by_nvrtc(variant))


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_the_main_loops_are_clean(size):
    assert [faults(kernel, size) for kernel in KERNELS] == [[], [], []]


def test_and_so_are_a_forests():
    assert [faults(kernel, forest=True) for kernel in KERNELS] == [[], [], []]


def test_control_a_loop_that_lacks_registers_is_found_out():
    assert {"spills", "serialised wgmma", "too many instructions"} <= {*faults(DQ, step=128)}


def test_control_a_softmax_after_its_wait_is_found_out(monkeypatch):
    rewrite(monkeypatch, "hopper/pipeline.cuh", "matrix.pin();\n    wait();", "matrix.pin();")
    assert faults(FORWARD) == ["softmax beside no product"]


@pytest.mark.parametrize("size", HEAD_SIZES[1:])  # the table of cases has 64
def test_every_feature_at_each_head_size(target, size):
    check(draw(target.fitted(every_feature(torch.float16, size))), target)


@pytest.mark.parametrize("group", [5, 33])
def test_groups_that_leave_a_tile_spare_rows(target, group):
    check(draw(Case([27, 2], heads=(group, 1), size=64, dtype=torch.float16)), target)


def test_a_huge_row_changes_no_bit_of_the_rows_in_its_warp(target):
    problem = draw(Case([40], size=64, dtype=torch.bfloat16, options=CAUSAL))
    want = check(problem, target)
    problem.q[20] *= 1e4
    got, others = check(problem, target), torch.arange(40) != 20
    assert all(torch.equal(got[name][others], want[name][others]) for name in ("out", "dq"))


def test_rows_on_each_side_of_huge(target):
    """Their maxima pass the threshold at different steps."""
    problem = draw(Case([300], heads=(1, 1), size=64, dtype=torch.float16))
    problem.q[..., 0], problem.k[:, 0, 0] = 32, torch.linspace(44.6, 43.5, 300)
    lse = check(problem, target)["lse"] * 1.4427
    assert lse.min() > 256 > 43.9 * 32 / 8 * 1.4427


@pytest.mark.parametrize("seed", range(2))
def test_warpgroups_in_random_order_give_the_same_bits(driver, seed):
    problem = draw(Case([150, 9], heads=(3, 1), size=64, dtype=torch.float16, options=CAUSAL))
    want, driver.order = solve(problem, HOPPER), random.Random(seed)
    got = solve(problem, HOPPER)
    assert all(torch.equal(got[name], want[name]) for name in want)


def test_the_work_that_is_done(driver):
    """Each result's bytes are written once, and only the steps that the mask shows are computed."""
    q, k = (torch.randn(256, h, 64, dtype=torch.float16, requires_grad=True) for h in (2, 1))
    cu = torch.tensor([0, 256])
    out, lse = varattn.varlen_attention(q, k, k, cu, causal=True, backend="hopper", return_lse=True)
    out.backward(out)
    counts = {launch.name: launch.counts for launch in driver.launches}
    stored = [counts[kernel]["store"] for kernel in KERNELS]
    assert stored == [q.nbytes + 3 * lse.nbytes, q.nbytes + 2 * lse.nbytes, 2 * k.nbytes]
    # Products of 64 rows, 64 columns and the head. In the forward, a step has 128 columns.
    products = {FORWARD: 2 * 2 * (4 * 1 + 4 * 2), DQ: 3 * 2 * (1 + 2 + 3 + 4), DKV: 4 * 20}
    assert {x: counts[x]["flops"] / (2 * 64**3) for x in KERNELS} == products
    for moves in ("ldmatrix", "stmatrix"):
        assert [counts[kernel][f"{moves}_conflicts"] for kernel in KERNELS] == [0, 0, 0]
