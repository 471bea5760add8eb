"""On a GPU bad boundaries raise only later, so the kernels must stay inside their tensors."""

import random

import pytest
import torch
import triton
import triton.language as tl

from tests.targets import Target, late_error, needs_gpu, target_named
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import active
from tools.gpusim.emulator import EmulatingDriver
from tools.gpusim.interpreter import interpreted
from varattn.backends import BACKENDS
from varattn.backends.call import Gradients, Outputs, Upstream
from varattn.plan.describe import describe_batch, describe_call

GUARD_BYTES, GUARD = 2**16, 0xFF  # as any kind of float, these bytes are NaN


def guarded(x, guards):
    """A copy of x between two bands of NaN, which are added to `guards`."""
    memory = torch.full((x.nbytes + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8, device=x.device)
    guards += [memory[:GUARD_BYTES], memory[-GUARD_BYTES:]]
    return memory[GUARD_BYTES:-GUARD_BYTES].view(x.dtype).view(x.shape).copy_(x)


def run_with_bad_boundaries(seed, device="cpu", backend="triton", forest=False):
    """Both passes, straight through the backend, which does not check.

    A store just outside a tensor changes its guard, and a load from there makes the output NaN.
    Half of the seeds have no guards, which would hide such an access from a sanitizer.
    """
    rng = random.Random(seed)
    dtype = rng.choice([torch.int32, torch.int64])
    extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, 10**6]

    def wild(count):
        values = [rng.choice([rng.randint(-9, 90), rng.choice(extremes)]) for _ in range(count)]
        # In order, more of the sequences overlap the tensors, and so do some work.
        return torch.tensor(sorted(values) if seed % 3 == 0 else values, dtype=dtype, device=device)

    guards = []

    def placed(x):
        return guarded(x, guards) if seed % 4 < 2 else x

    size = Target(backend).size(16)
    drawn = (torch.randn(70, 4, size).half(), torch.randn(50, 2, size).half(), torch.rand(4, 4))
    q, k, slopes = (placed(x.to(device)) for x in drawn)
    used_q, used_k = (None, None) if seed % 2 else (wild(4), wild(4))
    batch = describe_batch(wild(5), None, wild(5), None, used_q, used_k, False, (9, 3))
    if forest:
        parents = [rng.choice([b - 1, b - 1, rng.randint(-3, 5), *extremes[:2]]) for b in range(4)]
        batch = batch._replace(
            parents=placed(torch.tensor(parents, dtype=dtype, device=device)),
            bidirectional=placed(torch.arange(4, device=device) % 2 == 0),
        )
    call = describe_call(batch, q, k, k, None if backend == "hopper" else slopes)
    outputs = Outputs(*(placed(x.zero_()) for x in Outputs.empty(call)))
    grads = Gradients(*(placed(x.zero_()) for x in Gradients.empty(call)))
    upstream = Upstream(q, torch.ones_like(outputs.lse), outputs.out, outputs.stats)
    BACKENDS[backend].prepare_forward(call)(call, outputs)
    BACKENDS[backend].prepare_backward(call, upstream)(call, upstream, grads)
    assert all((guard == GUARD).all() for guard in guards), "a store left its tensor"
    assert not outputs.out.isnan().any(), "a load left its tensor"
    assert bool(late_error()) == (backend != "cpu")
    return outputs


@pytest.mark.parametrize("seed", range(10))
def test_bad_boundaries_touch_nothing_outside(seed):
    with interpreted() as run:
        run_with_bad_boundaries(seed)
    assert [counts["load"] > 0 for _, _, counts in run.launches] == [True] * 3


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nor_in_compiled_code(arch):
    with active(EmulatingDriver(arch)) as driver:
        for seed in range(10):
            run_with_bad_boundaries(seed)
    assert len(driver.launches) == 30
    assert any(launch.counts["flops"] for launch in driver.launches)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_nor_in_the_cuda_kernels(arch):
    with attached(CudaDriver(arch)) as driver:
        for seed in range(20):
            run_with_bad_boundaries(seed, backend="cuda")
    assert len(driver.launches) == 60
    assert any(launch.counts["flops"] for launch in driver.launches)


@pytest.mark.parametrize("seed", range(12))
def test_nor_in_the_hopper_kernels_which_must_also_end(seed):
    with attached(CudaDriver("sm_90", multiprocessors=2)) as driver:
        run_with_bad_boundaries(seed, backend="hopper")
    assert len(driver.launches) == 5  # each pass makes its work lists


@pytest.mark.parametrize("name", ["triton", "cuda", "hopper"])
def test_nor_in_a_forest_with_bad_parents(name):
    with target_named(name) as target:
        for seed in range(9):
            outputs = run_with_bad_boundaries(seed, target.device, name, forest=True)
    assert outputs.out.isfinite().all()


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "cuda", "cuda-turing", "hopper"])
def test_nor_on_a_gpu(name):
    """A stray access hits a guard or ends the context, or compute-sanitizer reports it."""
    with target_named(name) as target:
        for seed in range(4):
            for forest in (False, True):
                run_with_bad_boundaries(seed, target.device, target.backend, forest)
    torch.cuda.synchronize()


@triton.jit
def copy_eight(source, target, first):
    index = tl.arange(0, 8)
    tl.store(target + index, tl.load(source + first + index))


@triton.jit
def copy_from_two(first, second, target, dk_rows, stats, deltas):
    index = tl.arange(0, 8)
    tl.store(target + index, tl.load(tl.where(index < 4, first, second) + index))


def test_control_only_the_statistics_may_share_a_load():
    stats, deltas, other, target = (torch.full((8,), float(n)) for n in range(4))
    with interpreted():
        copy_from_two[(1,)](stats, deltas, target, None, stats, deltas)
        assert target.tolist() == [0] * 4 + [1] * 4
        with pytest.raises(IndexError, match="out-of-bounds load"):
            copy_from_two[(1,)](stats, other, target, None, stats, deltas)


@pytest.mark.parametrize("first", [-1, 1, 8, 17])
def test_control_the_interpreter_catches_a_stray_load(first):
    source, target = torch.arange(64.0).view(4, 16)[1:3, :8], torch.zeros(8)
    with interpreted():
        copy_eight[(1,)](source, target, 16)
        assert torch.equal(target, source[1])
        with pytest.raises(IndexError, match="out-of-bounds load"):
            copy_eight[(1,)](source, target, first)
