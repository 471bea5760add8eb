"""Rows from CSV or TSV. Every cell stays the text that it was."""

import collections
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import TextIO

from varattn.cli.console import UsageError
from varattn.cli.data.rows import MOST_CHARACTERS, TOO_LARGE, Columns, Row, plain, row_of

_HEADER_LINES = 30  # the header may stand this far below a title


def table_rows(
    source: str, file: TextIO, suffix: str, columns: Columns, skipped: collections.Counter[str]
) -> Iterator[Row]:
    csv.field_size_limit(MOST_CHARACTERS)
    lines = _lines(source, file)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not "".join(head).strip():
        return
    above, delimiter, header = _header(source, head, suffix, columns)
    if titles := sum(bool(line.strip(f"{delimiter} \n")) for line in head[:above]):
        skipped["lines above the header"] += titles
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    while not header[-1].strip():
        header.pop()

    body = itertools.chain(head[above + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    names = list(map(plain, header))
    while True:
        place = f"{source}, line {above + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = TOO_LARGE if "field limit" in str(error) else f"the quotes are broken ({error})"
            raise UsageError(f"{place}: {cause}") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            skipped["blank rows"] += 1
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{place}: the row has {len(cells)} cells and the header {len(names)}; put quotes "
                f"round a text that holds {delimiter!r} or a new line"
            )
        elif plain(cells[0]) == names[0] and list(map(plain, cells[: len(names)])) == names:
            skipped["repeats of the header"] += 1
        else:
            yield row_of(place, zip(header, cells, strict=False), untyped=True)


def _lines(source: str, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), start=1):
        if len(line) > MOST_CHARACTERS:
            raise UsageError(f"{source}, line {number}: {TOO_LARGE}")
        yield line.removeprefix("\ufeff")


def _header(
    source: str, head: list[str], suffix: str, columns: Columns
) -> tuple[int, str, list[str]]:
    """The first line that names the columns wanted: its index, its delimiter and its cells."""
    delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
    for index, line in enumerate(head):
        ways = [(x, next(csv.reader([line], delimiter=x), [])) for x in delimiters]
        ways = [(delimiter, cells) for delimiter, cells in ways if columns.among(cells)]
        # One column reads alike with every delimiter. Take one that its rows do not break.
        ways.sort(key=lambda way: (-len(way[1]), not _fits(head[index + 1 :], *way)))
        if ways and not _is_data(head[:index], *ways[0], columns):
            return index, *ways[0]
    line = next(line for line in head if line.strip())
    cells = max((next(csv.reader([line], delimiter=x)) for x in delimiters), key=len)
    raise UsageError(f"{source}, line {head.index(line) + 1}: {columns.missing(cells)}")


def _is_data(above: list[str], delimiter: str, cells: list[str], columns: Columns) -> bool:
    """One cell that says "text", below a row as wide and as full, is a value and not a name."""
    rows = (next(csv.reader([line], delimiter=delimiter), []) for line in above)
    one_name = len(columns.among(cells) or ()) == 1 < len(cells)
    return one_name and any(len(row) == len(cells) and all(row) for row in rows)


def _fits(lines: Iterable[str], delimiter: str, header: list[str]) -> bool:
    try:
        return all(len(row) <= len(header) for row in csv.reader(lines, delimiter=delimiter))
    except csv.Error:
        return False
