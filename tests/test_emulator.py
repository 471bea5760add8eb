"""The emulator itself: small Triton kernels with known answers, and faults that it must catch."""

import collections

import pytest
import torch
import triton
import triton.language as tl

from tests.gpusim.driver import active
from tests.gpusim.emulator import EmulatingDriver
from tests.gpusim.memory import Bounds
from tests.gpusim.ptx import EmulationError, run_grid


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


def run_ptx(body):
    """One warp. %r0 is the lane and %rd1 its element of `data`, which receives %r1 at the end."""
    data, counts = torch.arange(32, dtype=torch.int32), collections.Counter()
    ptx = f""".entry test(.param .u64 data) {{
        .reg .b32 %r<4>; .reg .b64 %rd<2>; .reg .pred %p<1>;
        ld.param.u64 %rd0, [data]; mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 4, %rd0;
        {body}
        st.global.b32 [%rd1], %r1; ret; }}"""
    run_grid(
        ptx, (1, 1, 1), 32, 4096, [data.data_ptr().to_bytes(8, "little")], Bounds([data]), counts
    )
    return data.tolist(), counts


COPY = "shl.b32 %r2, %r0, 2; cp.async.ca.shared.global [%r2], [%rd1], 4; cp.async.commit_group;"


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("", [-1] * 32),
        ("ld.shared.b32 %r1, [8];", [-1] * 32),
        ("setp.lt.u32 %p0, %r0, 2; @%p0 mov.u32 %r1, 7;", [7, 7] + [-1] * 30),
        (f"{COPY} cp.async.wait_group 1; ld.shared.b32 %r1, [%r2];", [-1] * 32),
        (f"{COPY} cp.async.wait_group 0; ld.shared.b32 %r1, [%r2];", list(range(32))),
    ],
)
def test_what_was_never_written_is_poison(body, want):
    assert run_ptx(body)[0] == want


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (4, 0), (8, 1), (128, 31), (124, 0)])
def test_bank_conflicts(stride, conflicts):
    _, counts = run_ptx(f"mul.lo.u32 %r2, %r0, {stride}; ld.shared.b32 %r1, [%r2];")
    assert (counts["shared_accesses"], counts["bank_conflicts"]) == (1, conflicts)


@pytest.mark.parametrize(("stride", "conflicts"), [(16, 0), (128, 7), (144, 0)])
def test_ldmatrix_bank_conflicts(stride, conflicts):
    load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r2];"
    assert run_ptx(f"mul.lo.u32 %r2, %r0, {stride}; {load}")[1]["bank_conflicts"] == conflicts


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("sin.approx.f32 %r1, %r0;", EmulationError, "unknown instruction.*sin.approx"),
        ("add.sat.s32 %r1, %r0, 1;", EmulationError, "unknown instruction.*add.sat"),
        ("cvt.rz.f16.f32 %r1, %r0;", EmulationError, "unknown instruction"),
        ("mov.u32 %r1, %clock;", EmulationError, "unknown register %clock"),
        ("ld.shared.b32 %r1, [4096];", IndexError, "out-of-bounds shared"),
        ("ld.shared.b32 %r1, [2];", EmulationError, "misaligned"),
        ("st.global.b32 [%rd1+4], %r0;", IndexError, "out-of-bounds store"),
    ],
)
def test_it_stops_rather_than_guess(body, kind, words):
    with pytest.raises(kind, match=words):
        run_ptx(body)
