"""The shipped launch path, compiled for real cards behind the stand-in driver."""

import os
from unittest import mock

import pytest
import torch

import varattn
from tests.accuracy import check
from tests.cases import CAUSAL, every_feature
from tests.problem import Case, draw, solve
from tests.targets import Target
from tools.compiled import triton_kernels as compiled
from tools.gpusim.driver import CARDS, StandInDriver, active
from tools.gpusim.interpreter import interpreted
from varattn.backends.triton.tile_table import TABLE
from varattn.backends.triton.tiles import Tile, TileClass, Tiles, choose
from varattn.cli.workloads import draw_lengths

TRITON = Target("triton")
KERNELS = ["varattn_fwd", "varattn_bwd_dq", "varattn_bwd_dkv"]


def launches(case, driver):
    before = len(driver.launches)
    with active(driver):
        solve(draw(case), TRITON)
    return [launch for launch in driver.launches[before:] if launch.name in KERNELS]


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.every_tile), "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 72), (torch.bfloat16, 256), (torch.float32, 64)]
)
def test_every_feature_compiles(arch, dtype, size):
    made = launches(every_feature(dtype, size), StandInDriver(arch))
    assert {launch.name for launch in made} == set(KERNELS)
    assert all(launch.binary.startswith(b"\x7fELF") for launch in made)
    assert all("-2048144789" in launch.assembly for launch in made)  # a constant of dropout's hash


@pytest.mark.parametrize("left_pads", [None, torch.tensor([1])])
def test_a_cache_compiles(left_pads, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", "triton")
    q, k = torch.zeros(1, 1, 4, 16).half(), torch.zeros(1, 9, 2, 16).half()
    with active(StandInDriver("sm_90")) as driver:
        varattn.flash_attn_with_kvcache(q, k, k, cache_leftpad=left_pads)
    assert [x.name for x in driver.launches[-3:]] == [KERNELS[0], "varattn_decode", "varattn_merge"]


@pytest.mark.every_tile
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "sm_120", "gfx942", "gfx1100", "gfx1201"])
def test_latent_attention_trains_and_decodes_within_shared_memory(arch, dtype):
    """The stand-in refuses a kernel that asks for more than the card has, as a driver does."""
    case = Case([50, 9], heads=(16, 1), size=576, value_size=512, dtype=dtype, options=CAUSAL)
    assert {x.name for x in launches(case, StandInDriver(arch))} == set(KERNELS)
    q, k = torch.zeros(1, 1, 16, 576, dtype=dtype), torch.zeros(1, 9, 1, 576, dtype=dtype)
    with (
        active(StandInDriver(arch)) as driver,
        mock.patch.dict(os.environ, VARATTN_BACKEND="triton"),
    ):
        varattn.flash_attn_with_kvcache(q, k, k[..., :512])
    assert [x.name for x in driver.launches[-2:]] == ["varattn_decode", "varattn_merge"]
    assert max(x.metadata.shared for x in driver.launches) <= CARDS[arch][0]


@pytest.mark.parametrize("size", [128, 192, 256])
def test_a_consumer_card_runs_the_tables_own_tiles(size):
    """A tile that does not fit is compiled and then gives way to a smaller one."""
    case = Case([50, 9], size=size, dtype=torch.bfloat16, options=CAUSAL)
    made = launches(case, driver := StandInDriver("sm_86"))
    tiles = choose(TileClass("sm_86", "half", 128 if size == 128 else 256, "short"))
    assert [(x.metadata.num_warps, x.metadata.num_stages) for x in made] == [x[2:4] for x in tiles]
    assert [name for name in driver.compiled.values() if name in KERNELS] == KERNELS


SAMPLE = [
    TileClass("sm_80", "half", 128, "short"),
    TileClass("sm_86", "half", 128, "long"),
    TileClass("sm_89", "half", 64, "short"),
    TileClass("sm_90", "half", 128, "long"),
    TileClass("sm_100", "half", 64, "short"),
    TileClass("sm_100", "half", 128, "short"),
    TileClass("sm_120", "half", 128, "short"),
    TileClass("gfx90a", "half", 64, "long"),
    TileClass("gfx942", "half", 128, "short"),
    TileClass("gfx1100", "half", 128, "short"),
    TileClass("gfx1201", "half", 64, "short"),
    TileClass("sm_89", "half", 512, "short"),
    TileClass("gfx942", "half", 512, "short"),
]


@pytest.mark.parametrize(
    ("kind", "features"),
    [*((kind, False) for kind in SAMPLE), *((SAMPLE[i], True) for i in (1, 4, 8))],
    ids=lambda x: getattr(x, "arch", None),
)
def test_a_sample_of_the_tile_table(kind, features):
    """`make tiles-check` does the same for every row."""
    kernels = list(compiled.compile_class(kind, features))
    assert len(kernels) >= 3
    assert {one.kernel: compiled.faults(one) for one in kernels if compiled.faults(one)} == {}


