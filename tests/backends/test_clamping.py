"""On a GPU nobody looks at the boundaries, so the kernels must stay inside their tensors."""

import random

import pytest
import torch
import triton
import triton.language as tl

from tests.targets import needs_gpu, target_named
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import active
from tools.gpusim.emulator import EmulatingDriver
from tools.gpusim.interpreter import interpreted
from varattn.backends import BACKENDS
from varattn.backends.call import Gradients, Outputs, Upstream
from varattn.plan.checks import Options, describe_call


def run_with_bad_boundaries(seed, device="cpu", backend="triton"):
    """Both passes, straight through the backend, which does not check."""
    rng = random.Random(seed)
    dtype = rng.choice([torch.int32, torch.int64])
    extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, 10**6]

    def wild(count):
        values = [rng.choice([rng.randint(-9, 90), rng.choice(extremes)]) for _ in range(count)]
        return torch.tensor(values, dtype=dtype, device=device)

    q, k = (torch.randn(shape).half().to(device) for shape in ((70, 4, 16), (50, 2, 16)))
    slopes = torch.rand(4, 4, device=device)
    options = Options(wild(5), None, wild(4), wild(4), (9, 3), alibi_slopes=slopes)
    if seed % 2:
        options = options._replace(seqused_q=None, seqused_k=None)
    call = describe_call(q, k, k, wild(5), None, False, None, None, options)
    outputs, grads = Outputs.empty(call), Gradients.empty(call)
    BACKENDS[backend].forward(call, outputs)
    BACKENDS[backend].backward(call, Upstream(q, outputs.lse, outputs.out, outputs.stats), grads)
    return grads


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


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "cuda", "cuda-turing"])
def test_nor_on_a_gpu(name):
    """A stray access ends the context, or compute-sanitizer reports it."""
    with target_named(name) as target:
        for seed in range(4):
            run_with_bad_boundaries(seed, target.device, target.backend)
    assert torch.ones(2, device="cuda").sum().item() == 2


@triton.jit
def copy_eight(source, target, first):
    index = tl.arange(0, 8)
    tl.store(target + index, tl.load(source + first + index))


@pytest.mark.parametrize("first", [-1, 1, 8, 17])
def test_control_the_interpreter_catches_a_stray_load(first):
    source, target = torch.arange(64.0).view(4, 16)[1:3, :8], torch.zeros(8)
    with interpreted():
        copy_eight[(1,)](source, target, 16)
        assert torch.equal(target, source[1])
        with pytest.raises(IndexError, match="out-of-bounds load"):
            copy_eight[(1,)](source, target, first)
