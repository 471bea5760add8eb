"""A source of rows, a row and its cells, and which columns hold the example."""

import ast
import collections
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from varattn.cli.console import UsageError, listed, note

PAIR = ("chosen", "rejected")
CONTEXT = ("system", "tools", "history")  # a trainer puts these before the example
_KNOWN = (
    *(("prompt", "completion"), ("input_ids",), ("messages",), ("conversations", *PAIR)),
    *(("conversations",), ("text",), ("instruction", "input", "output"), ("instruction", "output")),
    *(("prompt", *PAIR), ("instruction", "input", *PAIR), ("instruction", *PAIR)),
    *(("question", *PAIR), PAIR),
)
_REPEATED = object()
# Where the lists that Python and NumPy print differ from JSON: quotes, words, and commas.
_NOT_JSON = re.compile(
    r"""(?P<text>'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)"""
    r"|None|True|False|[()]|(?<=[\d}])\s+(?=[\d{])"
)
_IN_JSON = {"None": "null", "True": "true", "False": "false", "(": "[", ")": "]"}


class Fields(dict[str, Any]):
    """A name that comes twice gets a value that nothing accepts. It matters only if it is used."""

    def __init__(self, pairs: Iterable[tuple[str, Any]] = ()) -> None:
        for name, value in pairs:
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, _REPEATED if name in self else value)


class Row(NamedTuple):
    place: str  # "train.csv, line 7"
    values: dict[str, Any]  # by plain name

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.place}: {cause}")

    def bad(self, name: str, wanted: str) -> UsageError:
        shown = json.dumps(self.values[name], default=str)[:40]
        return self.error(f'"{name}" is {shown}; it must {wanted}')

    def has(self, name: str) -> bool:
        value = self.values.get(name)
        return value == value and value not in (None, "", "[]", [])  # pandas fills gaps with NaN

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise self.error(f'no "{name}" among {listed(self.values)}, as the first row has')
        if self.values[name] is _REPEATED:
            raise self.error(f'there are two columns named "{name}"; rename one')
        return self.values[name]

    def text(self, name: str) -> str:
        if type(self.value(name)) not in (str, int):
            raise self.bad(name, "be text")
        return str(self.values[name])

    def items(self, name: str) -> list[Any]:
        """A list, which a table holds written out."""
        value = self.value(name)
        for spell in (str, lambda text: _NOT_JSON.sub(_in_json, text)):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                value = json.loads(spell(value)) if isinstance(value, str) else value
        if isinstance(value, str) and re.search(r"[\d}]\s+\.\.\.\s|array\(", value):
            raise self.bad(name, "be whole, but NumPy printed it; save as JSON Lines or Parquet")
        if not isinstance(value, (list, dict)) or not value:
            raise self.bad(name, "be a list that is not empty")
        return value if isinstance(value, list) else [value]


def _in_json(found: re.Match[str]) -> str:
    if text := found["text"]:
        return json.dumps(ast.literal_eval(text) if "\\" in text else text[1:-1])
    return _IN_JSON.get(found[0], ",")


def plain(name: object) -> str:
    return str(name).strip().casefold()


class Source:
    """Where the rows come from, the columns wanted of them, and what was noticed on the way."""

    def __init__(self, name: str, chosen: list[str] | None) -> None:
        self.name, self.chosen, self.place = name, chosen and tuple(map(plain, chosen)), ""
        self.skipped: collections.Counter[str] = collections.Counter()
        self.warnings: dict[str, str] = {}  # the first of each kind

    @property
    def where(self) -> str:
        return f"{self.name}, {self.place}" if self.place else self.name

    def numbered(self, records: Iterable[Any]) -> Iterator[Any]:
        line = self.place and f"{self.place}, "
        for number, record in enumerate(records, start=1):
            self.place = f"{line}row {number}"
            yield record
            self.place = f"{line}row {number + 1}"

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.where}: {cause}")

    def warn(self, doubt: str) -> None:
        if doubt not in self.warnings:
            note(f"varattn: warning: {self.warnings.setdefault(doubt, f'{self.where}: {doubt}')}")

    def among(self, names: Iterable[object]) -> tuple[str, ...]:
        """The first set of columns that is all there; or none."""
        present, choices = set(map(plain, names)), [self.chosen] if self.chosen else _KNOWN
        return next((choice for choice in choices if present.issuperset(choice)), ())

    def missing(self, names: Iterable[object]) -> str:
        found = listed(names)
        if self.chosen:
            return f"--columns asks for {list(self.chosen)}, but the columns are {found}"
        return (
            f"none of the columns {found} is one that trainers know, such as text or messages; "
            "name the right ones with --columns. A whole table in JSON must have an object a row"
        )
