"""Rows from JSON Lines or a JSON array, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from varattn.cli.console import UsageError
from varattn.cli.data.rows import MOST_CHARACTERS, REPEATED, TOO_LARGE, Columns, Row, row_of

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined may each bring a byte-order mark


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        values[name] = REPEATED if name in values else value
    return values


class _Reader:
    """Keeps more than a row's worth of text ahead, so that a failure to parse is final."""

    def __init__(self, source: str, file: TextIO) -> None:
        self.source, self.file = source, file
        self.text, self.at, self.line, self.ended = "", 0, 1, False
        self.decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"

    def next_character(self) -> str:
        """Past any white space; "" at the end."""
        while True:
            if not self.ended and len(self.text) - self.at <= MOST_CHARACTERS:
                more = self.file.read(2 * MOST_CHARACTERS)
                self.text, self.at = self.text[self.at :] + more, 0
                self.ended = len(more) < 2 * MOST_CHARACTERS
            space: Any = _SPACE.match(self.text, self.at)
            if space.end() == self.at:
                return self.text[self.at : self.at + 1]
            self._move_to(space.end())

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self.at += found
        return found

    def value(self) -> tuple[str, Any]:
        self.next_character()
        place = self.place
        try:
            value, end = self.decode(self.text, self.at)
        except json.JSONDecodeError as error:
            reached = len(self.text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self.at > MOST_CHARACTERS:
                raise UsageError(f"{place}: {TOO_LARGE}") from None
            what = error.msg.removesuffix(" at")
            raise UsageError(f"{place}: not JSON ({what} at column {error.colno})") from None
        except (RecursionError, ValueError) as error:
            raise UsageError(f"{place}: not usable JSON ({str(error)[:60]})") from None
        if end - self.at > MOST_CHARACTERS:
            raise UsageError(f"{place}: {TOO_LARGE}")
        self._move_to(end)
        return place, value

    def _move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end


def json_rows(source: str, file: TextIO, columns: Columns) -> Iterator[Row]:
    for place, value in _values(_Reader(source, file), columns):
        if not isinstance(value, dict):
            raise UsageError(f"{place}: found a {type(value).__name__}; each row must be an object")
        yield row_of(place, value.items())


def _values(reader: _Reader, columns: Columns) -> Iterator[tuple[str, Any]]:
    if reader.take("["):
        yield from _array(reader)
    elif reader.next_character():
        place, first = reader.value()
        if not reader.next_character() and (inner := _wrapped(first, columns)):
            yield from ((f"{reader.source}, row {i}", x) for i, x in enumerate(inner, start=1))
            return
        yield place, first
        while reader.next_character():
            yield reader.value()


def _array(reader: _Reader) -> Iterator[tuple[str, Any]]:
    number = 0
    while not reader.take("]"):
        if not reader.next_character():
            raise UsageError(f"{reader.place}: the file ends inside its array; is it cut short?")
        place, value = reader.value()
        number += 1
        yield f"{place}, row {number}", value
        if not reader.take(",") and reader.next_character() not in ("]", ""):
            raise UsageError(f"{reader.place}: a comma is missing after row {number}")
    if reader.next_character():
        raise UsageError(f"{reader.place}: there is more after the array's end")


def _wrapped(whole: Any, columns: Columns) -> list[Any] | None:
    """The rows of a file such as {"data": [...]}, if it has just one list of them."""
    if not isinstance(whole, dict) or columns.among(whole):
        return None
    lists = [x for x in whole.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 else None
