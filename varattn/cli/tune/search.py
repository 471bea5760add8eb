"""The search, in three stages: the backends, then their tiles, then the proof of each winner.

Checks run in all the workers at once, as compiling takes most of their time. Timing runs in one,
with the card to itself.

Backends within 25% of the fastest have their tiles searched. A winner meets the accuracy rule
beside rows of NaN, with 1, 3 and 8 query heads a key head. It gives the same bits in 50 repeats
while another stream is busy, as a race in a pipeline shows no other way. In nine turns, its upper
quartile is 2% under the earlier choice's lower one. A candidate that takes over 90 seconds is
dropped.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from varattn.backends.tuning import KERNELS, Choice
from varattn.cli.console import UsageError, note
from varattn.cli.tune.cases import Case
from varattn.cli.tune.contest import Climb, Contest, clearly_faster
from varattn.cli.tune.trials import Times, Trials
from varattn.cli.tune.workers import Failure, Workers

PEERS = {"flash-attn 2": ("torch-varlen",), "cuDNN": ("cudnn", "cudnn-repeated")}
_SHARE_FOR_BACKENDS, _SHARE_FOR_PEERS = 0.3, 0.1  # of the time allowed
_QUICK_ROUNDS, _FINAL_ROUNDS = 3, 9


class Search:
    def __init__(self, workers: Workers, trials: Trials, seconds: float) -> None:
        self._workers, self._trials, self._seconds = workers, trials, seconds
        self._began = time.monotonic()
        self.contests: list[Contest] = []
        self.checked = 0  # candidates

    def run(self, cases: list[Case], keep: Callable[[Contest], None]) -> None:
        """Calls `keep` as soon as a contest has its winner, and again with the peers' times."""
        fields = self._together([(self._trials.field, case) for case in cases])
        for case, field in zip(cases, fields, strict=True):
            if isinstance(field, Failure):
                raise UsageError(f"cannot tune heads of {case.layer.head_size}: {field.why}")
            if all(field.name != x.field.name for x in self.contests):
                self.contests.append(Contest(case, field))
        for some in self._batches(until=_SHARE_FOR_BACKENDS * self._seconds):
            self._race_backends(some)
        self._race_tiles(until=(1 - _SHARE_FOR_PEERS) * self._seconds)
        for some in self._batches(until=self._seconds):
            for contest in self._proven(some):
                keep(contest)
                self._say(f"{contest.field.name}: stored")
        self._say("timing flash-attn 2 and cuDNN")
        for contest in self.contests:
            if contest.winner is not None and contest.case.layer.is_plain:
                self._time_peers(contest)
                keep(contest)

    def _race_backends(self, contests: list[Contest]) -> None:
        self._say(f"racing the backends for {'; '.join(x.field.name for x in contests)}")
        entries = [(contest, x) for contest in contests for x in contest.field.entrants]
        for (contest, choice), failure in zip(entries, self._check(entries), strict=True):
            if failure and choice == contest.field.incumbent:  # it may have lacked only room
                failure = self._alone(self._trials.check, contest.case, choice)
            if times := self._time(contest, [choice], _QUICK_ROUNDS, failure):
                contest.climbs.append(Climb(choice, *times))

    def _race_tiles(self, until: float) -> None:
        """In waves, in which the contests take turns. It leaves the time that the proofs need."""
        queue = [(contest, climb) for contest in self.contests for climb in contest.contenders()]
        proofs = sum(bool(x.climbs) for x in self.contests) * len(self._trials.groups)
        needed = 0.0
        while queue and self._spent + needed < until:
            began, wave = self._spent, list[tuple[Contest, Climb, str, Choice]]()
            while queue and len(wave) < 3 * self._workers.count:
                contest, climb = queue.pop(0)
                found = list(filter(None, (climb.next_candidate() for _ in KERNELS)))
                wave += [(contest, climb, *one) for one in found]
                queue += [(contest, climb)] * bool(found)
            failures = self._check([(contest, choice) for contest, _, _, choice in wave])
            for (contest, climb, kernel, choice), failure in zip(wave, failures, strict=True):
                if times := self._time(contest, [choice, climb.start], _QUICK_ROUNDS, failure):
                    climb.learn(kernel, choice, *times)
                    queue += [(contest, climb)] * ((contest, climb) not in queue)
            # A candidate compiles one kernel, and a proof three for each group size.
            a_kernel = (self._spent - began) / max(len(wave), 1)
            needed = a_kernel * (len(wave) + len(KERNELS) * proofs)
            self._say(f"racing tiles: {self.checked} candidates checked")

    def _proven(self, contests: list[Contest]) -> Iterator[Contest]:
        """The first finalist that is fast enough and passes every check wins."""
        lines = [(contest, self._fast_enough(contest)) for contest in contests]
        while entries := [(x, y) for x, line in lines if not x.winner and (y := next(line, None))]:
            groups = (None, *self._trials.groups)
            checks = [(self._trials.check, x.case, y, g) for x, y in entries for g in groups]
            verdicts = iter(self._together(checks))
            for contest, choice in entries:
                failures = [x for x in itertools.islice(verdicts, len(groups)) if x]
                failures = failures or [self._alone(self._trials.stress, contest.case, choice)]
                if failures[0]:
                    contest.rejected[choice] = failures[0].why
                else:
                    contest.winner = choice
                    yield contest

    def _fast_enough(self, contest: Contest) -> Iterator[Choice]:
        """The finalists that are the incumbent, or clearly faster. It notes each one's times."""
        for choice in contest.finalists():
            rival = contest.defender
            racers = [choice] if rival in (None, choice) else [choice, rival]
            times = self._time(contest, racers, _FINAL_ROUNDS)
            if times and (len(times) == 1 or clearly_faster(times[0].both, times[1].both)):
                contest.seconds = {"after": statistics.median(times[0].both)}
                if rival is not None:
                    contest.seconds["before"] = statistics.median(times[-1].both)
                yield choice

    def _time_peers(self, contest: Contest) -> None:
        for title, names in PEERS.items():
            seconds = self._alone(self._trials.time_peer, contest.case, names)
            if isinstance(seconds, Failure):
                contest.untimed_peers[title] = seconds.why
            else:
                contest.seconds[title] = seconds

    def _check(self, entries: list[tuple[Contest, Choice]]) -> list[Failure | None]:
        self.checked += len(entries)
        return self._together([(self._trials.check, x.case, choice) for x, choice in entries])

    def _time(
        self, contest: Contest, racers: list[Any], rounds: int, failure: Failure | None = None
    ) -> list[Times]:
        """Their times, or none if the first racer has failed or now does."""
        result = failure or self._alone(self._trials.time, contest.case, racers, rounds)
        if isinstance(result, Failure):
            contest.rejected[racers[0]] = result.why
            return []
        return result

    def _batches(self, until: float) -> Iterator[list[Contest]]:
        """Each has about enough checks to fill the workers once. The first always has its turn."""
        size = max(1, self._workers.count // 3)
        contests = [x for x in self.contests if not x.out_of_time]
        for start in range(0, len(contests), size):
            if start and self._spent > until:
                for contest in contests[start:]:
                    contest.out_of_time = True
                return
            yield contests[start : start + size]

    def _together(self, calls: list[Any]) -> list[Any]:
        jobs = (functools.partial(*call) for call in calls)
        return self._workers.run(jobs, self._trials.seconds_a_job)

    def _alone(self, trial: Callable[..., Any], *arguments: Any) -> Any:
        job = functools.partial(trial, *arguments)
        return self._workers.run([job], self._trials.seconds_a_job, alone=True)[0]

    @property
    def _spent(self) -> float:
        """Waiting for a candidate that hangs takes no time away from the others."""
        return time.monotonic() - self._began - self._workers.seconds_lost

    def _say(self, text: str) -> None:
        note(f"[{time.monotonic() - self._began:3.0f} s] {text}")
