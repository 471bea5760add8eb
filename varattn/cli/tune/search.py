"""The search, in three stages: the backends, then their tiles, then the proof of each winner.

Checks run in all the workers at once, as compiling takes most of their time. Timing runs in one,
with the card to itself.
"""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from varattn.backends.tuning import KERNELS, Choice
from varattn.cli.console import UsageError, note
from varattn.cli.tune.cases import Case
from varattn.cli.tune.neighbours import neighbours
from varattn.cli.tune.trials import Field, Times, Trials
from varattn.cli.tune.workers import Failure, Workers

_NOISE = 0.02  # a smaller share of both passes is no gain
_WITHIN_REACH = 1.25  # tiles will not make up for more, over the fastest backend's time
_SHARE_FOR_BACKENDS, _SHARE_FOR_PEERS = 0.25, 0.1  # of the time allowed
_QUICK_ROUNDS, _FINAL_ROUNDS = 3, 9
PEERS = {"flash-attn 2": ("torch-varlen",), "cuDNN": ("cudnn", "cudnn-repeated")}


class Climb:
    """One backend's tiles for one class. Each candidate changes one tile of the start.

    The kernels do not affect each other, so their gains add up.
    """

    def __init__(self, start: Choice, times: Times) -> None:
        self.start, self._times = start, times
        self._best = dict(zip(KERNELS, start.tiles or (), strict=True))
        self._gains = dict.fromkeys(KERNELS, 0.0)
        self._tried = set(self._best.items())

    @property
    def best(self) -> Choice:
        return self.start._replace(tiles=tuple(self._best.values()))

    @property
    def seconds_at_start(self) -> float:
        return statistics.median(self._times.both)

    @property
    def seconds(self) -> float:
        """What `best` should take."""
        return self.seconds_at_start - sum(self._gains.values())

    def next_candidate(self) -> tuple[str, Choice] | None:
        """An untried neighbour of some kernel's best tile. The kernels take turns."""
        each = ([(kernel, x) for x in neighbours(kernel, self._best[kernel])] for kernel in KERNELS)
        for found in itertools.chain(*itertools.zip_longest(*each)):
            if found is not None and found not in self._tried:
                self._tried.add(found)
                tiles = dict(zip(KERNELS, self.start.tiles or (), strict=True)) | dict([found])
                return found[0], self.start._replace(tiles=tuple(tiles.values()))
        return None

    def learn(self, kernel: str, candidate: Choice, times: Times) -> None:
        before, after = (statistics.median(x[kernel != "forward"]) for x in (self._times, times))
        if before - after > self._gains[kernel] + _NOISE / 2 * before:
            self._gains[kernel] = before - after
            self._best[kernel] = (candidate.tiles or ())[KERNELS.index(kernel)]


@dataclasses.dataclass
class Contest:
    """One class of calls. Its `winner` is None until one is proven."""

    case: Case
    field: Field
    climbs: list[Climb] = dataclasses.field(default_factory=list)
    rejected: dict[Choice, str] = dataclasses.field(default_factory=dict)
    winner: Choice | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # "before", "after", peers

    @property
    def defender(self) -> Climb | None:
        """The incumbent's, unless that has failed."""
        stands = self.field.incumbent not in self.rejected
        return next((x for x in self.climbs if stands and x.start == self.field.incumbent), None)

    def contenders(self) -> list[Climb]:
        fastest = min((climb.seconds for climb in self.climbs), default=0)
        return [climb for climb in self.climbs if climb.seconds <= _WITHIN_REACH * fastest]

    def finalists(self) -> Iterator[Choice]:
        """The fastest first. The incumbent has the benefit of the doubt."""
        seconds = {x.best: x.seconds for x in self.climbs}
        seconds |= {x.start: x.seconds_at_start for x in self.climbs}
        if self.defender is not None:
            seconds[self.defender.start] *= 1 - _NOISE
        return iter(sorted(seconds, key=seconds.__getitem__))


