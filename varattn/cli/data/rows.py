"""What every reader yields, and which of a row's columns hold the example."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from varattn.cli.console import UsageError

MOST_CHARACTERS = 4_000_000  # in one row
TOO_LARGE = f"the row has over {MOST_CHARACTERS:,} characters; split it"

ALPACA = ("instruction", "input", "output")
_KNOWN = (
    ("prompt", "completion"),
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("text",),
    ALPACA,
    ("instruction", "output"),
)


class Row(NamedTuple):
    place: str  # "train.csv, line 7"
    values: dict[str, Any]  # by plain name
    untyped: bool = False  # from a table, where a list is written out as text

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.place}: {cause}")


def plain(name: object) -> str:
    return str(name).strip().casefold()


def row_of(place: str, pairs: Iterable[tuple[Any, Any]], untyped: bool = False) -> Row:
    """A name that comes twice gets a value that no form accepts. It matters only if used."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        values[plain(name)] = REPEATED if plain(name) in values else value
    return Row(place, values, untyped)


REPEATED = object()


class Columns:
    def __init__(self, chosen: list[str] | None) -> None:
        self.chosen = chosen is not None
        self.choices = _KNOWN if chosen is None else (tuple(map(plain, chosen)),)

    def among(self, names: Iterable[object]) -> tuple[str, ...] | None:
        present = set(map(plain, names))
        return next((choice for choice in self.choices if present.issuperset(choice)), None)

    def missing(self, names: Iterable[object]) -> str:
        found = repr([str(name)[:30] for name in names][:12])
        if self.chosen:
            return f"--columns asks for {list(self.choices[0])}, but the columns are {found}"
        return (
            f"none of the columns {found} is text, prompt and completion, messages, input_ids or "
            "Alpaca's; name the right ones with --columns"
        )
