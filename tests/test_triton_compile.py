"""The shipped launch path, compiled for real cards behind the stand-in driver."""

import collections
import functools
import random

import pytest
import torch

from tests.accuracy import check
from tests.cases import CAUSAL, every_feature
from tests.gpusim.driver import StandInDriver, active
from tests.gpusim.interpreter import interpreted
from tests.problem import Case, draw, solve
from tests.targets import Target

TRITON = Target("triton")
KERNELS = ["attend", "query_gradients", "key_gradients"]


def launches(case, driver):
    before = len(driver.launches)
    with active(driver):
        solve(draw(case), TRITON)
    return [launch for launch in driver.launches[before:] if launch.name in KERNELS]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 72), (torch.bfloat16, 256), (torch.float32, 64)]
)
def test_every_feature_compiles(arch, dtype, size):
    compiled = launches(every_feature(dtype, size), StandInDriver(arch))
    assert [launch.name for launch in compiled] == KERNELS
    assert all(launch.binary.startswith(b"\x7fELF") for launch in compiled)


@pytest.mark.parametrize("size", [128, 192, 256])
def test_the_backward_fits_a_consumer_card(size):
    case = Case([50, 9], size=size, dtype=torch.bfloat16, options=CAUSAL)
    compiled = launches(case, StandInDriver("sm_86"))
    assert [launch.metadata.shared <= 101_376 for launch in compiled] == [True] * 3


def test_tiles_step_down_to_fit():
    case = Case([50, 9], size=64, dtype=torch.bfloat16, options=CAUSAL)
    assert max(x.metadata.shared for x in launches(case, StandInDriver("sm_80"))) > 20_000
    squeezed = launches(case, StandInDriver("sm_80", shared_memory=20_000))
    assert [launch.metadata.shared <= 20_000 for launch in squeezed] == [True] * 3


def test_new_packs_compile_nothing_new():
    rng, driver = random.Random(0), StandInDriver("sm_80")
    variants = collections.defaultdict(set)
    for _ in range(100):
        lengths = [rng.choice([1, 16, rng.randint(1, 250)]) for _ in range(rng.choice([1, 2, 16]))]
        case = Case(lengths, heads=(2, 2), size=64, dtype=torch.float16, options=CAUSAL)
        case.max_seqlen = max(lengths)
        for launch in launches(case, driver):
            variants[launch.name].add(launch.metadata.hash)
    assert {name: len(hashes) for name, hashes in variants.items()} == dict.fromkeys(KERNELS, 1)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_follows_torchs_setting(precision, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = precision
    for launch in launches(Case([20]), StandInDriver("sm_80")):
        assert (".tf32" in launch.assembly) == (precision == "tf32")


@pytest.mark.parametrize(("multiprocessors", "split"), [(1, False), (108, True)])
def test_few_key_tiles_are_split_to_fill_the_chip(multiprocessors, split):
    case = Case([150], heads=(7, 1), dtype=torch.bfloat16, unused=(2, 2), options=CAUSAL)
    with interpreted(multiprocessors=multiprocessors) as run:
        check(draw(case), TRITON)
    assert [name for name, _, _ in run.launches] == KERNELS + ["add_parts"] * 2 * split
