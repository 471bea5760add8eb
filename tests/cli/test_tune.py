"""`varattn tune` behind the stand-in H100. The checks are real, and the timings are made up."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

from tests import ROOT
from tests.h100 import CARD, HOPPER, h100, store
from tests.models import exercises, save_with_tokenizer
from varattn.accuracy import WrongResult
from varattn.backends import BACKENDS, tuning
from varattn.backends.tuning import KERNELS, Choice
from varattn.cli import doctor, main, tune
from varattn.cli.tune import cases, contest, search, trials
from varattn.cli.tune.cases import Case, Layer
from varattn.cli.tune.neighbours import neighbours
from varattn.cli.tune.workers import Failure

pytestmark = pytest.mark.usefixtures("no_records")
PLAIN = Case(Layer(2, 1, 64, 64), "float16", (20, 9))
WINDOWED = PLAIN._replace(layer=PLAIN.layer._replace(window=8))
HALVES = ("float16", "bfloat16")
NAME = "float16, D=64, short"


@dataclasses.dataclass(frozen=True)
class StandIn(trials.Trials):
    """`hopper` wins without a window. A stage more helps Triton's forward; turns help dK/dV."""

    card: str = CARD
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    slots: tuple = (21, 3, 7)
    used: tuple = (21, 0, 5)
    groups: tuple = (3,)
    repeats: int = 1
    seconds_a_job: float = 600

    @contextlib.contextmanager
    def setting(self):
        with h100():
            yield

    def add_load(self, x):
        pass

    def time(self, case, choices, rounds):
        def times(backend, tiles):
            table = {"triton": 2, "cuda": 3, "hopper": 4 if case.layer.window else 1}
            forward = backward = table[backend]
            forward -= 0.2 * (backend == "triton" and tiles[0].stages == 4)
            backward -= 0.2 * (backend == "hopper" and tiles[2].turns)
            return trials.Times([forward * 1e-4] * rounds, [backward * 1e-4] * rounds)

        return [times(*choice) for choice in choices]

    def time_peer(self, case, names):
        return 9e-4 if "torch-varlen" in names else Failure("no cuDNN")


@dataclasses.dataclass(frozen=True)
class Planted(StandIn):
    """`fault` strikes the `victim` backend."""

    victim: str = "hopper"
    fault: str = ""

    @contextlib.contextmanager
    def setting(self):
        prepare, calls = BACKENDS[self.victim].prepare_backward, []

        def faulty(call, upstream, tiles):
            if self.fault == "does not compile":
                raise RuntimeError("a long log")
            run = prepare(call, upstream, tiles)

            def backward(call, upstream, grads, *memo):
                time.sleep(3600 * (self.fault == "hangs"))
                run(call, upstream, grads, *memo)
                calls.append(call)
                if self.fault == "wrong" or (self.fault == "odd groups" and call.group == 3):
                    grads.dk.mul_(1.05)
                if self.fault == "leaks":
                    grads.dv[5] += 0 * call.v[24]
                if self.fault == "races":
                    grads.dq.view(torch.int16)[5, 0, 0] ^= len(calls) % 2

            return backward

        with h100(), mock.patch.object(BACKENDS[self.victim], "prepare_backward", faulty):
            yield


def one_neighbour(kernel, tile):
    wanted = {("forward", "stages"): 4, ("dkv", "turns"): True}
    changes = {name: x for (k, name), x in wanted.items() if k == kernel and name in tile._fields}
    return [tile._replace(**changes)] if changes else []


@pytest.fixture
def tuned(command, monkeypatch):
    def run(card, *wanted, arguments=(), tiles=False):
        monkeypatch.setattr(tune, "trials_here", lambda: card)
        monkeypatch.setattr(tune, "_cases", lambda options: list(wanted))
        monkeypatch.setattr(tune, "_worker_count", lambda device: 1)
        monkeypatch.setattr(contest, "neighbours", one_neighbour if tiles else lambda *_: [])
        return command("tune", "--seconds", 10**5, *arguments)

    return run


def stored():
    return {name: Choice.from_entry(x) for name, x in tuning.Records.of(CARD).own.items()}


A_NEW_PROCESS = """
import torch, varattn
from tests.h100 import h100
q, cu = torch.ones(9, 5, 64).half(), torch.tensor([0, 9])
with h100() as launched:
    for window in (-1, 3):
        varattn.varlen_attention(q, q, q, cu, window_size=(window, 0))
        print(launched()[-1])
"""


def test_it_stores_each_winner_and_a_new_process_takes_them(tuned, command):
    code, out, err = tuned(StandIn(), PLAIN, WINDOWED, tiles=True)
    plain, windowed = stored()[NAME], stored()[f"{NAME}, window"]
    assert (code, plain.backend, windowed.backend) == (0, "hopper", "triton")
    assert plain.tiles == (*HOPPER.tiles[:2], HOPPER.tiles[2]._replace(turns=True))
    assert [tile.stages for tile in windowed.tiles] == [4, 3, 3]
    assert f"{NAME} triton hopper 400 (2.22) 180 900 (5.00) -" in " ".join(out.split())
    assert "racing tiles" in err

    done = subprocess.run([sys.executable, "-c", A_NEW_PROCESS], cwd=ROOT, capture_output=True)
    assert done.stdout.split() == [b"varattn_hopper_fwd", b"varattn_fwd"], done.stderr