def test_control_poor_tiles_are_found_out(monkeypatch):
    poor = Tiles(Tile(128, 128, 4, 2), Tile(128, 64, 8, 3), Tile(16, 64, 4, 1))
    monkeypatch.setattr("varattn.backends.triton.launch.tiles_for", lambda *_: poor)
    kernels = compiled.compile_class(TileClass("sm_86", "half", 128, "short"), features=False)
    forward, dq, dkv = map(compiled.faults, kernels)
    assert ("spills" in forward, "does not fit" in dq, dkv) == (
        True,
        True,
        ["loads are not pipelined"],
    )


def test_control_a_short_tile_that_fills_a_multiprocessor_is_found_out(monkeypatch):
    kind = TileClass("sm_100", "half", 64, "short")
    greedy = choose(kind)._replace(forward=Tile(128, 64, 8, 3))
    monkeypatch.setattr("varattn.backends.triton.launch.tiles_for", lambda *_: greedy)
    kernels = list(compiled.compile_class(kind, features=False))
    assert list(map(compiled.faults, kernels)) == [["no room for a second block"], [], []]


def test_every_row_of_the_table_is_one_that_tiles_check_compiles():
    reached = {choose(kind) for arch in compiled.TARGETS for kind in compiled.tile_classes(arch)}
    assert {Tiles(*(Tile(*tile) for tile in row)) for row in TABLE.values()} == reached


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("workload", "most"), [("p3", 1.20), ("gsm8k", 1.55)])
def test_little_work_is_wasted_on_instruction_data(arch, workload, most):
    ours, flash, _, _ = compiled.work_ratios(arch, 128, 4, draw_lengths(workload, 1000))
    assert 1 < ours <= most < flash


@pytest.mark.parametrize(
    ("size", "value_size", "wgmma"), [(33, 5, False), (64, 12, False), (40, 8, True)]
)
def test_wgmma_is_only_for_operands_that_load_asynchronously(size, value_size, wgmma):
    case = Case([9], size=size, value_size=value_size, dtype=torch.float16)
    made = launches(case, StandInDriver("sm_90"))
    assert ["wgmma" in launch.assembly for launch in made] == [wgmma] * 3


@pytest.mark.parametrize(("hint", "rounds"), [(None, 2), (300, 2), (256, 1)])
def test_heavy_tiles_of_keys_get_a_round_of_their_own(hint, rounds):
    case = Case([20, 300], heads=(1, 1), dtype=torch.float16, max_seqlen=hint, options=CAUSAL)
    with interpreted(multiprocessors=1) as run:
        check(draw(case), TRITON)
    name, grid, counts = run.launches[-1]
    assert (name, grid[2], counts["store"]) == ("varattn_bwd_dkv", rounds, 2 * 320 * 32 * 2)


def test_dk_and_dv_in_two_launches():
    with interpreted("gfx1100") as run:
        check(draw(Case([30, 9], size=128, dtype=torch.float16, options=CAUSAL)), TRITON)
    assert [name for name, _, _ in run.launches] == [*KERNELS, "varattn_bwd_dkv"]


def test_a_grid_past_the_cards_limit_is_refused():
    q, cu = torch.ones(1, 8, 16).half(), torch.zeros(2**21, dtype=torch.int32)
    with active(StandInDriver("gfx942")), pytest.raises(ValueError, match="Split the batch"):
        varattn.varlen_attention(q, q, q, cu, backend="triton")


def test_tiles_step_down_to_fit():
    case = Case([50, 9], size=64, dtype=torch.bfloat16, options=CAUSAL)
    assert max(x.metadata.shared for x in launches(case, StandInDriver("sm_80"))) > 20_000
    driver = StandInDriver("sm_80", shared_memory=20_000)
    assert [launch.name for launch in launches(case, driver)] == KERNELS
    # Each kernel was compiled more than once. tests/backends/triton/test_emulated.py runs them.
    assert all(list(driver.compiled.values()).count(name) > 1 for name in KERNELS)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_follows_torchs_setting(precision, matmul):
    matmul.fp32_precision = precision
    for launch in launches(Case([20]), StandInDriver("sm_80")):
        assert (".tf32" in launch.assembly) == (precision == "tf32")


@pytest.mark.parametrize(("multiprocessors", "split"), [(1, False), (108, True)])
def test_few_key_tiles_are_split_to_fill_the_chip(multiprocessors, split):
    case = Case([150], heads=(7, 1), dtype=torch.bfloat16, unused=(2, 2), options=CAUSAL)
    with interpreted(multiprocessors=multiprocessors) as run:
        check(draw(case), TRITON)
    assert [name for name, _, _ in run.launches] == KERNELS + ["varattn_reduce_splits"] * split


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942"])
def test_float32_with_dropout_compiles_at_size_256_on_cdna(arch):
    kernels = compiled.compile_class(TileClass(arch, "float32", 256, "short"), features=True)
    assert [x.used == x.wanted for x in kernels] == [True] * 3
