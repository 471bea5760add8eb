"""The Hopper launcher against the stand-in driver: what it refuses, its work lists and its maps."""

import ctypes
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from cuda.bindings.driver import CUresult

import varattn
from tests import ROOT
from tests.backends.hopper.lists import recorded_lists
from tests.cases import CAUSAL
from tests.problem import LAYOUTS, Case, boundaries, draw, solve
from tests.targets import Target, late_error
from tools.gpusim import fresh_launches, libcuda
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.tensor_map import TensorMap
from varattn.backends.hopper import launch, tensor_maps
from varattn.backends.hopper.variants import DKV, DQ, FORWARD, ListMaker

HOPPER = Target("hopper")
SMALL = Case([20, 9], size=64, dtype=torch.float16, options=CAUSAL)
HOPPERS_FUNCTIONS = {"cuFuncSetAttribute", "cuStreamGetCaptureInfo"}
HOPPERS_FUNCTIONS |= {"cuGetProcAddress", "cuTensorMapEncodeTiled"}
LISTS = ListMaker().kernel


def names(driver):
    launched, driver.launches = [x.name for x in driver.launches], []
    return launched


def heads(tokens):
    return torch.randn(tokens, 1, 64, dtype=torch.float16)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": torch.float32}, "no torch.float32 kernel"),
        ({"size": 80}, "the head size is 80"),
        ({"value_size": 128}, "v's head size is 128"),
        ({"heads": (130, 2)}, "65 query heads share a key head"),
        ({"alibi": "head"}, "no ALiBi"),
        ({"options": {"dropout_p": 0.1}}, "no dropout"),
    ],
)
def test_what_it_lacks_is_refused_even_after_a_call_that_it_took(driver, changes, words):
    solve(draw(SMALL), HOPPER)
    with pytest.raises(ValueError, match=f"'hopper', which cannot run this call: .*{words}"):
        solve(draw(dataclasses.replace(SMALL, **changes)), HOPPER)


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_other_cards_are_refused(arch):
    with attached(CudaDriver(arch)), pytest.raises(ValueError, match=f"this GPU is {arch}"):
        solve(draw(SMALL), HOPPER)


def test_a_pack_past_the_tensor_maps_reach_is_refused(driver):
    k = heads(1).expand(2**30, 1, 64)
    with pytest.raises(ValueError, match=r"1073741824 tokens.*Split the batch"):
        varattn.varlen_attention(heads(1), k, k, boundaries([1]), backend="hopper")


class TestWorkLists:
    def test_a_plan_makes_them_once_for_all_layers_and_both_passes(self, driver):
        q, plan = heads(29).requires_grad_(), varattn.Plan(boundaries([20, 9]), backend="hopper")
        plan(plan(q, q, q), q, q).sum().backward()
        assert names(driver) == [LISTS, FORWARD, FORWARD, DQ, DKV, DQ, DKV]

    def test_another_stream_and_each_graph_get_their_own(self, driver):
        q, cu = heads(140), boundaries([70, 70])
        plan = varattn.Plan(cu, causal=True, backend="hopper")
        plan(q, q, q)
        driver.streams[0] = 5
        plan(q, q, q)
        for driver.graph in ([], []):
            plan(q, q, q)
        assert names(driver) == [LISTS, FORWARD] * 4

    def test_a_graph_replays_on_other_lengths(self, driver, monkeypatch):
        monkeypatch.setattr("varattn.plan.may_read", lambda x: False)  # as on a GPU
        q, cu, driver.graph = heads(300), boundaries([150, 150]), []
        plan = varattn.Plan(cu, causal=True, backend="hopper")
        first = plan(q, q, q)
        second = plan(first, q, q)
        graph, driver.graph = driver.graph, None
        for lengths in ([290, 4], [1, 280]):
            cu.copy_(boundaries(lengths))
            for replay in graph:
                replay()
            fresh = varattn.Plan(cu, causal=True, backend="hopper")
            assert torch.equal(second, fresh(fresh(q, q, q), q, q))

    @pytest.mark.parametrize("before", [[0] * 40, [2**20, -5, 900] * 13 + [7], [300] + [0] * 39])
    def test_lists_for_other_boundaries_give_the_same_bits(self, driver, monkeypatch, before):
        """An edit through NumPy, or by a graph's replay, is one that torch does not count."""
        monkeypatch.setattr("varattn.plan.may_read", lambda x: False)
        q, cu = torch.randn(300, 2, 64).half().requires_grad_(), boundaries(before)
        plan = varattn.Plan(cu, causal=True, backend="hopper")

        def results(plan):
            out = plan(q, q, q)
            return out, *torch.autograd.grad(out, q, q)

        plan(q, q, q)
        assert bool(late_error()) == (min(before) < 0)
        cu.numpy()[:] = boundaries([0] * 30 + [140, 3] + [0] * 7 + [150], start=2).numpy()
        got = results(plan)
        assert names(driver).count(LISTS) == 1
        assert all(map(torch.equal, got, results(varattn.Plan(cu, causal=True, backend="hopper"))))

    def test_an_edit_that_torch_counts_makes_them_again(self, driver, monkeypatch):
        monkeypatch.setattr("varattn.plan.may_read", lambda x: False)
        q, cu = heads(29), boundaries([20, 9])
        plan = varattn.Plan(cu, backend="hopper")
        plan(q, q, q)
        cu[1] = 5
        plan(q, q, q)
        assert names(driver) == [LISTS, FORWARD] * 2

    def test_inference_tensors_have_no_count_of_edits(self, driver):
        with torch.inference_mode():
            q = heads(1)
            assert torch.equal(
                varattn.varlen_attention(q, q, q, boundaries([1]), backend="hopper"), q
            )

    def test_heavy_runs_come_first_and_stay_whole(self, driver):
        driver.choose_blocks = lambda count: None if driver.launches[-1].name == LISTS else []
        q, cu = heads(3000), boundaries([100, 700, 0, 2200])
        with recorded_lists() as lists:
            varattn.varlen_attention(q, q, q, cu, causal=True, backend="hopper")
        for words, order in zip(
            lists,
            ([3] * 16 + [1] * 6 + [3] * 2 + [0], [3] * 12 + [1] * 4 + [3] * 4 + [1, 1, 3, 3, 0]),
            strict=True,
        ):
            (drawn, busy), *entries = words.tolist()
            assert (drawn, sorted(number for number, _ in entries)) == (0, [*range(len(entries))])
            assert [sequence for _, sequence in entries[:busy]] == order


