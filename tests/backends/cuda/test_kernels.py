"""What only the CUDA kernels have: their machine code, their schedule, and planted faults."""

import pytest
import torch

import varattn
from tests.accuracy import check
from tests.cases import CAUSAL, every_feature
from tests.problem import Case, draw
from tests.sources import rewrite
from tests.targets import Target
from tools.compiled import cuda_kernels as compiled_cuda
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.ptx import EmulationError
from varattn.backends.cuda import variants

CUDA = Target("cuda")
CARDS = ["sm_75", "sm_80"]
PLAIN = Case([150, 9], dtype=torch.float16, options=CAUSAL)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_turings_main_loops_are_clean(size):
    kernels = list(compiled_cuda.compile_kernels("sm_75", size))
    assert {one.variant.kernel: compiled_cuda.faults(one) for one in kernels} == {
        name: [] for name in variants.KERNELS
    }


def test_control_poor_code_is_found_out(monkeypatch):
    rewrite(monkeypatch, "mma_sync/fragments.cuh", "Padded * 16", "0")
    tiles = (variants.Tile(4, 16, 16), variants.Tile(4, 16, 16), variants.Tile(4, 32, 32))
    monkeypatch.setitem(variants._TILES, 64, tiles)
    assert list(map(compiled_cuda.faults, compiled_cuda.compile_kernels("sm_75", 64))) == [
        ["bank conflicts", "too many instructions"],
        ["bank conflicts"],
        ["spills", "bank conflicts"],
    ]


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("kernel", variants.KERNELS)
def test_control_a_removed_barrier_is_caught(arch, kernel):
    with attached(CudaDriver(arch)) as driver:
        driver.edit = lambda name, ptx: ptx.replace("bar.sync \t0;", "") if name == kernel else ptx
        with pytest.raises(EmulationError, match="shared-memory race"):
            check(draw(PLAIN), CUDA)
    assert driver.launches[-1].name == kernel


def test_control_partners_that_do_not_swap_boxes_are_caught(monkeypatch):
    rewrite(monkeypatch, "mma_sync/partner.cuh", "(partners != turn % 2)", "partners")
    with attached(CudaDriver("sm_75")), pytest.raises(EmulationError, match="race"):
        check(draw(Case([20], heads=(1, 1), size=160, dtype=torch.float16)), CUDA)


@pytest.mark.parametrize("arch", CARDS)
def test_control_a_load_one_row_past_the_end_is_caught(arch, monkeypatch):
    rewrite(monkeypatch, "mma_sync/pipeline.cuh", "wanted.end - 1", "wanted.end")
    with attached(CudaDriver(arch)), pytest.raises(IndexError, match="out-of-bounds load"):
        check(draw(PLAIN), CUDA)


def test_control_a_copy_that_nobody_waits_for_is_caught():
    with attached(CudaDriver("sm_80")) as driver:
        driver.edit = lambda name, ptx: ptx.replace("cp.async.wait_all;", "")
        with pytest.raises(AssertionError, match="out is off"):
            check(draw(PLAIN), CUDA)


@pytest.mark.parametrize(("arch", "shape"), [("sm_75", b"m16n8k8"), ("sm_80", b"m16n8k16")])
@pytest.mark.parametrize("sizes", [(128, 72), (200, 256)], ids=str)
def test_every_feature_at_each_head_size(arch, shape, sizes):
    with attached(CudaDriver(arch)) as driver:
        check(draw(every_feature(torch.float16, sizes[0], value_size=sizes[1])), CUDA)
    for launch in driver.launches:
        assert shape in launch.binary
        assert (b"cp.async" in launch.binary) == (arch == "sm_80")
        assert launch.counts["shared_accesses"] > launch.counts["bank_conflicts"] == 0


@pytest.mark.parametrize(("multiprocessors", "splits"), [(1, 2), (40, 4)])
def test_few_key_tiles_are_split_to_fill_the_chip(multiprocessors, splits):
    case = Case([150], heads=(7, 1), size=13, dtype=torch.float16, unused=(2, 2), options=CAUSAL)
    with attached(CudaDriver("sm_75", multiprocessors)) as driver:
        check(draw(case), CUDA)
    assert [launch.grid[1] for launch in driver.launches] == [1, 1, splits]


def test_a_search_of_several_rounds_finds_every_sequence():
    lengths = [0] * 1100
    lengths[::37] = range(1, 31)
    with attached(CudaDriver("sm_75")):
        check(draw(Case(lengths, heads=(1, 1), dtype=torch.float16, unused=(1, 1))), CUDA)


def test_the_forward_is_one_launch_that_writes_each_byte_once():
    problem = draw(Case([40, 9], dtype=torch.float16, unused=(5, 70), used_q=[3, 9]))
    options = dict(problem.options, backend="cuda", return_lse=True)
    with attached(CudaDriver("sm_75")) as driver:
        out, lse = varattn.varlen_attention(problem.q, problem.k, problem.v, **options)
    assert [x.counts["store"] for x in driver.launches] == [out.nbytes + 3 * lse.nbytes]