def test_a_wrong_candidate_never_wins(tuned):
    code, out, _ = tuned(Planted(fault="wrong"), PLAIN)
    assert (code, stored()[NAME].backend) == (0, "triton")
    assert f"{NAME}: hopper: dk is off by" in out


def test_nor_does_one_that_is_wrong_only_for_odd_groups(tuned):
    _, out, _ = tuned(Planted(fault="odd groups"), PLAIN, arguments=["--json"])
    (rejected,) = json.loads(out)["rejected"]
    assert (rejected["backend"], stored()[NAME].backend) == ("hopper", "triton")


def test_nor_one_that_reads_its_neighbours_nan():
    card = Planted(fault="leaks")
    with card.setting(), pytest.raises(WrongResult, match="dv is off by inf"):
        card.check(PLAIN, HOPPER)


def test_nor_one_whose_bits_change(tuned):
    code, out, _ = tuned(Planted(fault="races"), PLAIN)
    assert (code, stored()[NAME].backend, "its bits differ" in out) == (0, "triton", True)


def test_a_hang_costs_only_that_candidate(tuned):
    with h100():  # so that no honest job spends its time on compiling
        StandIn().check(PLAIN, HOPPER)
    code, out, _ = tuned(Planted(victim="cuda", fault="hangs", seconds_a_job=60), PLAIN)
    assert (code, stored()[NAME]) == (0, HOPPER)
    assert f"{NAME}: cuda: it did not finish in 60 s" in out


class SlowWorkers:
    """Each check takes four seconds of a made-up clock, and every check of "cuda" hangs."""

    count, seconds_lost, now = 2, 0, 0

    def run(self, jobs, seconds, alone=False):
        return [self.result(job, seconds) for job in jobs]

    def result(self, job, seconds):
        if job.func.__name__ == "check":
            hangs = job.args[1].backend == "cuda"
            self.now += seconds if hangs else 4 / self.count
            self.seconds_lost += seconds * hangs
            return Failure("it hangs") if hangs else None
        return None if job.func.__name__ == "stress" else job()


@pytest.mark.parametrize(("seconds", "count"), [(240, 12), (60, 5)])
def test_it_keeps_to_its_time_and_hangs_take_none_of_that(monkeypatch, seconds, count):
    workers, kept = SlowWorkers(), set()
    monkeypatch.setattr(search, "time", mock.Mock(monotonic=lambda: workers.now))
    wanted = [PLAIN._replace(layer=x, dtype=y) for x in cases.COMMON[:6] for y in HALVES]
    with h100():
        one = search.Search(workers, StandIn(), seconds)
        one.run(wanted, lambda x: kept.add(x.field.name))
    assert workers.now - workers.seconds_lost <= seconds < workers.now
    assert len(kept) == count == sum(not x.out_of_time for x in one.contests)


def test_a_backend_that_does_not_compile_is_a_fault(tuned):
    _, out, _ = tuned(Planted(fault="does not compile"), PLAIN)
    assert "0 did not fit, and 1 failed" in out
    assert (stored()[NAME].backend, "a long log" in out) == ("triton", True)


def test_a_default_that_is_wrong_is_replaced_by_a_slower_one_and_reported(tuned):
    code, out, _ = tuned(Planted(victim="triton", fault="wrong"), WINDOWED)
    assert (code, stored()[f"{NAME}, window"].backend) == (1, "cuda")
    assert "triton, which was in use: dk is off" in out


@pytest.mark.parametrize(
    ("ours", "wins"), [([90, 91, 92], True), ([98, 99, 99], False), ([80, 90, 101], False)]
)
def test_a_gain_must_be_more_than_the_noise(ours, wins):
    assert contest.clearly_faster(ours * 3, [99, 100, 101] * 3) == wins


def test_each_pass_of_each_candidate_is_timed(monkeypatch):
    def count_launches(jobs, rounds):
        launched()
        return {key: [(job(), len(launched()))[1]] * rounds for key, job in jobs.items()}

    monkeypatch.setattr(trials.measure, "gpu_seconds", count_launches)
    card = trials.Trials(CARD, torch.device("cpu"))
    with h100() as launched:
        times = card.time(PLAIN, card.field(PLAIN).entrants, 2)
        assert card.time_peer(PLAIN, ("cudnn", "varattn-cuda")) == 3
    assert times == [([1, 1], [2, 2]), ([1, 1], [2, 2]), ([2, 2], [2, 2])]  # hopper has a work list


