"""The emulator itself, on small Triton kernels with known answers."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tools.gpusim.driver import active
from tools.gpusim.emulator import EmulatingDriver
from tools.gpusim.ptx import EmulationError


@pytest.fixture(params=["sm_80", "sm_90", "sm_120"])
def driver(request):
    with active(EmulatingDriver(request.param)) as stand_in:
        yield stand_in


@triton.jit
def matmul(a, b, c, depth, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    i, j, k = tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((64, N), tl.float32)
    for start in range(0, depth, K):
        rows = (start + k)[:, None]
        right = tl.load(b + (j * depth + rows if TRANSPOSED else rows * N + j))
        total = tl.dot(tl.load(a + i * depth + (start + k)[None, :]), right, total)
    tl.store(c + i * N + j, total)


@pytest.mark.parametrize(
    ("dtype", "n", "k", "transposed"),
    [
        (torch.float16, 128, 64, False),
        (torch.bfloat16, 32, 32, True),
        (torch.bfloat16, 16, 16, False),
    ],
)
def test_a_pipelined_matmul_is_exact_and_counted(driver, dtype, n, k, transposed):
    a, b = (torch.randint(-8, 9, shape).to(dtype) for shape in ((64, 192), (192, n)))
    c = torch.full((64, n), torch.nan)
    matmul[(1,)](a, b.T.contiguous() if transposed else b, c, 192, n, k, transposed, num_stages=3)
    assert torch.equal(c, a.float() @ b.float())
    (launch,) = driver.launches
    assert ("wgmma" in launch.assembly) == (driver.arch == "sm_90")
    counts = [launch.counts[name] for name in ("flops", "load", "store")]
    assert counts == [2 * 64 * n * 192, a.nbytes + b.nbytes, c.nbytes]


def test_turings_fragment_layout_on_code_that_triton_compiled(tmp_path):
    """Triton no longer picks m16n8k8 by itself, but still lowers a layout that asks for it."""
    a, b = (torch.randint(-8, 9, shape).half() for shape in ((64, 192), (192, 32)))
    c, source = torch.full((64, 32), torch.nan), tmp_path / "matmul.ttgir"
    with active(EmulatingDriver("sm_80")) as driver:
        ampere = matmul[(1,)](a, b, c.clone(), 192, 32, 32, False, num_stages=1).asm["ttgir"]
        source.write_text(ampere.replace("versionMinor = 0", "versionMinor = 1"))
        triton.compile(str(source))[1, 1, 1](a, b, c, 192)
    assert set(re.findall(r"mma.sync.aligned.(\w+)", driver.launches[-1].assembly)) == {"m16n8k8"}
    assert torch.equal(c, a.float() @ b.float())


@triton.jit
def softmax(x, y, width):
    offsets = (tl.program_id(0) * 4 + tl.arange(0, 4))[:, None] * width + tl.arange(0, 256)[None, :]
    inside = tl.arange(0, 256)[None, :] < width
    values = tl.load(x + offsets, inside, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(y + offsets, weights / tl.sum(weights, 1)[:, None], inside)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_reductions_and_conversions(driver, dtype):
    x = torch.randn(8, 201).to(dtype)
    y = torch.full_like(x, torch.nan)
    softmax[(2,)](x, y, 201)
    torch.testing.assert_close(y, x.softmax(1))


@triton.jit
def integers(x, y, divisor):
    i = tl.arange(0, 128)
    a = tl.load(x + i)
    tl.store(y + i, a // divisor)
    tl.store(y + 128 + i, a % 7)
    tl.store(y + 256 + i, a >> 5 & 0xFF)
    tl.store(y + 384 + i, (a.to(tl.int64) * divisor >> 20).to(tl.int32))
    tl.store(y + 512 + i, tl.where(a < 0, ~a, a ^ i << 3))


def test_integer_arithmetic(driver):
    a, y = torch.randint(-(2**31), 2**31, (128,)), torch.zeros(5, 128, dtype=torch.int32)
    integers[(1,)](a.int(), y, -1003)
    quotient, last = a.div(-1003, rounding_mode="trunc"), a ^ torch.arange(128) << 3
    want = [quotient, a.fmod(7), a >> 5 & 0xFF, a * -1003 >> 20, torch.where(a < 0, ~a, last)]
    assert torch.equal(y.long(), torch.stack(want))


@triton.jit
def copy(x, y, shift):
    i = tl.arange(0, 512)
    tl.store(y + i, tl.load(tl.multiple_of(x + shift + i, 16)))


def test_a_stray_load_and_a_false_alignment_hint_are_caught(driver):
    x, y = torch.randn(520), torch.zeros(512)
    copy[(1,)](x, y, 8)
    assert torch.equal(y, x[8:])
    with pytest.raises(IndexError, match="out-of-bounds load"):
        copy[(1,)](x, y, 12)
    with pytest.raises(EmulationError, match="misaligned 16-byte global load"):
        copy[(1,)](x, y, 2)


def test_the_cards_limits(driver):
    x = torch.zeros(512)
    with pytest.raises(RuntimeError, match="cannot launch a grid"):
        copy[1, 65_536](x, x, 0)
    with pytest.raises(triton.OutOfResources, match="threads"):
        copy[(1,)](x, x, 0, num_warps=64)
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        matmul[(1,)](x.half(), x.half(), x, 512, 128, 128, False, num_stages=8)
