"""Training data as people have it, read a row at a time."""

import argparse
import collections
import itertools
from collections.abc import Iterator
from typing import Any

from varattn.cli.console import UsageError
from varattn.cli.data.forms import Form, form_of
from varattn.cli.data.rows import Columns, Row
from varattn.cli.data.sources import rows_of

_BATCH = 256  # rows that go to the tokenizer together
_BATCH_CHARACTERS = 1_000_000

HELP = "a JSON Lines, JSON, CSV, TSV or Parquet file, a datasets folder, or a hub name"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="text columns to join, or one of messages or token ids (default: prompt and "
        "completion, input_ids, messages, text, or Alpaca's, in that order)",
    )
    add("--split", metavar="NAME", help="of a folder or a hub data set (train)")
    add("--subset", metavar="NAME", help="of a hub data set")


class Data:
    """Its `form` and `skipped` fill in as the examples are read."""

    def __init__(
        self,
        source: str,
        columns: list[str] | None = None,
        split: str | None = None,
        subset: str | None = None,
    ) -> None:
        self.source, self.columns = source, Columns(columns)
        self.skipped: collections.Counter[str] = collections.Counter()
        self.rows = rows_of(source, self.columns, split, subset, self.skipped)
        self.form: Form | None = None

    @classmethod
    def of_texts(cls, name: str, texts: list[str]) -> "Data":
        data = cls(name)
        data.rows = (Row(name, {"text": text}) for text in texts)
        return data

    def token_ids(self, tokenizer: Any, most: int | None = None) -> Iterator[list[int]]:
        """Of the first `most` rows, or of all. Plain text gets the tokenizer's end token."""
        batch: list[tuple[Row, Any]] = []
        size = 0
        for row in itertools.islice(self.rows, most):
            self.form = self.form or form_of(row, self.columns)
            batch.append((row, self.form.content(row, tokenizer)))
            size += len(batch[-1][1])
            if len(batch) == _BATCH or size > _BATCH_CHARACTERS:
                yield from self.form.tokenised(batch, tokenizer)
                batch, size = [], 0
        if self.form is None:
            raise UsageError(f"{self.source} has no examples")
        yield from self.form.tokenised(batch, tokenizer)

    def description(self) -> dict[str, Any]:
        columns = list(self.form.names) if self.form else []
        return {"source": self.source, "columns": columns, "skipped": dict(self.skipped)}


def described(description: dict[str, Any]) -> str:
    skipped = ", ".join(f"{count:,} {what}" for what, count in description["skipped"].items())
    columns = " + ".join(description["columns"])
    return f"{description['source']}, from {columns}" + (f"; skipped: {skipped}" if skipped else "")
