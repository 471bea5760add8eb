"""Rows from a file, a folder or a hub name, each by the library that reads its format."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from varattn.cli import files
from varattn.cli.console import UsageError, cause_of, require
from varattn.cli.data.columns import Fields, Row, Source, plain

_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"),
    *(".parquet", ".pq", ".gzip", ".arrow", ".feather", ".zip", *files.COMPRESSED),
)
_HEADER_LINES = 30  # the header may stand this far below a title
_DELIMITERS, _NO_DELIMITER = "\t,;|", "\ud800"  # no decoded text holds the second
_NAN = re.compile(r'(?<=[^\\]":) ?(NaN|-?Infinity)')  # `json` writes these; ijson refuses them
_NO_ROW = "each row must be an object, on a line of its own or in one array"
_NOT_JSON = "this is not JSON; if it is a table, end the file's name in .csv or .tsv"
_loads = json.JSONDecoder(object_pairs_hook=Fields).decode
Records = Iterator[Any]  # each reader sets `source.place` before it reads a record


def rows_of(source: Source, split: str | None, subset: str | None) -> Iterator[Row]:
    path, lower = Path(source.name), source.name.lower()
    named = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", lower) and not lower.endswith(_SUFFIXES)
    if path.is_dir() or (named and not path.exists()):
        records = source.numbered(_data_set(source.name, split, subset))
    elif split or subset:
        raise UsageError(f"{path} is one file, so it has no --split or --subset")
    else:
        records = _file(source, path)
    try:
        for record in records:
            if not isinstance(record, dict):
                raise source.error(_NO_ROW)
            yield Row(source.where, Fields((plain(name), x) for name, x in record.items()))
    except UsageError:
        raise
    except UnicodeEncodeError as error:
        raise source.error(files.NOT_UTF8) from error
    except csv.Error as error:
        raise source.error("a quote is not closed, or is out of place") from error
    except Exception as error:  # these libraries raise many kinds, and those of the network
        raise UsageError(f"cannot read {source.where}: {cause_of(error)}") from error


def _file(source: Source, path: Path) -> Records:
    """Parquet and Arrow go by many suffixes, so their first bytes decide."""
    start = b""
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, and not the data; run `git lfs pull`")
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        yield from source.numbered(_parquet(path))
    elif start.startswith((b"ARROW1", b"\xff" * 4)):
        yield from source.numbered(_arrow(path, is_a_stream=not start.startswith(b"ARROW1")))
    elif (suffix := files.inner_suffix(path)) in (".csv", ".tsv"):
        yield from _table(source, files.lines_of(path), suffix)
    elif suffix in (".tar", ".tgz"):
        raise UsageError(f"{path} is a tar archive; extract the file to read")
    else:
        yield from _json(source, files.lines_of(path))


def _parquet(path: Path) -> Records:
    with require("pyarrow.parquet", "reading Parquet").ParquetFile(path) as file:
        for batch in file.iter_batches(256):
            yield from batch.to_pylist()


def _arrow(path: Path, is_a_stream: bool) -> Records:
    ipc = require("pyarrow.ipc", "reading Arrow or Feather")
    with (ipc.open_stream if is_a_stream else ipc.open_file)(str(path)) as file:
        batches = file if is_a_stream else map(file.get_batch, range(file.num_record_batches))
        for batch in batches:
            for first in range(0, len(batch), 256):
                yield from batch.slice(first, 256).to_pylist()


def _data_set(name: str, split: str | None, subset: str | None) -> Records:
    datasets, part = require("datasets", f"reading {name}, which is no file,"), split or "train"
    if not any(Path(name, x).exists() for x in ("state.json", "dataset_dict.json")):
        # Its readers of text would guess types and turn "NA" into nothing.
        if loose := [x for x in Path(name).glob("*") if x.suffix.lower() in (".csv", ".tsv")]:
            raise UsageError(f"{name} is not a saved data set; name a file, such as {loose[0]}")
        yield from datasets.load_dataset(name, subset, split=part, streaming=True)
        return
    saved = datasets.load_from_disk(name)
    if subset or (split and not isinstance(saved, dict)):
        raise UsageError(f"{name} has no {'subsets' if subset else 'splits'} to choose from")
    if isinstance(saved, dict) and part not in saved:
        raise UsageError(f"{name} has the splits {list(saved)}; choose one with --split")
    yield from (saved[part] if isinstance(saved, dict) else saved).with_format(None)


def _json(source: Source, lines: Iterator[str]) -> Records:
    values = _json_values(source, lines)
    for first in itertools.islice(values, 1):
        rows = _rows_in(source, first)
        yield from [first] if rows is None else source.numbered(rows)
        if rows is not None and next(values, None) is not None:  # so the first was a row after all
            raise source.error(source.missing(first) if isinstance(first, dict) else _NO_ROW)
    yield from values


def _json_values(source: Source, lines: Iterator[str]) -> Records:
    """`json` reads a short document whole, and JSON Lines by the line. ijson streams the rest."""
    head, room = [], files.MOST_CHARACTERS
    while room > 0 and (line := next(lines, "")):
        head.append(line)
        room -= len(line)
    with contextlib.suppress(ValueError):
        if room > 0 and "".join(head).lstrip().startswith(("[", "{\n", "{\r")):
            yield _loads(re.sub(r"},\s*]\s*$", "}]", "".join(head)))  # a last comma is harmless
            return
    lines = itertools.chain(head, lines)
    for number, line in ((i, x) for i, x in enumerate(lines, start=1) if x.strip()):
        in_array = line.lstrip().startswith("[")
        source.place = f"line {number}" if source.place or not in_array else ""
        try:
            yield _loads(line.strip())
        except ValueError:
            if not line.lstrip().startswith(("{", "[")):
                raise source.error(_NOT_JSON) from None
            ijson = require("ijson", "reading JSON that is long, or is not one row a line,")
            rest = ijson.from_iter(
                _NAN.sub("null", x).encode() for x in itertools.chain([line], lines)
            )
            yield from source.numbered(
                ijson.items(rest, "item" * in_array, multiple_values=True, map_type=Fields)
            )


def _rows_in(source: Source, value: Any) -> list[Any] | None:
    """Of an array, of {"data": [...]}, or of pandas' {"text": {"0": ...}}. None for one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    parts, has_the_columns = list(value.values()), source.among(value)
    if has_the_columns and all(isinstance(x, dict) for x in parts):
        return [{name: column.get(key) for name, column in value.items()} for key in parts[0]]
    lists = [x for x in parts if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 and not has_the_columns else None


def _table(source: Source, lines: Iterator[str], suffix: str) -> Records:
    """Every cell stays the text that it was."""
    csv.field_size_limit(files.MOST_CHARACTERS)
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not "".join(head).strip():
        return
    above, delimiter, header = _header(source, head)
    source.skipped.update(
        "lines above the header" for x in head[:above] if x.strip(f"{_DELIMITERS} \r\n")
    )
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    names = [
        plain(name) for name in header[: max(i for i, x in enumerate(header) if x.strip()) + 1]
    ]
    body, raw = itertools.tee(itertools.chain(head[above + 1 :], lines))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    source.place, width, done = f"line {above + 2}", len(names), 0
    for cells in reader:
        own, done = list(itertools.islice(raw, reader.line_num - done)), reader.line_num
        if not any(map(str.strip, cells)):
            source.skipped["blank rows"] += 1
        elif len(cells) < width or any(map(str.strip, cells[width:])):
            cure = f"put quotes round a text that holds {delimiter!r} or a new line"
            raise source.error(f"the row has {len(cells)} cells and the header {width}; {cure}")
        elif width > 1 and list(map(plain, cells[:width])) == names:
            source.skipped["repeats of the header"] += 1
        else:
            if cells == header:
                source.warn("this row is counted, but delete it if it is the header again")
            if len(own) > 1 and all(x.count(delimiter) == width - 1 for x in own if x.strip()):
                _doubt_a_quote(source, own, delimiter == "\t" or suffix == ".tsv", width)
            yield Fields(zip(names, cells, strict=False))
        source.place = f"line {above + done + 2}"


def _doubt_a_quote(source: Source, lines: list[str], is_tsv: bool, width: int) -> None:
    """A quoted cell spans lines that could each be a row. CSV defines quotes, and TSV does not."""
    is_escaped = re.search(r'""\w|\w""', "".join(lines))  # only a writer that quotes does this
    if is_tsv and not is_escaped:
        raise source.error(
            "a quote joins lines into one row, but each of them could be a row; save the file as "
            "CSV or JSON Lines, which are not ambiguous"
        )
    if is_tsv or width > 1:
        source.warn("a quote joins lines into one row; if they are rows, save as JSON Lines")


def _header(source: Source, head: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns wanted: its index, its delimiter and its cells."""
    delimiters, sniffer = _DELIMITERS + _NO_DELIMITER, csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    cells = {x: [next(csv.reader([line], delimiter=x), []) for line in head] for x in delimiters}
    for at, line in enumerate(head):
        if not (ways := "".join(x for x in _DELIMITERS if source.among(cells[x][at]))):
            continue
        try:
            delimiter = ways if len(ways) == 1 else sniffer.sniff(line, ways).delimiter
        except csv.Error:  # there is one column
            delimiter = _NO_DELIMITER
        *before, header = cells[delimiter][: at + 1]
        # One cell that says "text", below a row as wide and as full, is a value and no name.
        below_a_row = any(len(row) == len(header) and all(row) for row in before)
        if not (below_a_row and len(source.among(header)) == 1 < len(header)):
            return at, delimiter, header
    at = next(i for i, line in enumerate(head) if line.strip())
    source.place = f"line {at + 1}"
    widest = max((rows[at] for rows in cells.values()), key=len)
    raise source.error(source.missing(widest))
