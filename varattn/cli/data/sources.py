"""Finds the reader for a file, a folder or a hub name."""

import collections
import contextlib
import csv
import gzip
import importlib
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from varattn.cli.console import UsageError, first_line
from varattn.cli.data.json_rows import json_rows
from varattn.cli.data.rows import Columns, Row, plain, row_of
from varattn.cli.data.table_rows import table_rows

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz")


def rows_of(
    source: str,
    columns: Columns,
    split: str | None,
    subset: str | None,
    skipped: collections.Counter[str],
) -> Iterator[Row]:
    path = Path(source)
    named = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not source.lower().endswith(_SUFFIXES)
    if path.is_dir() or (named and not path.exists()):
        yield from _numbered(source, _data_set(source, split, subset))
        return
    if split or subset:
        raise UsageError(f"{source} is one file, so it has no --split or --subset")
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            yield from _numbered(source, _parquet(path, columns))
            return
        with _text_of(path) as text:
            if suffix in (".csv", ".tsv"):
                yield from table_rows(source, text, suffix, columns, skipped)
            else:
                yield from json_rows(source, text, columns)
    except (OSError, EOFError, zlib.error, UnicodeError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"cannot read {source}: {cause}") from error


@contextlib.contextmanager
def _text_of(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 become lone surrogates, so that their row can be named."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        yield io.TextIOWrapper(raw, encoding, errors)


def _numbered(source: str, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    number = 0
    try:
        for number, record in enumerate(records, start=1):
            yield row_of(f"{source}, row {number}", record.items())
    except UsageError:
        raise
    except Exception as error:  # these libraries raise many kinds, and those of the network
        place = f"{source} after row {number}" if number else source
        raise UsageError(f"cannot read {place}: {first_line(error)}") from error


def _parquet(path: Path, columns: Columns) -> Iterator[dict[str, Any]]:
    with _library("pyarrow.parquet", "Parquet").ParquetFile(path) as file:
        names = file.schema_arrow.names
        wanted = columns.among(names)
        read = [name for name in names if wanted is None or plain(name) in wanted]
        for batch in file.iter_batches(256, columns=read):
            yield from batch.to_pylist()


def _data_set(source: str, split: str | None, subset: str | None) -> Iterator[dict[str, Any]]:
    datasets = _library("datasets", f"{source}, which is not a file,")
    if not any(Path(source, name).exists() for name in ("state.json", "dataset_dict.json")):
        # Its readers of text would guess types and turn "NA" into nothing.
        if loose := [x for x in Path(source).glob("*") if x.suffix.lower() in (".csv", ".tsv")]:
            raise UsageError(f"{source} is not a saved data set; name a file, such as {loose[0]}")
        yield from datasets.load_dataset(source, subset, split=split or "train", streaming=True)
        return
    saved = datasets.load_from_disk(source)
    if subset or (split and not isinstance(saved, dict)):
        raise UsageError(f"{source} has no {'subsets' if subset else 'splits'} to choose from")
    if isinstance(saved, dict):
        if (split or "train") not in saved:
            raise UsageError(f"{source} has the splits {list(saved)}; choose one with --split")
        saved = saved[split or "train"]
    yield from saved.with_format(None)


def _library(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"reading {purpose} needs datasets: pip install datasets") from error
