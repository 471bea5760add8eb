"""The CUDA launcher against the stand-in driver: contexts, streams, capture and return codes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from cuda.bindings.driver import CUresult

import varattn
from tests import ROOT
from tests.accuracy import check
from tests.backends.hopper.test_launch import HOPPERS_FUNCTIONS
from tests.cases import CAUSAL
from tests.problem import Case, boundaries, draw, solve
from tests.targets import Target
from tools.gpusim import libcuda
from tools.gpusim.cuda_driver import FOREIGN, GREEN, CudaDriver, attached
from varattn.backends.cuda import compiler, launch
from varattn.backends.cuda.codes import CudaError
from varattn.backends.cuda.driver import Gpu
from varattn.backends.cuda.variants import KERNELS, Variant

CUDA = Target("cuda")
SMALL = Case([20, 9], dtype=torch.float16, options=CAUSAL)
FUNCTIONS = {name for name in vars(CudaDriver) if name.startswith("cu")}


@pytest.fixture
def driver():
    with attached(CudaDriver("sm_75")) as stand_in:
        yield stand_in


def attend(q, cu):
    return varattn.varlen_attention(q, q, q, cu, causal=True, backend="cuda")


@pytest.mark.parametrize("current", [[], [1], [2]], ids=["no context", "another's", "its own"])
def test_the_tensors_device_and_stream_whatever_context_is_current(driver, current):
    driver.device, driver.streams, driver.thread.contexts = 1, [11, 22], list(current)
    check(draw(SMALL), CUDA)
    assert [(x.device, x.stream) for x in driver.launches] == [(1, 22)] * 3
    assert driver.thread.contexts == current


def test_a_green_context_stays_current_for_the_sake_of_its_default_stream(driver):
    driver.thread.contexts = [1 + GREEN]
    check(draw(SMALL), CUDA)
    assert [x.context for x in driver.launches] == [1 + GREEN] * 3


def test_another_context_of_the_same_card_is_named(driver):
    driver.thread.contexts = [1 + FOREIGN]
    with pytest.raises(RuntimeError, match="is not one of cuda:0's primary context"):
        solve(draw(SMALL), CUDA)


def test_each_device_loads_its_own_kernels_once(driver):
    for driver.device in (0, 1, 0, 1):
        solve(draw(Case([driver.device + len(driver.launches) + 1], dtype=torch.float16)), CUDA)
    assert [kernel.context for kernel in driver.kernels] == [1] * 4 + [2] * 4  # with the probe


def test_a_backward_on_a_thread_with_no_context(driver):
    driver.thread.contexts = [1]
    q = torch.randn(9, 2, 32, dtype=torch.float16, requires_grad=True)
    loss = attend(q, boundaries([9])).sum()
    with ThreadPoolExecutor(1) as pool:
        (got,) = pool.submit(torch.autograd.grad, loss, q, retain_graph=True).result()
    assert torch.equal(got, torch.autograd.grad(loss, q)[0])


def test_a_first_use_under_capture_replays_on_other_lengths(driver):
    q, cu = torch.randn(64, 2, 32, dtype=torch.float16), boundaries([32, 32])
    mode, driver.graph = driver.thread.capture_mode, []
    out = attend(q, cu)
    (replay,), driver.graph = driver.graph, None
    assert driver.thread.capture_mode == mode
    cu.copy_(boundaries([60, 4]))
    replay()
    assert torch.equal(out, attend(q, cu))


def test_a_plan_made_under_capture_replays_on_other_lengths(driver):
    q, cu = torch.randn(64, 2, 32, dtype=torch.float16), boundaries([32, 32])
    attend(q, cu)  # so the captured layers find their launch ready
    driver.graph = []
    plan = varattn.Plan(cu, causal=True, backend="cuda")
    first = plan(q, q, q)
    second = plan(first, first, first)
    graph, driver.graph = driver.graph, None
    cu.copy_(boundaries([60, 4]))
    for replay in graph:
        replay()
    assert torch.equal(second, attend(attend(q, cu), cu))


def test_no_pack_compiles_anything_after_the_first():
    with attached(CudaDriver("sm_75"), runs=False) as driver:
        for lengths in ([300, 200], [3000] * 4, [1100], [2], [16_000, 2]):
            q = torch.empty(sum(lengths), 8, 64, dtype=torch.float16, requires_grad=True)
            cu = boundaries(lengths)
            varattn.varlen_attention(q, q[:, :2], q[:, :2], cu, backend="cuda").backward(q)
            assert [kernel.name for kernel in driver.kernels] == ["probe", *KERNELS]
    assert {launch.grid[1] > 1 for launch in driver.launches} == {False, True}


def test_nvrtc_running_out_of_memory_once_does_not_turn_the_backend_off(driver, monkeypatch):
    with monkeypatch.context() as patch:
        failure = CudaError("nvrtcCompileProgram failed with NVRTC_ERROR_OUT_OF_MEMORY")
        patch.setattr(compiler, "probe_image", mock.Mock(side_effect=failure))
        with pytest.raises(torch.OutOfMemoryError, match="NVRTC_ERROR_OUT_OF_MEMORY"):
            solve(draw(SMALL), CUDA)
    check(draw(SMALL), CUDA)


@pytest.mark.parametrize("function", sorted(FUNCTIONS - HOPPERS_FUNCTIONS))
def test_every_return_code_is_read(driver, function):
    driver.thread.contexts, results = [2], [None] * (function != "cuLaunchKernel")
    setattr(driver, function, lambda *_: (CUresult.CUDA_ERROR_UNKNOWN, *results))
    with pytest.raises((RuntimeError, ValueError), match=f"{function} failed with CUDA_ERROR_UNK"):
        solve(draw(SMALL), CUDA)


def test_a_failed_launch_leaves_the_threads_context_as_it_was(driver):
    driver.thread.contexts = [2]
    driver.cuLaunchKernel = lambda *_: (CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        solve(draw(SMALL), CUDA)
    assert driver.thread.contexts == [2]


@pytest.mark.parametrize("loaded", [0, 2], ids=["the probe", "a backward kernel"])
def test_running_out_of_memory_while_loading(driver, loaded, monkeypatch):
    load, room = driver.cuModuleLoadData, [loaded]

    def load_if_there_is_room(image):
        fits = len(driver.modules) < room[0]
        return load(image) if fits else (CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)

    driver.cuModuleLoadData = load_if_there_is_room
    with pytest.raises(torch.OutOfMemoryError, match="cuModuleLoadData"):
        solve(draw(SMALL), CUDA)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: room.insert(0, 9))
    check(draw(SMALL), CUDA)


def test_a_compile_error_brings_its_log():
    with pytest.raises(RuntimeError, match=r"(?s)fwd.cu for sm_75.*bfloat16 needs sm_80"):
        compiler.image_of(Variant("varattn_fwd", True, 64, 64, 1), "sm_75")


def test_a_card_newer_than_nvrtc_gets_ptx():
    assert compiler.target_for(86) == "sm_86"
    target = compiler.target_for(990)
    assert target.startswith("compute_")
    assert b".entry probe" in compiler.probe_image(target)


def test_a_grid_past_the_limit_is_refused(driver):
    q, cu = torch.ones(1, 2**11, 8).half(), torch.zeros(2**20, dtype=torch.int32)
    with pytest.raises(ValueError, match="Split the batch"):
        attend(q, cu)


def test_too_many_heads_are_refused(driver):
    with pytest.raises(ValueError, match="there are 8388609 heads"):
        attend(torch.ones(1, 1, 8).half().expand(1, 2**23 + 1, 8), boundaries([1]))


@pytest.mark.parametrize(("stride", "copied"), [(2**32 - 8, False), (2**32, True)])
def test_only_a_stride_past_32_bits_costs_a_copy(stride, copied):
    x = torch.empty_strided((2, 2, 8), (8, stride, 1), dtype=torch.float16, device="meta")
    assert (launch._readable(x, 8) is not x) == copied


def test_control_the_stand_in_refuses_a_launch_with_no_context(driver):
    gpu = Gpu(0)
    kernel = gpu.load(compiler.probe_image("sm_75"), "probe")
    (code,) = driver.cuLaunchKernel(kernel, *[1] * 6, 0, 0, 0, 0)
    assert code == CUresult.CUDA_ERROR_INVALID_HANDLE


THROUGH_THE_BINDINGS = """
import sys, torch
from cuda.bindings import driver as bindings
from tests import accuracy, cases, problem, targets
from tools.gpusim import cuda_driver, libcuda
stand_in = cuda_driver.CudaDriver("sm_75")
stand_in.device, stand_in.streams = 1, [0, 2**40 + 8]
libcuda.serve(stand_in, sys.argv[1])
with cuda_driver.attached(stand_in, api=bindings):
    accuracy.check(problem.draw(cases.every_feature(torch.float16)), targets.Target("cuda"))
print([(x.device, x.stream - 2**40) for x in stand_in.launches], stand_in.thread.contexts)
"""


def test_through_nvidias_own_bindings(tmp_path):
    """They check the arguments' types, and turn them into what the C interface gets."""
    preloaded = {"LD_PRELOAD": str(libcuda.build(tmp_path))}
    command = [sys.executable, "-c", THROUGH_THE_BINDINGS, preloaded["LD_PRELOAD"]]
    environment = os.environ | preloaded
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == "[(1, 8), (1, 8), (1, 8)] []\n", done.stderr
