"""When Triton's kernels are compiled, what they may assume, and launches that could be lost."""

import collections
import random

import pytest
import torch
import triton
import triton.language as tl

import varattn
from tests.problem import LAYOUTS, boundaries
from tools.gpusim.driver import StandInDriver, active
from varattn import backends, internals
from varattn.backends.triton import card
from varattn.cli.workloads import draw_lengths


def train_on(lengths, size=64, layout="dense", padded=False, hint=None, offset=0):
    """Both passes of one layer with 8 heads on 2. `offset` moves the boundaries in memory."""
    tensors = (torch.empty(sum(lengths), h, size, dtype=torch.bfloat16) for h in (8, 2, 2, 8))
    *inputs, dout = LAYOUTS[layout](*tensors)
    cu = torch.cat([boundaries([0] * offset)[1:], boundaries(lengths)])[offset:]
    used = cu.diff() - 1 if padded else None
    plan = varattn.Plan(cu, hint, seqused_q=used, seqused_k=used, causal=True, backend="triton")
    torch.autograd.grad(plan(*(x.requires_grad_() for x in inputs)), inputs, dout)


def real_packs(rng):
    yield from ([3000] * 4, [1100], [2], [16_000], [2] * 500, [16_000, 2], [16] * 16)
    for seed in range(60):
        yield draw_lengths(rng.choice(["p3", "gsm8k"]), rng.choice([1, 2, 4, 16, 64]), seed)


@pytest.mark.compiles_ahead
@pytest.mark.parametrize(
    ("arch", "size"), [("sm_90", 128), pytest.param("sm_80", 72, marks=pytest.mark.every_tile)]
)
def test_the_first_step_compiles_all_seven_kernels_that_training_will_need(arch, size):
    rng = random.Random(0)
    with active(StandInDriver(arch)) as driver:
        train_on([300, 200], size)
        first_step = dict(driver.compiled)
        for lengths in real_packs(rng):
            layout = rng.choice(["dense", "heads first", "fused", "broadcast gradient"])
            hint = rng.choice([None, max(lengths)])
            train_on(lengths, size, layout, rng.random() < 0.3, hint, rng.randrange(4))
    assert driver.compiled == first_step
    assert collections.Counter(first_step.values()) == {
        **dict.fromkeys(["varattn_fwd", "varattn_bwd_dq", "varattn_bwd_dkv"], 2),
        **dict.fromkeys(["varattn_reduce_splits", "varattn_probe"], 1),
    }
    # These packs do need every one of them, and dK/dV both with splits and without.
    assert {launch.metadata.hash for launch in driver.launches} == first_step.keys()
    assert {x.grid[1] > 1 for x in driver.launches if x.name == "varattn_bwd_dkv"} == {False, True}


def test_control_without_compiling_ahead_a_later_pack_stalls():
    with active(StandInDriver("sm_90")) as driver:
        train_on([300, 200], 128)
        first_step = len(driver.compiled)
        train_on([3000] * 4, 128)
    assert len(driver.compiled) == first_step + 3


def test_strides_that_follow_the_lengths_compile_nothing_new():
    """With heads first, a head's stride is tokens x 72: a multiple of 16 only half the time."""
    with active(StandInDriver("sm_80")) as driver:
        for tokens in (1, 16, 17, 18):
            train_on([tokens], 72, "heads first")
    assert len(driver.compiled) == 4  # with the probe


@pytest.mark.compiles_ahead
def test_inference_compiles_only_the_forward():
    q = torch.empty(9, 8, 128, dtype=torch.bfloat16)
    with active(StandInDriver("sm_90")) as driver:
        varattn.varlen_attention(q, q[:, :2], q[:, :2], boundaries([9]), backend="triton")
    assert sorted(driver.compiled.values()) == ["varattn_fwd", "varattn_fwd", "varattn_probe"]


@pytest.mark.parametrize("layout", ["dense", "far apart"])
def test_on_amd_only_small_tensors_get_32_bit_offsets(layout):
    """The stand-in driver raises if a tensor is larger than the kernel was told."""
    with active(StandInDriver("gfx942")) as driver:
        train_on([20, 9, 7], 16, layout)
    assert ("buffer_load" in driver.launches[1].assembly) == (layout == "dense")


@triton.jit
def store(pointer, value):
    tl.store(pointer + tl.arange(0, 8), value)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.zeros(9)[1:], 16),
        (torch.zeros(8).half(), 16),
        (None, 16),
        (torch.zeros(8), 17),
        (torch.zeros(8), 2**32),
    ],
)
def test_control_the_stand_in_refuses_arguments_that_a_kernel_was_not_compiled_for(arguments):
    with active(StandInDriver("sm_80")):
        launch = internals.triton_launcher(store.warmup(torch.zeros(8), 16, grid=(1,)))
        launch((1, 1, 1), 0, (torch.zeros(8), 32))
        with pytest.raises(ValueError, match="compiled for"):
            launch((1, 1, 1), 0, arguments)


def test_dk_and_dv_are_launched_for_2_to_the_25_sequences_with_32_key_heads():
    """Two rounds of its 2^30 programs would overflow the C int in Triton's launcher."""
    q = torch.ones(257, 32, 16, dtype=torch.float16, requires_grad=True)
    grids = []
    with active(StandInDriver("sm_80")) as driver:
        for sequences in (2**10, 2**25):
            cu = torch.full((sequences + 1,), 257, dtype=torch.int32)
            cu[0] = 0
            varattn.varlen_attention(q, q, q, cu, backend="triton").backward(q)
            assert driver.launches[-1].name == "varattn_bwd_dkv"
            grids.append(driver.launches[-1].grid)
        with pytest.raises(RuntimeError, match="cannot launch a grid"):
            store[grids[1][0], 1, 2](torch.zeros(8), 16)  # the control
    # tests/backends/triton/test_compile.py shows that one round writes all that two do.
    assert (grids[0][2], grids[1][2], grids[1][0] > 2**30) == (2, 1, True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("step", ["get_current_device", "launcher_cls", "load_binary"])
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Triton Error [CUDA]: out of memory"),
        torch.OutOfMemoryError("CUDA error: out of memory"),
        OSError(12, "Cannot allocate memory"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_running_out_of_memory_once_does_not_turn_triton_off(step, error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(backends, "kernels_for", lambda x: ("triton",))
    q, cu = torch.ones(9, 1, 16).half(), boundaries([9])
    with active(StandInDriver("sm_80")) as driver:
        setattr(driver, step, fail)
        with pytest.raises(torch.OutOfMemoryError, match="memory"):
            varattn.varlen_attention(q, q, q, cu)
        delattr(driver, step)
        varattn.varlen_attention(q, q, q, cu)
    assert driver.launches[-1].name == "varattn_fwd"


def test_a_kernel_that_could_not_be_loaded_is_tried_again():
    def fail(*_):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    q, cu = torch.ones(9, 1, 16, dtype=torch.float16, requires_grad=True), boundaries([9])
    with active(StandInDriver("sm_80")) as driver:
        loss = varattn.varlen_attention(q, q, q, cu, backend="triton").sum()
        driver.load_binary = fail
        with pytest.raises(RuntimeError, match="out of memory"):
            loss.backward(retain_graph=True)
        del driver.load_binary
        loss.backward()
    assert [launch.name for launch in driver.launches[-2:]] == ["varattn_bwd_dq", "varattn_bwd_dkv"]


def test_tritons_own_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(card, "varattn_probe", triton.jit(card.varattn_probe.fn))
    with active(StandInDriver("sm_80")), pytest.raises(ValueError, match="TRITON_INTERPRET is set"):
        train_on([9])
