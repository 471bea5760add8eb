"""The compiled kernels, run in the PTX emulator, under the accuracy rule."""

import contextlib
from unittest import mock

import pytest
import torch

import varattn
from tests.accuracy import check, check_huge_logits
from tests.cases import CASES, CAUSAL, every_feature, forest_with_every_feature
from tests.problem import Case, draw
from tests.targets import Target
from tools.compiled import work
from tools.gpusim.driver import UNKNOWN_CARD, StandInDriver, active
from tools.gpusim.emulator import EmulatingDriver
from varattn.accuracy import poisoned
from varattn.backends.triton import launch
from varattn.backends.triton.tiles import TileClass, choose

TRITON = Target("triton")
CARDS = ["sm_80", "sm_86", "sm_90", "sm_120"]
HALVES = [torch.float16, torch.bfloat16]


@contextlib.contextmanager
def emulated(arch, length="short", **card):
    """Long sequences would take too long, so their tiles run on short ones."""
    with (
        mock.patch.object(launch, "length_class", return_value=length),
        active(EmulatingDriver(arch, **card)) as driver,
    ):
        yield driver


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_feature(arch, dtype):
    case = every_feature(dtype, 128 if dtype == torch.bfloat16 else 40)
    with emulated(arch):
        check(draw(case), TRITON)


@pytest.mark.parametrize(("arch", "size"), [("sm_80", 40), ("sm_90", 64)])
def test_a_forest_with_every_feature(arch, size):
    with emulated(arch):
        check(draw(forest_with_every_feature(torch.bfloat16, size)), TRITON)


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        ("sm_80", "head sizes 576 and 512"),
        ("sm_86", "decoding latent attention"),
        ("sm_90", "a forest at head size 320"),
        ("sm_120", "every feature at head size 512"),
    ],
)
def test_large_heads(arch, name):
    with emulated(arch) as driver:
        check(draw(CASES[name]), TRITON)
    assert not any("wgmma" in x.assembly for x in driver.launches)


ROWS = [(64, "short"), (64, "long"), (128, "short"), (128, "long"), (256, "short"), (512, "short")]
SAMPLE = {"sm_80": ROWS[:3], "sm_86": ROWS[4:], "sm_90": ROWS[2:4], "sm_120": ROWS[1:2]}


@pytest.mark.parametrize(
    ("arch", "size", "length"),
    [
        pytest.param(arch, *row, marks=() if row in SAMPLE[arch] else pytest.mark.every_tile)
        for arch in CARDS
        for row in ROWS
    ],
)
def test_each_row_of_the_table_and_its_work(arch, size, length):
    lengths, dtype = [139, 9], HALVES[length == "short"]
    with emulated(arch, length, multiprocessors=1) as driver:
        check(draw(Case(lengths, heads=(2, 1), size=size, dtype=dtype, options=CAUSAL)), TRITON)
    if size <= 128:  # past that, some warps repeat the product of Q and K
        tiles = choose(TileClass(arch, "half", size, length))
        forward, backward = map(
            sum, zip(*(work.our_products(n, 2, tiles) for n in lengths), strict=True)
        )
        flops = [x.counts["flops"] for x in driver.launches[-3:]]
        assert (flops[0], flops[1] + flops[2]) == (2 * size * forward, 2 * size * backward)


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.every_tile), "sm_90"])
@pytest.mark.parametrize(
    "name",
    [
        *("one key each", "14 heads on 2", "head sizes 192 and 128", "head size 7", "head size 80"),
        *("far apart", "odd strides", "one key head on a long sequence", "5 queries on 2 keys"),
    ],
)
def test_from_the_common_table(arch, name):
    with emulated(arch):
        check(draw(CASES[name]), TRITON)


def test_an_unknown_card_and_a_small_one():
    problem = draw(Case([70, 9], size=96, dtype=torch.bfloat16, options=CAUSAL))
    for card in ({"arch": UNKNOWN_CARD}, {"arch": "sm_80", "shared_memory": 20_000}):
        with emulated(**card):
            check(problem, TRITON)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (4, 128)])
def test_huge_logits(arch, tokens, size):
    with emulated(arch):
        check_huge_logits(tokens, size, TRITON)


def test_the_forward_is_one_launch_that_writes_each_byte_once():
    case = Case([40, 9], size=128, dtype=torch.bfloat16, unused=(5, 70), used_q=[3, 9])
    problem = draw(case)
    options = dict(problem.options, backend="triton", return_lse=True)
    with emulated("sm_80") as driver:
        out, lse = varattn.varlen_attention(problem.q, problem.k, problem.v, **options)
    assert [x.name for x in driver.launches] == ["varattn_probe", "varattn_fwd"]
    assert driver.launches[1].counts["store"] == out.nbytes + 3 * lse.nbytes  # and two statistics

    # A kernel that does not run leaves the poison, so nothing else clears the output.
    with active(StandInDriver("sm_80")), poisoned():
        assert varattn.varlen_attention(problem.q, problem.k, problem.v, **options)[0].isnan().all()
