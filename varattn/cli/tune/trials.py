"""What a child process does to one candidate: it checks it, stresses it, or times it."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn import backends
from varattn.accuracy import Inputs, Results, Rule, WrongResult, poisoned
from varattn.api.attention import varlen_attention
from varattn.backends import tuning
from varattn.backends.call import Call, Memo, Outputs, Upstream, length_class
from varattn.backends.launch import Launch
from varattn.backends.tuning import Choice
from varattn.cli.bench import measure
from varattn.cli.bench.peers import PEERS
from varattn.cli.bench.problem import Problem, Shape, require_close
from varattn.cli.bench.race import Runner, why_failed
from varattn.cli.tune.cases import Case
from varattn.cli.tune.workers import Failure
from varattn.plan.describe import describe_batch, describe_call

UNFIT = "it does not compile or fit"
_UNUSED = 3  # rows before the first sequence of a check, and after its last


class Field(NamedTuple):
    """Who could run a case, each with the tiles that it has today."""

    name: str  # of the case's class
    incumbent: Choice | None  # what the case gets today, unless that is the "torch" backend
    entrants: list[Choice]
    absent: dict[str, str]  # why each other backend cannot run it


class Times(NamedTuple):
    """Samples of the seconds that each pass takes on the GPU."""

    forward: list[float]
    backward: list[float]

    @property
    def both(self) -> list[float]:
        return [x + y for x, y in zip(self.forward, self.backward, strict=True)]


@dataclasses.dataclass(frozen=True)
class Trials:
    """It is sent to the children with each job. Tests put a stand-in card in its place."""

    card: str
    device: torch.device
    # A check's sequences: their rows, and how many are in use. The others hold NaN.
    slots: tuple[int, ...] = (300, 40, 1, 129, 0, 64, 700)
    used: tuple[int, ...] = (300, 0, 1, 129, 0, 64, 650)
    groups: tuple[int, ...] = (1, 3, 8)  # at which a winner is checked, besides its own
    repeats: int = 50
    seconds_a_job: float = 90

    @contextlib.contextmanager
    def setting(self) -> Iterator[None]:
        """What a child spends its life in. A real card needs nothing."""
        yield

    def field(self, case: Case) -> Field:
        call = _call_of(_inputs(case, self.device, case.lengths))
        length, entrants, absent = length_class(call), [], {}
        incumbent = backends.choose(call, "", length)
        for name in tuning.TILE_TYPES:
            backend: Any = backends.BACKENDS[name]
            if name == incumbent.backend and incumbent.tiles is not None:
                entrants.append(incumbent)
            elif reason := backend.why_not(call):
                absent[name] = reason
            else:
                entrants.append(Choice(name, tuple(backend.table_tiles(call))))
        today = next((x for x in entrants if x.backend == incumbent.backend), None)
        return Field(tuning.class_of(call, length), today, entrants, absent)

    def check(self, case: Case, choice: Choice, group: int | None = None) -> Failure | None:
        """Compiles the candidate, and holds it to the accuracy rule beside NaN neighbours."""
        if group is not None:
            case = case._replace(layer=case.layer._replace(heads=2 * group, kv_heads=2))
        for inputs, rule in _checks(self, case._replace(lengths=()), group == self.groups[-1]):
            try:
                passes = Passes(inputs, choice)
            except Exception as error:  # a compiler may refuse a tile in any way
                return Failure(f"{UNFIT}: {why_failed(error)}")
            with poisoned():
                results = passes.results()
            rule.judge(results)
        return None

    def stress(self, case: Case, choice: Choice) -> None:
        """On a pack that fills the card, it must be right and always give the same bits."""
        inputs = _timed_inputs(case, self.device)
        passes = Passes(inputs, choice)
        with poisoned():
            first = passes.results()
        shape = Shape(*case.layer[:3], inputs.q.dtype, self.device)
        for name, want in _last_key_head_in_float64(inputs).items():
            require_close(name, first[name], want, shape)
        for _ in range(self.repeats):
            with poisoned():
                again = passes.results(functools.partial(self.add_load, inputs.q))
            if not all(torch.equal(again[name], first[name]) for name in first):
                raise WrongResult("its bits differ from run to run")

    def add_load(self, x: Tensor) -> None:
        """Work on another stream that starts with the next kernel, and upsets its timing."""
        _other_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_other_stream()):
            for _ in range(8):
                x.flatten(1).T @ x.clone().flatten(1)[:, :256]

    def time(self, case: Case, choices: Sequence[Choice], rounds: int) -> list[Times]:
        """The candidates take turns."""
        everyone = [Passes(_timed_inputs(case, self.device), choice) for choice in choices]
        jobs = {(x, name): getattr(x, name) for x in everyone for name in Times._fields}
        seconds = self._seconds(jobs, rounds)
        return [Times(*(seconds[x, name] for name in Times._fields)) for x in everyone]

    def time_peer(self, case: Case, names: Sequence[str]) -> float | Failure:
        """Seconds for both passes, by the first of these that is right."""
        shape = Shape(*case.layer[:3], getattr(torch, case.dtype), self.device)
        problem, failure = Problem(case.lengths, shape), Failure("")
        for name in names:
            try:
                peer = PEERS[name](problem)
                runner = Runner(peer, problem)
                problem.check([peer.to_pack(x) for x in runner.both()])
                return statistics.median(self._seconds({name: runner.both}, 5)[name])
            except Exception as error:  # a peer may refuse a problem in any way
                failure = Failure(why_failed(error))
                problem.cu_seqlens.cpu()  # this raises if it has ruined the context
        return failure

    def _seconds(
        self, jobs: Mapping[Any, Callable[[], object]], rounds: int
    ) -> dict[Any, list[float]]:
        for job in jobs.values():
            job()
        seconds = measure.gpu_seconds(jobs, rounds)
        if seconds.keys() != jobs.keys():
            raise RuntimeError("it waits for the GPU, so it cannot be timed")
        return seconds


class Passes:
    """A candidate's two passes on some inputs, compiled and ready."""

    def __init__(self, inputs: Inputs, choice: Choice) -> None:
        self._inputs, self._call = inputs, _call_of(inputs)
        self._launch, self._outputs = Launch(self._call, choice), Outputs.empty(self._call)
        self._memo: list[Memo] = []
        out, _, stats = self._outputs
        backend, upstream = self._launch.backend, Upstream(inputs.dout, inputs.dlse, out, stats)
        backend.prepare_forward(self._call, choice.tiles)
        backend.prepare_backward(self._call, upstream, choice.tiles)

    def forward(self) -> None:
        self._memo = [{}] if self._launch.uses_a_memo else []  # as for a call with no Plan
        self._outputs = self._launch.forward(self._call, *self._memo)

    def backward(self) -> tuple[Any, ...]:
        (out, _, stats), given = self._outputs, self._inputs
        return self._launch.backward(self._call, given.dout, given.dlse, out, stats, *self._memo)

    def results(self, before_each_pass: Callable[[], None] = lambda: None) -> Results:
        before_each_pass()
        self.forward()
        before_each_pass()
        values = (*self._outputs[:2], *self.backward())
        names = ("out", "lse", "dq", "dk", "dv", "dsinks")
        return {name: x for name, x in zip(names, values, strict=True) if x is not None}


