"""`varattn bench`. Nothing here asserts on a time."""

import collections
import itertools
import json
import os
from unittest import mock

import pytest
import torch

import varattn
from tools.gpusim.cuda_driver import CudaDriver, attached
from varattn.accuracy import WrongResult
from varattn.cli import bench as command
from varattn.cli import main
from varattn.cli.bench import decoding, measure, peers
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import Runner

CPU = torch.device("cpu")
SHAPE = Shape(4, 2, 16, torch.float32, CPU)
SMALL = ("--heads", 4, "--kv-heads", 2, "--head-size", 16, "--seconds", 0.001)


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "default_device", lambda: CPU)
    return lambda *arguments: (main(["bench", *map(str, SMALL + arguments)]), *capsys.readouterr())


def test_the_table_the_json_and_the_plot(bench, tmp_path):
    code, out, err = bench("--lengths", "30,5,9", "--workloads", "tiny")
    assert code == 0
    assert "[2/2] timing yours" in err
    (folder,) = tmp_path.iterdir()
    assert (folder / "bench.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((folder / "bench.json").read_text())
    assert (report["format"], report["backend"]) == (1, "cpu")
    assert report["hardware"] in out
    assert all(value > 0 for value in report["ceilings"].values())
    yours = report["workloads"][1]
    assert yours["forward_flops"] == 4 * 16 * 4 * (465 + 15 + 45) == yours["backward_flops"] / 2.5
    for name in peers.PEERS:  # each has a row in both tables, or one line that says why not
        timed = name in ("varattn", "sdpa-padded", "sdpa-masked", "sdpa-each")
        assert ("total_seconds" in yours["results"][name]) == timed
        assert (out.count(f"\n{name} "), out.count(f"\n{name}: not timed: ")) == (
            2 * timed,
            not timed,
        )

    code, _, err = bench("--lengths", "4", "--out", folder)
    assert (code, json.loads((folder / "bench.json").read_text())) == (2, report)
    assert "exists already" in err


def test_decoding_beside_a_plain_read(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(command, "ceilings", lambda *_: collections.defaultdict(lambda: 1.0))
    code, out, _ = bench("--workloads", "decode-many", "decode-one", "--out", "right")
    many, one = json.loads((tmp_path / "right" / "bench.json").read_text())["decoding"]
    assert (code, len(many["lengths"]), one["cache_bytes"]) == (0, 16, 8192 * 2 * 2 * 16 * 4)
    timed = {name for name, result in many["results"].items() if "forward_seconds" in result}
    assert timed == {"varattn", "varattn-paged", "sdpa-padded", "sdpa-folded", "plain read"}
    assert (out.count("\nplain read "), out.count("flex: not timed")) == (2, 1)

    monkeypatch.setattr(decoding, "Plan", lambda *_, **__: lambda q, k, v: q)
    code, out, _ = bench("--workloads", "decode-one", "--peers", "--out", "wrong")
    assert (code, "varattn-paged: not timed: its output is wrong" in out) == (1, True)


def leaky(problem):
    whole = problem.cu_seqlens[[0, -1]]
    return peers.Peer(lambda q, k, v: varattn.varlen_attention(q, k, v, whole, causal=True))


def test_a_wrong_peer_is_not_timed_and_a_wrong_varattn_fails(bench, monkeypatch):
    monkeypatch.setitem(peers.PEERS, "flex", leaky)
    code, out, _ = bench(
        "--lengths", "30,5", "--peers", "flex", "--out", "a", "--dtype", "bfloat16"
    )
    assert (code, "flex: not timed: its output is wrong" in out) == (0, True)
    monkeypatch.setitem(peers.PEERS, "varattn", leaky)
    assert bench("--lengths", "30,5", "--peers", "sdpa-each", "--out", "b")[0] == 1


def test_the_cuda_backend_as_the_first_choice_and_beside_it(bench, monkeypatch):
    arguments = ("--lengths", "20,3", "--dtype", "float16", "--peers", "varattn-cuda", "--out")
    monkeypatch.setattr(command, "ceilings", lambda *_: collections.defaultdict(float))
    with attached(CudaDriver("sm_75")) as driver:
        code, out, _ = bench(*arguments, "beside")
        assert (code, "\nvarattn-cuda " in out, len(driver.launches) > 3) == (0, True, True)
        with mock.patch.dict(os.environ, VARATTN_BACKEND="cuda"):
            code, out, _ = bench(*arguments, "first")
        assert (code, "backend is cuda" in out, "this backend already" in out) == (0, True, True)
    with attached(CudaDriver("sm_75")) as driver:
        driver.edit = lambda name, ptx: ptx.replace("sub.f32", "add.f32")
        code, out, _ = bench(*arguments, "wrong")
    assert (code, "varattn-cuda: not timed: its" in out) == (1, True)


def test_the_hopper_backend_is_raced_on_its_card_alone(bench, monkeypatch):
    arguments = ("--lengths", "20,3", "--dtype", "float16", "--head-size", 64)
    arguments += ("--peers", "varattn-hopper", "--out")
    monkeypatch.setattr(command, "ceilings", lambda *_: collections.defaultdict(float))
    with attached(CudaDriver("sm_90", multiprocessors=2)) as driver:
        code, out, _ = bench(*arguments, "raced")
    assert (code, "\nvarattn-hopper " in out, len(driver.launches) > 3) == (0, True, True)
    with attached(CudaDriver("sm_80")):
        code, out, _ = bench(*arguments, "refused")
    assert (code, "this GPU is sm_80" in out) == (0, True)


@pytest.mark.parametrize("which", range(4))
def test_each_result_is_checked(which):
    problem = Problem([20, 7], SHAPE)
    results = list(Runner(peers.PEERS["sdpa-each"](problem), problem).both())
    problem.check(results)
    results[which] = results[which] * 1.001
    with pytest.raises(WrongResult, match=["output", "dQ", "dK", "dV"][which]):
        problem.check(results)


def test_flex_attentions_forward_which_is_all_that_a_cpu_has():
    problem = Problem([150, 30, 76], SHAPE)
    flex, ours = (peers.PEERS[name](problem) for name in ("flex", "varattn"))
    inputs = (problem.q, problem.k, problem.v)
    got = flex.to_pack(flex.attend(*map(flex.from_pack, inputs)))
    torch.testing.assert_close(got, ours.attend(*inputs))


def test_jobs_take_turns():
    order = []
    measure.median_seconds({name: lambda name=name: order.append(name) for name in "ab"}, CPU, 1e-9)
    assert [name for name, _ in itertools.groupby(order)] == ["a", "b"] * 4


def test_peak_memory_counts_what_is_held_at_once():
    def job():
        held = [torch.empty(1000, dtype=torch.uint8)]
        for _ in range(3):
            held[1:] = []
            held.append(torch.empty(5000, dtype=torch.uint8))

    assert measure.peak_bytes(job, CPU) == 6000


@pytest.mark.parametrize("content", ["3\r\n14\r\n", "\ufeff[3, 14]", "3 14"])
def test_lengths_from_a_file(tmp_path, content):
    (tmp_path / "lengths").write_text(content, encoding="utf-8")
    assert command._read_lengths(str(tmp_path / "lengths")) == [3, 14]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--lengths", "4,0"), "entry 2 is '0'"),
        (("--lengths", "1,024"), "entry 2 is '024'"),
        (("--lengths", "2.5"), "entry 1 is '2.5'"),
        (("--lengths", ""), "holds no lengths"),
        (("--lengths", "nowhere.txt"), "No such file"),
        (("--heads", 3), "multiple of --kv-heads"),
    ],
)
def test_mistakes_get_one_line(bench, tmp_path, arguments, words):
    code, _, err = bench(*arguments)
    assert (code, err.count("\n"), words in err, list(tmp_path.iterdir())) == (2, 1, True, [])
