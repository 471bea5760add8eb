"""Faults planted in the Hopper kernels. The emulator must name each."""

import pytest
import torch

from tests.accuracy import check
from tests.cases import CAUSAL
from tests.problem import Case, draw
from tests.sources import rewrite
from tests.targets import Target
from tools.gpusim.ptx import EmulationError
from varattn.backends.hopper.variants import DKV, DQ, FORWARD

# It goes around every ring. With a group of 3, a query tile has a spare row.
CASE = Case([330], heads=(3, 1), size=64, dtype=torch.float16, options=CAUSAL)
UNWRITTEN, UNREAD = "without waiting for the write before", "without waiting for a read of it"

# Each is a kernel, a file, its text before and after, and the emulator's complaint.
FAULTS = {
    "no wait for a load": (
        FORWARD, "fwd.cu", "Stage keys = steps.take();", "Stage keys = steps.next();", UNWRITTEN
    ),
    "no wait for a product": (
        DQ, "bwd_dq.cu", "await_products<1>(dp);", "await_products<2>(dp);", "result of a wgmma"
    ),
    "no wait for a store": (
        FORWARD, "block.cuh", "ptx::wait_for_store_reads();", "", f"{UNREAD}|still reads"
    ),
    "no wait for the other warps' products": (
        DKV, "bwd_dkv.cu", "me.wait_for_readers(kKeyTiles == 1);", "", UNREAD
    ),
    "a stage released early": (
        FORWARD, "fwd.cu", "await_products<0>(out, weights);\n        values.release();",
        "values.release();\n        await_products<0>(out, weights);", UNREAD,
    ),
    "a stage never released": (DKV, "bwd_dkv.cu", "now.release();", "", "deadlock"),
    "a consumer's parity never flips": (
        FORWARD, "pipeline.cuh", "filled().wait(parity);", "filled().wait(0);",
        f"{UNWRITTEN}|deadlock",
    ),
    "the loader's parity is wrong": (
        FORWARD, "pipeline.cuh", "wait(now.parity ^ 1);", "wait(now.parity);", "deadlock"
    ),
    "no proxy fence before a store": (
        FORWARD, "block.cuh", "ptx::fence_async_proxy();\n    stage", "stage", "no proxy fence"
    ),
    "no proxy fence after clearing": (
        DKV, "block.cuh", "ptx::fence_async_proxy();\n  __sync", "__sync", "no proxy fence"
    ),
    "no barrier after initialising": (
        FORWARD, "block.cuh", "__syncthreads();", "", "its initialisation"
    ),
    "too few bytes expected": (
        FORWARD, "fwd.cu", "to.fill(StepTile::kBytes,", "to.fill(16,", "more bytes than it expects"
    ),
    "more registers than the block has": (
        FORWARD, "variant.cuh", "kConsumerRegisters = 240", "kConsumerRegisters = 248", "deadlock"
    ),
}  # fmt: skip


def test_control_the_case_passes_with_no_fault(driver):
    check(draw(CASE), Target("hopper"))


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_caught(driver, monkeypatch, name):
    kernel, file, before, after, complaint = FAULTS[name]
    rewrite(monkeypatch, f"hopper/{file}", before, after)
    with pytest.raises(EmulationError, match=complaint):
        check(draw(CASE), Target("hopper"))
    assert driver.launches[-1].name == kernel


def test_a_copy_that_runs_past_its_sequence_is_caught(driver, monkeypatch):
    rewrite(
        monkeypatch, "hopper/transfers.cuh", "size(), tokens.end,", "size() - 1, tokens.end + 1,"
    )
    with pytest.raises(AssertionError, match="out is off by inf"):  # a neighbour's NaN
        check(draw(CASE), Target("hopper"))


def test_and_so_is_one_that_starts_before_its_tensor(driver, monkeypatch):
    rewrite(monkeypatch, "hopper/transfers.cuh", "size(), tokens.end,", "size() - 9, tokens.end,")
    with pytest.raises(IndexError, match="out-of-bounds load"):
        check(draw(CASE), Target("hopper"))
