"""The whole table of cases again, at the head sizes that have code of their own."""

import dataclasses

import pytest

from tests.accuracy import check
from tests.cases import CASES
from tests.problem import draw

NAMES = [name for name in CASES if "head size" not in name]
LARGE = [(320, 320), (512, 512), (576, 512)]
ON_TURING = [(160, 160), (192, 192), (256, 256)]


def check_at(sizes, name, target):
    case = dataclasses.replace(CASES[name], size=sizes[0], value_size=sizes[1])
    check(draw(target.fitted(case)), target)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize("sizes", LARGE, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_on_the_cpu(target, sizes, name):
    check_at(sizes, name, target)


@pytest.mark.every_tile
@pytest.mark.parametrize(
    ("target", "sizes"),
    [*(("triton", x) for x in LARGE), *(("cuda-turing", x) for x in ON_TURING)],
    indirect=["target"],
    ids=str,
)
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(target, sizes, name):
    check_at(sizes, name, target)