def test_two_runs_at_once_lose_nothing(monkeypatch):
    """Each has read the record before the other writes it, unless a lock keeps them apart."""
    read = tuning.read

    def slowly(*arguments):
        entries = read(*arguments)
        time.sleep(0.2)
        return entries

    def run(self, wanted, keep):
        field = trials.Field(f"run {id(self)}", None, [], {})
        self.contests.append(contest.Contest(PLAIN, field, winner=HOPPER, seconds={"after": 1.0}))
        keep(self.contests[0])

    store({"earlier": HOPPER})
    monkeypatch.setattr(tuning, "read", slowly)
    monkeypatch.setattr(search.Search, "run", run)
    monkeypatch.setattr(tune, "Workers", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(tune, "trials_here", StandIn)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(main, [["tune", "--dtype", "float16"]] * 2)) == [0, 0]
    assert len(stored()) == 3


def test_a_cache_that_cannot_be_written_is_refused_before_any_work(tuned, tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # which stops root too
    monkeypatch.setenv("VARATTN_CACHE_DIR", str(tmp_path / "home" / "cache"))
    code, _, err = tuned(StandIn(), PLAIN)
    assert (code, err.count("\n"), "set VARATTN_CACHE_DIR" in err) == (2, 1, True)


def test_show_reset_and_doctor(command, monkeypatch):
    monkeypatch.setattr(tune, "trials_here", StandIn)
    monkeypatch.setattr(doctor, "default_device", lambda: torch.device("cpu"))
    path, other = store({NAME: HOPPER}), store({NAME: HOPPER}, card=f"{CARD} PCIe")
    with h100():
        assert "is tuned, for 1 classes" in doctor._tuning()
        assert doctor._examine("hopper")["detail"] == "`varattn tune` checks it"
        assert f"{NAME}  yours   hopper" in command("tune", "--show")[1]
        assert json.loads(command("tune", "--reset", "--json")[1])["deleted"] == [str(path)]
        assert doctor._tuning() == "this card is not tuned; run `varattn tune`"
    assert (path.exists(), other.exists()) == (False, True)


def test_with_no_gpu_there_is_nothing_to_tune(command, monkeypatch):
    monkeypatch.setattr(tune, "default_device", lambda: torch.device("cpu"))
    assert command("tune")[:2] == (0, "There is no GPU, so there is nothing to tune.\n")
    assert json.loads(command("tune", "--json")[1]) == {"format": 1, "card": None}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--show", "--model", "x"), "leave out --model"),
        (("--split", "test"), "--split is for --data"),
        (("--model", ""), "--model is empty"),
        (("--model", "no/such/folder"), "cannot use the model"),
        (("--data", "nowhere.jsonl"), "nowhere.jsonl"),
    ],
)
def test_mistakes_get_one_line(command, monkeypatch, arguments, words):
    monkeypatch.setattr(tune, "trials_here", StandIn)
    code, _, err = command("tune", "--dtype", "float16", *arguments)
    assert (code, err.count("\n"), words in err) == (2, 1, True)


def test_a_models_layers_on_its_datas_lengths(command, monkeypatch, tmp_path):
    rows = exercises(5)
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(tune, "trials_here", StandIn)
    monkeypatch.setattr(tune, "Workers", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(search.Search, "run", run := mock.Mock())
    model = save_with_tokenizer(tmp_path / "model")
    command("tune", "--model", model, "--data", tmp_path / "data.jsonl", "--dtype", "float16")
    first = run.call_args.args[0][0]
    assert (first.layer, sum(first.lengths)) == (Layer(6, 2, 8, 8), cases.PACK_TOKENS)
    assert list(first.lengths[:5]) == [len(x["prompt"] + x["completion"]) + 1 for x in rows]


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("qwen2", Layer(32, 32, 128, 128)),
        ("gemma2", Layer(8, 4, 256, 256, window=4096, softcap=50.0)),
        ("gemma3", Layer(8, 4, 256, 256, window=4096)),
        ("gemma4", Layer(8, 4, 512, 512)),
        ("gpt_oss", Layer(64, 8, 64, 64, window=128, sinks=True)),
        ("deepseek_v3", Layer(128, 128, 192, 128)),
        ("gpt2", Layer(12, 12, 64, 64)),
    ],
)
def test_the_layers_of_real_configs(kind, last):
    config = transformers.AutoConfig.for_model(kind).get_text_config()
    assert cases.layers_of(config)[-1] == last._replace(forest=True)


EVERY_FEATURE = Layer(3, 1, 64, 64, window=9, softcap=20.0, sinks=True, forest=True)


@pytest.mark.parametrize("target", ["cuda", "cuda-turing", "hopper"], indirect=True)
@pytest.mark.parametrize("nth", range(4))
def test_the_tiles_next_to_the_tables_are_right(target, nth):
    card = StandIn(device=torch.device(target.device), slots=(140, 3, 7), used=(140, 0, 5))
    case = Case(EVERY_FEATURE, "float16", (9,))
    backend = BACKENDS[target.backend]
    table = backend.table_tiles(trials._call_of(trials._inputs(case, card.device, [9])))
    near = [neighbours(kernel, tile) for kernel, tile in zip(KERNELS, table, strict=True)]
    choice = Choice(target.backend, tuple(tiles[nth % len(tiles)] for tiles in near))
    assert card.check(case, choice) is None
