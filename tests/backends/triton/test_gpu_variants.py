"""Many compiled variants on a real GPU, as only there can a fault of ptxas show."""

import dataclasses
import itertools

import pytest
import torch

from tests.accuracy import check
from tests.cases import CAUSAL, every_feature, random_case
from tests.problem import Case, draw, solve
from tests.targets import needs_gpu, target_named
from varattn.backends.triton import launch

pytestmark = needs_gpu
SIZES = (5, 8, 24, 33, 48, 64, 96, 100, 128, 192, 256, 320, 512)


@pytest.fixture
def triton_target():
    with target_named("triton") as target:
        yield target


@pytest.mark.parametrize(("size", "value_size"), list(itertools.product(SIZES, repeat=2)))
def test_each_pair_of_head_sizes(triton_target, size, value_size):
    seed = 1000 * size + value_size
    case = random_case(seed)
    changes = {"size": size, "value_size": value_size, "used_q": None, "used_k": None}
    changes |= {"lengths": [150, 7], "key_lengths": None}
    changes["dtype"] = (torch.float16, torch.bfloat16)[(size + value_size) // 8 % 2]
    check(draw(dataclasses.replace(case, **changes), seed), triton_target)


@pytest.mark.parametrize("length", ["short", "long"])
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("group", [1, 3, 4, "every feature"])
def test_each_row_of_the_table(triton_target, monkeypatch, length, size, group):
    monkeypatch.setattr(launch, "length_class", lambda *_: length)
    case = every_feature(torch.bfloat16, size)
    if group != "every feature":
        case = Case([530, 9, 130], heads=(2 * group, 2), size=size, dtype=torch.bfloat16)
        case.options = CAUSAL
    check(draw(case), triton_target)


@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (33, 5), (96, 16), (24, 128), (256, 256)])
def test_tf32_stays_near_float32(triton_target, matmul, sizes):
    """TF32 cuts operands to float16's 11 bits, so on float16's values only P and dS lose any."""
    case = Case([150, 7], size=sizes[0], value_size=sizes[1], dtype=torch.float16, options=CAUSAL)
    problem = draw(case)
    wide = {name: getattr(problem, name).float() for name in ("q", "k", "v", "dout")}
    problem = dataclasses.replace(problem, **wide)
    want = check(problem, triton_target)
    matmul.fp32_precision = "tf32"
    for name, got in solve(problem, triton_target).items():
        error = (got - want[name]).abs().max() / want[name].abs().max()
        assert error <= 2 * torch.finfo(torch.float16).eps, name