class Search:
    def __init__(self, workers: Workers, trials: Trials, seconds: float) -> None:
        self._workers, self._trials, self._seconds = workers, trials, seconds
        self._began = time.monotonic()
        self.contests: list[Contest] = []
        self.checked = 0  # candidates

    def run(self, cases: list[Case], keep: Callable[[Contest], None]) -> None:
        """Calls `keep` as soon as a contest has its winner."""
        fields = self._together([(self._trials.field, case) for case in cases])
        for case, field in zip(cases, fields, strict=True):
            if isinstance(field, Failure):
                raise UsageError(f"cannot tune heads of {case.layer.head_size}: {field.why}")
            if all(field.name != x.field.name for x in self.contests):
                self.contests.append(Contest(case, field))
        began = self._elapsed
        entered = self._race_backends()
        # Proving compiles about as many kernels as racing the backends did.
        reserve = 1.2 * (self._elapsed - began) + _SHARE_FOR_PEERS * self._seconds
        self._race_tiles(entered, until=self._seconds - reserve)
        for some in self._batches(entered):
            self._prove(some)
            for contest in some:
                if contest.winner is not None:
                    keep(contest)
                    self._say(f"{contest.field.name}: {contest.winner.backend} wins")
        self._say("timing flash-attn 2 and cuDNN")
        for contest in entered:
            if contest.winner is not None and self._time_peers(contest):
                keep(contest)

    def _race_backends(self) -> list[Contest]:
        """The contests for which there was time."""
        entered: list[Contest] = []
        for some in self._batches(self.contests):
            if entered and self._elapsed > _SHARE_FOR_BACKENDS * self._seconds:
                break
            self._say(f"racing the backends for {'; '.join(x.field.name for x in some)}")
            entries = [(contest, x) for contest in some for x in contest.field.entrants]
            for (contest, choice), times in zip(entries, self._try(entries), strict=True):
                if times is not None:
                    contest.climbs.append(Climb(choice, times))
            entered += some
        return entered

    def _race_tiles(self, contests: list[Contest], until: float) -> None:
        """In waves, in which the contests take turns."""
        queue = [(contest, climb) for contest in contests for climb in contest.contenders()]
        last_wave = 0.0
        while queue and self._elapsed + last_wave < until:
            began, wave = self._elapsed, list[tuple[Contest, Climb, str, Choice]]()
            while queue and len(wave) < 3 * self._workers.count:
                contest, climb = queue.pop(0)
                found = list(filter(None, (climb.next_candidate() for _ in KERNELS)))
                wave += [(contest, climb, *one) for one in found]
                queue += [(contest, climb)] * bool(found)
            results = self._try([(contest, choice) for contest, _, _, choice in wave])
            for (contest, climb, kernel, choice), times in zip(wave, results, strict=True):
                if times is not None:
                    climb.learn(kernel, choice, times)
                    queue += [(contest, climb)] * ((contest, climb) not in queue)
            last_wave = self._elapsed - began
            self._say(f"racing tiles: {self.checked} candidates checked")

    def _try(self, entries: list[tuple[Contest, Choice]]) -> list[Times | None]:
        """Checks the candidates, and times those that are right."""
        self.checked += len(entries)
        verdicts = self._together([(self._trials.check, x.case, y) for x, y in entries])
        found = []
        for (contest, choice), verdict in zip(entries, verdicts, strict=True):
            result = verdict or self._alone(
                self._trials.time, contest.case, [choice], _QUICK_ROUNDS
            )
            found.append(None if self._rejects(contest, choice, result) else result[0])
        return found

    def _prove(self, contests: list[Contest]) -> None:
        """The first finalist wins that passes every check, and is clearly faster than the
        incumbent or is the incumbent."""
        lines = [(contest, contest.finalists()) for contest in contests]
        while entries := [(x, y) for x, line in lines if not x.winner and (y := next(line, None))]:
            groups = (None, *self._trials.groups)
            checks = [(self._trials.check, x.case, y, g) for x, y in entries for g in groups]
            verdicts = iter(self._together(checks))
            for contest, choice in entries:
                failures = [x for x in itertools.islice(verdicts, len(groups)) if x]
                if not (failures and self._rejects(contest, choice, failures[0])):
                    self._final(contest, choice)

    def _final(self, contest: Contest, choice: Choice) -> None:
        case, incumbent = contest.case, contest.defender and contest.defender.start
        racers = [choice] if incumbent in (None, choice) else [choice, incumbent]
        result = self._alone(self._trials.stress, case, choice)
        result = result or self._alone(self._trials.time, case, racers, _FINAL_ROUNDS)
        if self._rejects(contest, choice, result):
            return
        after, before = result[0].both, result[-1].both
        if len(racers) == 1 or _clearly_faster(after, before):
            contest.winner, contest.seconds = choice, {"after": statistics.median(after)}
            if incumbent is not None:
                contest.seconds["before"] = statistics.median(before)

    def _time_peers(self, contest: Contest) -> bool:
        """They are given only plain causal attention. True if this is that."""
        if not contest.case.layer.is_plain:
            return False
        for title, names in PEERS.items():
            seconds = self._alone(self._trials.time_peer, contest.case, names)
            if not isinstance(seconds, Failure):
                contest.seconds[title] = seconds
        return True

    def _batches(self, contests: list[Contest]) -> list[list[Contest]]:
        """Each has about enough checks to fill the workers once."""
        size = max(1, self._workers.count // 3)
        return [contests[start : start + size] for start in range(0, len(contests), size)]

    def _rejects(self, contest: Contest, choice: Choice, result: Any) -> bool:
        if isinstance(result, Failure):
            contest.rejected[choice] = result.why
        return isinstance(result, Failure)

    def _together(self, calls: list[Any]) -> list[Any]:
        jobs = (functools.partial(*call) for call in calls)
        return self._workers.run(jobs, self._trials.seconds_a_job)

    def _alone(self, trial: Callable[..., Any], *arguments: Any) -> Any:
        job = functools.partial(trial, *arguments)
        return self._workers.run([job], self._trials.seconds_a_job, alone=True)[0]

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _say(self, text: str) -> None:
        note(f"[{self._elapsed:3.0f} s] {text}")


def _clearly_faster(ours: list[float], theirs: list[float]) -> bool:
    """Even our slower samples beat their faster ones."""
    return statistics.quantiles(ours)[2] < (1 - _NOISE) * statistics.quantiles(theirs)[0]
