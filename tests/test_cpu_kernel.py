"""What only the C++ kernel has: instruction sets, threads and its own conversions."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import varattn
from tests.accuracy import check
from tests.cases import CASES, CAUSAL, random_case
from tests.problem import Case, boundaries, draw
from tests.targets import Target
from varattn.backends import cpu

CPU = Target("cpu")


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request, monkeypatch):
    if request.param not in cpu._extension().instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(cpu, "instruction_set", lambda: request.param)


@pytest.mark.usefixtures("instruction_set")
class TestEachInstructionSet:
    def test_table(self):
        for case in CASES.values():
            check(draw(case), CPU)

    def test_random(self, threads):
        for seed in range(100, 250):
            threads(seed % 3 + 1)
            check(draw(random_case(seed), seed), CPU)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_every_16_bit_value_converts_and_rounds_as_torch_does(self, dtype):
        """With two equal scores, the output is the mean of two values, rounded once."""
        every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).view(-1, 1, 256)
        for other in (every, every.roll(1, dims=2), every.roll(3, dims=0)):
            v = torch.stack([every, other], dim=1).flatten(0, 1)
            q = torch.zeros(len(v), 1, 1, dtype=dtype)
            out = varattn.varlen_attention(q, q, v, boundaries([2] * len(every)), backend="cpu")
            want = ((every.float() + other.float()) / 2).to(dtype)
            tiny = torch.finfo(torch.float32).tiny  # float32's denormals are flushed to zero
            torch.testing.assert_close(out[::2], want, rtol=0, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [CAUSAL, {}, {"window_size": (130, 7)}], ids=str)
def test_many_threads_share_one_key_head(threads, dtype, options):
    threads(8)
    problem = draw(Case([900, 300], [700, 650], (3, 1), dtype=dtype, options=options))
    first = check(problem, CPU)
    assert all(torch.equal(x, first[name]) for name, x in check(problem, CPU).items())


def test_several_python_threads_at_once(threads):
    threads(2)
    packs = [torch.randn(200 + 50 * i, 4, 32) for i in range(8)]

    def gradient(x):
        x = x.clone().requires_grad_()
        out = varattn.varlen_attention(x, x, x, boundaries([90, len(x) - 90]), causal=True)
        return torch.autograd.grad(out.sum(), x)[0]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(gradient, packs)), list(map(gradient, packs)))


def test_the_gil_is_released(monkeypatch):
    """With no timed switch between threads, the watcher runs only if the kernel lets go."""
    entered, seen = threading.Event(), []
    state = {"inside": False}
    real_run = cpu._extension().run

    def run(params, backward, name, threads, allocate):
        def allocate_then_flag(size):
            scratch = allocate(size)
            state["inside"] = True
            entered.set()
            return scratch

        real_run(params, backward, name, threads, allocate_then_flag)
        state["inside"] = False

    monkeypatch.setattr(cpu._extension(), "run", run)
    watcher = threading.Thread(target=lambda: entered.wait() and seen.append(state["inside"]))
    q, interval = torch.randn(8192, 4, 64), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        varattn.varlen_attention(q, q, q, boundaries([8192]))
        watcher.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == [True]


def test_the_callers_floating_point_mode_is_restored():
    q = torch.ones(3, 1, 8)
    varattn.varlen_attention(q, q, q, boundaries([3]))
    assert torch.tensor(1e-30) * 1e-10 > 0
