"""How the C++ kernel lives in a Python process: its threads, the GIL, and memory that runs out."""

import functools
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import varattn
from tests.problem import boundaries
from varattn import reference
from varattn.backends import cpu
from varattn.backends.call import Gradients, Outputs, Upstream
from varattn.plan.describe import describe_batch, describe_call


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


def test_boundaries_that_another_thread_changes_touch_nothing_outside(threads):
    threads(2)
    q, cu = torch.randn(600, 2, 16), boundaries([500, 100])
    call = describe_call(describe_batch(cu, causal=True), q, q, q)
    states, done = (boundaries([500, 100]), boundaries([0, 0], 600)), threading.Event()

    def scribble():
        while not done.is_set():
            cu.copy_(random.choice(states))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(scribble)
        outs = []
        for _ in range(40):
            outs.append(Outputs.empty(call))
            cpu.prepare_forward(call)(call, outs[-1])
        done.set()
    # A copy can be caught half done, so any mix of the two states is possible.
    mixes = [torch.tensor(x) for x in itertools.product((0, 600), (500, 600), (600,))]
    answers = [reference.attention(q, q, q, x.cummax(0).values, causal=True)[0] for x in mixes]
    answers.append(reference.attention(q, q, q, torch.tensor([500, 600]), causal=True)[0])
    assert all(any(torch.allclose(x.out, y, atol=1e-5) for y in answers) for x in outs)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("backward", [False, True])
def test_a_signal_stops_a_pass_part_way(threads, count, backward):
    """With 2^22 keys, each thread is still inside its first task when the signal comes."""
    threads(count)
    q, k = torch.ones(1, 1, 8).expand(4096, 1, 8), torch.ones(1, 1, 8).expand(2**22, 1, 8)
    batch = describe_batch(boundaries([4096]), cu_seqlens_k=boundaries([2**22]))
    call = describe_call(batch, q, k, k)
    outputs, grads = Outputs.empty(call), Gradients.empty(call)
    for x in (*outputs, grads.dq):
        x.fill_(7)
    upstream = Upstream(outputs.out, None, outputs.out, outputs.stats)
    run = functools.partial(cpu.prepare_forward(call), call, outputs)
    if backward:
        run = functools.partial(cpu.prepare_backward(call, upstream), call, upstream, grads)

    def handler(*_, tiny=1e-300):
        raise KeyboardInterrupt(tiny * 1e-10)  # the kernel's own mode would flush this to 0

    before = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(KeyboardInterrupt, match="1e-310"):
            run()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert ((grads.dq if backward else outputs.out) == 7).all()  # no task reached its end
    small = q[:9]
    torch.testing.assert_close(
        varattn.varlen_attention(small, small, small, boundaries([9])), small
    )


OUT_OF_MEMORY = """
import resource, torch, varattn
from varattn.backends import cpu
from varattn.backends.call import Outputs
from varattn.plan.describe import describe_batch, describe_call
q, cu = torch.ones(1, 1, 8), torch.zeros(2**26, dtype=torch.int32)
call = describe_call(describe_batch(cu, causal=True), q, q, q)
outputs = Outputs.empty(call)
cpu.instruction_set()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, resource.RLIM_INFINITY))
try:
    cpu.prepare_forward(call)(call, outputs)
except MemoryError:
    print("the schedule")
torch.get_num_threads = lambda: 2**20
try:
    varattn.varlen_attention(q, q, q, cu[:2])
except RuntimeError as error:
    print("the scratch space" * ("allocate" in str(error)))
"""


def test_running_out_of_memory_raises():
    plain = {name: x for name, x in os.environ.items() if name != "LD_PRELOAD"}  # ASan's new aborts
    done = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, env=plain)
    assert done.stdout == b"the schedule\nthe scratch space\n", done.stderr
