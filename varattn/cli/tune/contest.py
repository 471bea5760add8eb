"""What the search knows of one class of calls."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator

from varattn.backends.tuning import KERNELS, Choice
from varattn.cli.tune.cases import Case
from varattn.cli.tune.neighbours import neighbours
from varattn.cli.tune.trials import Field, Times

_NOISE = 0.02  # a smaller share of both passes is no gain
_WITHIN_REACH = 1.25  # tiles will not make up for more, over the fastest backend's time


def clearly_faster(ours: list[float], theirs: list[float]) -> bool:
    """Even our slower samples beat their faster ones."""
    return statistics.quantiles(ours)[2] < (1 - _NOISE) * statistics.quantiles(theirs)[0]


class Climb:
    """One backend's tiles. Each candidate changes one tile of the start.

    The kernels do not affect each other, so their gains add up.
    """

    def __init__(self, start: Choice, times: Times) -> None:
        self.start, self.seconds_at_start = start, statistics.median(times.both)
        self._first = dict(zip(KERNELS, start.tiles or (), strict=True))
        self._best, self._tried = self._first.copy(), set(self._first.items())
        self._gains = dict.fromkeys(KERNELS, 0.0)

    @property
    def best(self) -> Choice:
        return self.start._replace(tiles=tuple(self._best.values()))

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
                tiles = self._first | dict([found])
                return found[0], self.start._replace(tiles=tuple(tiles.values()))
        return None

    def learn(self, kernel: str, candidate: Choice, its_times: Times, starts_times: Times) -> None:
        after, before = (
            statistics.median(times.forward if kernel == "forward" else times.backward)
            for times in (its_times, starts_times)
        )
        if before - after > self._gains[kernel] + _NOISE / 2 * before:
            self._gains[kernel] = before - after
            self._best[kernel] = (candidate.tiles or ())[KERNELS.index(kernel)]


@dataclasses.dataclass
class Contest:
    """Its `winner` is None until one is proven."""

    case: Case
    field: Field
    climbs: list[Climb] = dataclasses.field(default_factory=list)
    rejected: dict[Choice, str] = dataclasses.field(default_factory=dict)
    winner: Choice | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # "before", "after", peers
    untimed_peers: dict[str, str] = dataclasses.field(default_factory=dict)
    out_of_time: bool = False

    @property
    def defender(self) -> Choice | None:
        """The incumbent, unless it has failed."""
        return None if self.field.incumbent in self.rejected else self.field.incumbent

    def contenders(self) -> list[Climb]:
        fastest = min((climb.seconds for climb in self.climbs), default=0)
        return [climb for climb in self.climbs if climb.seconds <= _WITHIN_REACH * fastest]

    def finalists(self) -> Iterator[Choice]:
        """The fastest first. The incumbent has the benefit of the doubt."""
        seconds = {x.best: x.seconds for x in self.climbs}
        seconds |= {x.start: x.seconds_at_start for x in self.climbs}
        if self.defender is not None:
            seconds[self.defender] *= 1 - _NOISE
        return iter(sorted(seconds, key=seconds.__getitem__))
