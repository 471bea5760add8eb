"""Training data as people have it, read a row at a time."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

from varattn.cli.console import UsageError, listed
from varattn.cli.data.columns import Row, Source
from varattn.cli.data.forms import Form, form_of
from varattn.cli.data.sources import rows_of

_SAMPLE = 32  # rows that decide the form
_BATCH, _BATCH_CHARACTERS = 256, 1_000_000  # what goes to the tokenizer together

HELP = "a JSON Lines, JSON, CSV, TSV, Parquet or Arrow file, a datasets folder, or a hub name"


def add_options(parser: argparse.ArgumentParser) -> None:
    add, columns = parser.add_argument, "text to join, or one of messages, token ids or lengths"
    add("--columns", nargs="+", metavar="NAME", help=f"{columns} (those that trainers know)")
    add("--split", metavar="NAME", help="of a folder or a hub data set (train)")
    add("--subset", metavar="NAME", help="of a hub data set")


class Data:
    """Its `form` and its description fill in as the examples are read."""

    def __init__(
        self, name: str, columns: Any = None, split: Any = None, subset: Any = None
    ) -> None:
        self.source = Source(name, columns)
        self.rows = rows_of(self.source, split, subset)
        self.form: Form | None = None
        self.seen: dict[str, None] = {}  # the columns' names, in order

    @classmethod
    def of_texts(cls, name: str, texts: list[str]) -> "Data":
        data = cls(name)
        data.rows = (Row(name, {"text": text}) for text in texts)
        return data

    def token_ids(self, tokenizer: Any, most: int | None = None) -> Iterator[Any]:
        """Of each example in the first `most` rows, or in all. A bare length gives a range."""
        rows = itertools.islice(self.rows, most)
        if not (sample := list(itertools.islice(rows, _SAMPLE))):
            raise UsageError(f"{self.source.name} has no examples")
        self.form, batch, size = form_of(sample, self.source), [], 0
        for row in itertools.chain(sample, rows):
            self.seen |= dict.fromkeys(row.values)
            for content in self.form.contents(row, tokenizer):
                batch.append((row, content))
                size += len(content)
            if len(batch) >= _BATCH or size > _BATCH_CHARACTERS:
                yield from self.form.tokenised(batch, tokenizer)
                batch, size = [], 0
        yield from self.form.tokenised(batch, tokenizer)

    def description(self) -> dict[str, Any]:
        used = (*self.form.extras, *self.form.names) if self.form else ()
        return {
            "source": self.source.name,
            "columns": [name for name in used if name in self.seen],
            "left_out": [name for name in self.seen if name and name not in used],
            "skipped": dict(self.source.skipped),
            "warnings": list(self.source.warnings.values()),
        }


def described(about: dict[str, Any]) -> str:
    skipped = ", ".join(f"{count:,} {what}" for what, count in about["skipped"].items())
    parts = {"left out": ", ".join(listed(about["left_out"])), "skipped": skipped}
    notes = "".join(f"; {title}: {text}" for title, text in parts.items() if text)
    return f"{about['source']}, from {' + '.join(listed(about['columns']))}{notes}"