@pytest.mark.parametrize(
    ("layout", "in_place"),
    [("fused", True), ("heads first", True), ("misaligned", False), ("odd strides", False)],
)
def test_strided_tensors_are_read_in_place(layout, in_place):
    q, k, v, _ = LAYOUTS[layout](*(torch.zeros(9, 2, 64).half() for _ in range(4)))
    assert [tensor_maps.readable(x) is x for x in (q, k, v)] == [in_place] * 3


def test_a_broadcast_tensor_is_copied():
    x = heads(9).expand(9, 4, 64)
    assert tensor_maps.readable(x).is_contiguous()


def test_no_pack_compiles_anything_after_the_first_and_no_map_outgrows_its_tokens():
    q, maps = torch.empty(16_002, 8, 64, dtype=torch.float16), []
    with attached(CudaDriver("sm_90"), runs=False) as driver:
        encode = driver.cuTensorMapEncodeTiled

        def recording(result, *arguments):
            answer = encode(result, *arguments)
            maps.append(TensorMap.decoded(ctypes.string_at(result, 128)))
            return answer

        driver.cuTensorMapEncodeTiled = recording
        for lengths in ([300, 200], [3000] * 4, [2], [16_000, 2]):
            x = q[: sum(lengths)]
            varattn.varlen_attention(x, x[:, :2], x[:, :2], boundaries(lengths), backend="hopper")
            assert [kernel.name for kernel in driver.kernels] == ["probe", LISTS, FORWARD]
            assert [list(one.shape[3:]) for one in maps[-4:]] == [[len(x) + 1, 2**30 + 1]] * 4


def test_control_the_stand_in_refuses_a_map_that_is_not_aligned(driver, monkeypatch):
    monkeypatch.setattr(launch, "_ALIGNMENT", 1)
    monkeypatch.setattr(launch, "_Room", lambda: ctypes.c_char.from_buffer(room, 8))
    room = torch.empty(4096, dtype=torch.uint8).numpy()  # torch aligns it to 64 bytes
    with pytest.raises(RuntimeError, match="cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID"):
        solve(draw(SMALL), HOPPER)


@pytest.mark.parametrize("function", sorted(HOPPERS_FUNCTIONS))
def test_every_return_code_is_read(driver, function):
    setattr(driver, function, lambda *_: (CUresult.CUDA_ERROR_UNKNOWN, None))
    with pytest.raises(RuntimeError, match=f"{function} failed with CUDA_ERROR_UNKNOWN"):
        solve(draw(SMALL), HOPPER)


def test_control_the_stand_in_refuses_shared_memory_that_was_not_asked_for(driver):
    driver.cuFuncSetAttribute = lambda *_: (CUresult.CUDA_SUCCESS,)
    with fresh_launches(), pytest.raises(RuntimeError, match="OUT_OF_RESOURCES"):
        solve(draw(SMALL), HOPPER)


THROUGH_THE_BINDINGS = """
import sys
from cuda.bindings import driver as bindings
from tests import accuracy, problem
from tests.backends.hopper.test_launch import HOPPER, SMALL
from tools.gpusim import cuda_driver, libcuda
stand_in = cuda_driver.CudaDriver("sm_90")
stand_in.device, stand_in.streams = 1, [0, 2**40 + 8]
libcuda.serve(stand_in, sys.argv[1])
with cuda_driver.attached(stand_in, api=bindings):
    accuracy.check(problem.draw(SMALL), HOPPER)
print({(x.device, x.stream - 2**40) for x in stand_in.launches}, stand_in.thread.contexts)
"""


def test_through_nvidias_own_bindings(tmp_path):
    library = str(libcuda.build(tmp_path))
    command, environment = [sys.executable, "-c", THROUGH_THE_BINDINGS, library], os.environ
    done = subprocess.run(
        command, cwd=ROOT, env=environment | {"LD_PRELOAD": library}, capture_output=True, text=True
    )
    assert done.stdout == "{(1, 8)} []\n", done.stderr