def _inputs(
    case: Case, device: torch.device, slots: Sequence[int], used: Sequence[int] | None = None
) -> Inputs:
    """Causal. With `used`, some rows are not in use, and they hold NaN."""
    layer, rng = case.layer, torch.Generator(device).manual_seed(0)
    margin = 0 if used is None else _UNUSED
    ends = list(itertools.accumulate(slots, initial=margin))
    hidden = torch.full((ends[-1] + margin, 1, 1), torch.nan)
    for start, count in zip(ends, used or slots, strict=False):
        hidden[start : start + count] = 0

    def rows(heads: int, size: int) -> Tensor:
        x = torch.randn(len(hidden), heads, size, generator=rng, device=device)
        return x.add_(hidden.to(device)).to(getattr(torch, case.dtype))

    lists = {"cu_seqlens": ends, "seqused_q": used, "seqused_k": used}
    if layer.forest:  # every third sequence is the prompt of the next two
        lists["parents"] = [b - b % 3 if b % 3 else -1 for b in range(len(slots))]
    options: dict[str, Any] = {
        name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in lists.items() if x
    }
    options |= {"window_size": (layer.window - 1 if layer.window else -1, 0)}
    return Inputs(
        q=rows(layer.heads, layer.head_size),
        k=rows(layer.kv_heads, layer.head_size),
        v=rows(layer.kv_heads, layer.value_size),
        sinks=torch.randn(layer.heads, generator=rng, device=device) if layer.sinks else None,
        dout=rows(layer.heads, layer.value_size),
        dlse=None,
        options=options | {"softcap": layer.softcap},
    )


def _call_of(inputs: Inputs) -> Call:
    options = dict(inputs.options)
    softcap, longest = options.pop("softcap"), int(options["cu_seqlens"].diff().max())
    batch = describe_batch(max_seqlen=longest, **options)
    return describe_call(batch, inputs.q, inputs.k, inputs.v, None, inputs.sinks, softcap=softcap)


@functools.lru_cache(maxsize=1)
def _timed_inputs(case: Case, device: torch.device) -> Inputs:
    return _inputs(case, device, case.lengths)


@functools.lru_cache(maxsize=1)
def _checks(trials: Trials, case: Case, with_dlse: bool) -> list[tuple[Inputs, Rule]]:
    """Causal and both ways, as a class holds both. A window is narrowed until it hides keys."""
    inputs = _inputs(case, trials.device, trials.slots, trials.used)
    if with_dlse:
        inputs.dlse = inputs.q[..., 0].T.float().contiguous()
    left = max(trials.used) // 5 if case.layer.window else -1
    masks = ({"window_size": (left, right)} for right in (0, left))
    both = (dataclasses.replace(inputs, options=inputs.options | mask) for mask in masks)
    return [(one, Rule(one)) for one in both]


def _last_key_head_in_float64(inputs: Inputs) -> Results:
    """By the "torch" backend, as the reference would need a whole score matrix."""
    group = inputs.q.shape[1] // inputs.k.shape[1]
    q, dout = (x[:, -group:].double() for x in (inputs.q, inputs.dout))
    k, v = (x[:, -1:].double() for x in (inputs.k, inputs.v))
    sinks = None if inputs.sinks is None else inputs.sinks[-group:].double()
    leaves = q.requires_grad_(), k.requires_grad_(), v.requires_grad_()
    out = varlen_attention(*leaves, sinks=sinks, backend="torch", **inputs.options)
    dq, dk, dv = torch.autograd.grad(out, leaves, dout)
    return {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}


@functools.cache
def _other_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
