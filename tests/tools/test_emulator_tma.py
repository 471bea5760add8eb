"""The emulator's TMA, swizzles and mbarriers, on PTX that Triton made from descriptors."""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from tools.gpusim.driver import Launch, active
from tools.gpusim.emulator import EmulatingDriver
from tools.gpusim.ptx import EmulationError
from tools.gpusim.tensor_map import TensorMap


@pytest.fixture
def driver():
    with active(EmulatingDriver("sm_90")) as stand_in:
        yield stand_in


@triton.jit
def matmul(a, b, c, depth, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    total = tl.zeros((64, N), tl.float32)
    for k in range(0, depth, K):
        right = b.load([0, k]).T if TRANSPOSED else b.load([k, 0])
        total = tl.dot(a.load([0, k]), right, total)
    c.store([0, 0], total.to(tl.float16))


def multiply(n=128, k=64, transposed=False):
    """Each matrix ends inside a box: 50 rows, 8 columns short, and a depth of 328."""
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((50, 328), (328, n - 8)))
    c = torch.full((64, n), torch.nan).half()
    right = (b.T.contiguous(), [n, k]) if transposed else (b, [k, n])
    boxes = ((a, [64, k]), right, (c[:50, : n - 8], [64, n]))
    matmul[(1,)](
        *(TensorDescriptor.from_tensor(*x) for x in boxes), 328, n, k, transposed, num_stages=3
    )
    assert torch.equal(c[:50, : n - 8], a @ b)
    assert c.isnan().sum() == c.numel() - 50 * (n - 8)


@pytest.mark.parametrize(
    ("n", "k", "transposed", "swizzles"),
    [(128, 64, False, {3}), (32, 32, False, {2}), (64, 32, True, {2, 3}), (16, 16, True, {1})],
)
def test_a_pipelined_matmul_is_exact_and_clipped(driver, n, k, transposed, swizzles):
    multiply(n, k, transposed)
    (launch,) = driver.launches
    assert {x["swizzle"] for x in launch.metadata.tensordesc_meta} == swizzles
    assert all(x in launch.assembly for x in ("wgmma", "bulk.tensor", "mbarrier.try_wait"))


@pytest.mark.parametrize(
    ("removed", "complaint"),
    [
        (r"mbarrier\.try_wait[^;]*;\s*@[^;]*;", "without waiting for the write before"),
        (r"wgmma\.wait_group[^;]*;", "without waiting for a read of it"),
        (r"fence\.proxy\.async[^;]*;", "no proxy fence"),
        (r"cp\.async\.bulk\.wait_group[^;]*;", "still reads shared memory"),
    ],
)
def test_control_its_waits_and_fences_are_needed(driver, monkeypatch, removed, complaint):
    read = Launch.assembly_of
    monkeypatch.setattr(
        Launch, "assembly", property(lambda x: re.sub(removed, "", read(x.metadata)))
    )
    with pytest.raises(EmulationError, match=complaint):
        multiply()


@triton.jit
def copy_ragged(source, loaded, target, start, length):
    box = load_ragged(source, start, length, [0, 1, 0])
    i, j, k = tl.arange(0, 8)[:, None, None], tl.arange(0, 2)[None, :, None], tl.arange(0, 64)
    tl.store(loaded + i * 128 + j * 64 + k[None, None, :], box)
    store_ragged(target, start, length, [0, 1, 0], box)


def test_a_map_of_five_axes_that_wraps_around_the_address_space(driver):
    """It is the form that the Hopper kernels use, to stop at a sequence's end."""
    source = torch.randn(20, 3, 64).half()
    loaded, target = torch.full((8, 2, 64), torch.nan).half(), torch.full_like(source, 9)
    maps = (create_ragged_descriptor(x, [8, 2, 64]) for x in (source, target))
    copy_ragged[(1,)](next(maps), loaded, next(maps), 11, 5)
    assert torch.equal(loaded, torch.cat([source[11:16, 1:], torch.zeros(3, 2, 64)]))
    assert torch.equal(target[11:16, 1:], source[11:16, 1:])
    target[11:16, 1:] = 9
    assert (target == 9).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"address": 4104}, "address"),
        ({"address": 0}, "address"),
        ({"shape": (64, 0)}, "size"),
        ({"shape": (64, 2**32 + 1)}, "size"),
        ({"strides": (136,)}, "multiple of 16"),
        ({"strides": (2**40,)}, "under 2"),
        ({"box": (64, 257)}, "from 1 to 256"),
        ({"box": (4, 8)}, "multiple of 16 bytes"),
        ({"swizzle": 64}, "fit the swizzle"),
        ({"shape": (64,) * 6, "strides": (128,) * 5, "box": (8,) * 6}, "five axes"),
    ],
)
def test_the_drivers_rules(changes, words):
    good = TensorMap(4096, 2, [64, 9], [128], [64, 8], 128)
    assert (good.broken_rule(), TensorMap.decoded(good.encoded())) == (None, good)
    assert words in good._replace(**changes).broken_rule()
