"""Turns a row's columns into tokens: as plain text, as a chat, or as the ids that they are."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from varattn.cli.console import UsageError, first_line
from varattn.cli.data.rows import MOST_CHARACTERS, REPEATED, TOO_LARGE, Columns, Row, plain

_LISTS = ("input_ids", "messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_SURROGATE = re.compile("[\ud800-\udfff]")


class Form(NamedTuple):
    kind: str  # "text", "alpaca", "chat" or "ids"
    names: tuple[str, ...]

    def content(self, row: Row, tokenizer: Any) -> str | list[int]:
        if self.kind == "ids":
            return _ids(row, self.names[0])
        if tokenizer is None:
            raise UsageError("this data is text, so it needs --tokenizer")
        if self.kind == "chat":
            text = _chat(row, self.names, tokenizer)
        elif self.kind == "alpaca":
            text = _alpaca(row)
        else:
            text = "".join(_text(row, name) for name in self.names)
        if not text:
            raise row.error(f"there is no text in {' or '.join(self.names)}")
        if len(text) > MOST_CHARACTERS:
            raise row.error(TOO_LARGE)
        if half := _SURROGATE.search(text):
            if "\udc80" <= half[0] <= "\udcff":
                raise row.error("not valid UTF-8; save the file as UTF-8")
            raise row.error("the text holds half of a surrogate pair, which is no character")
        return text

    def tokenised(self, batch: list[tuple[Row, Any]], tokenizer: Any) -> Iterator[list[int]]:
        contents = [content for _, content in batch]
        if self.kind == "ids" or not batch:
            yield from contents
            return
        bare = self.kind != "chat"  # a chat template adds the special tokens itself
        end = [tokenizer.eos_token_id] if bare and tokenizer.eos_token_id is not None else []
        how = {"add_special_tokens": bare, "return_attention_mask": False, "verbose": False}
        for (row, _), ids in zip(batch, tokenizer(contents, **how)["input_ids"], strict=True):
            if not ids + end:
                raise row.error("the tokenizer makes no token of it")
            yield ids + end


def form_of(row: Row, columns: Columns) -> Form:
    """The first row decides."""
    names = columns.among(row.values)
    if names is None:
        raise row.error(columns.missing(row.values))
    if "instruction" in names and not columns.chosen:
        return Form("alpaca", names)
    first = _value(row, names[0])
    if row.untyped and (names[0] in _LISTS or _is_written_list(first)):
        first = _list(row, names[0])
    if not isinstance(first, list) and names[0] not in _LISTS:
        return Form("text", names)
    numbers = isinstance(first, list) and first and isinstance(first[0], int)
    return Form(
        "ids" if len(names) == 1 and (numbers or names == ("input_ids",)) else "chat", names
    )


def _is_written_list(text: str) -> bool:
    return bool(re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""", text))


def _value(row: Row, name: str) -> Any:
    if name not in row.values:
        raise row.error(f'no "{name}" among {list(row.values)[:12]}, though the first row has it')
    if row.values[name] is REPEATED:
        raise row.error(f'there are two columns named "{name}"; rename one')
    return row.values[name]


def _text(row: Row, name: str) -> str:
    value = _value(row, name)
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise row.error(f'"{name}" is {_shown(value)}; it must be text')


def _alpaca(row: Row) -> str:
    given = "" if row.values.get("input") is None else _text(row, "input")
    parts = {
        "Instruction": _text(row, "instruction"),
        "Input": given,
        "Response": _text(row, "output"),
    }
    return "\n\n".join(f"### {title}:\n{text}" for title, text in parts.items() if text)


def _list(row: Row, name: str) -> list[Any]:
    value = _value(row, name)
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's form
        if isinstance(value, str):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                value = parse(value)
    if not isinstance(value, list) or not value:
        raise row.error(f'"{name}" is {_shown(value)}; it must be a list that is not empty')
    return value


def _ids(row: Row, name: str) -> list[int]:
    ids = _list(row, name)
    if set(map(type, ids)) != {int} or min(ids) < 0:
        raise row.error(f'"{name}" is {_shown(ids)}; it must hold whole numbers from 0 up')
    return ids


def _chat(row: Row, names: tuple[str, ...], tokenizer: Any) -> str:
    messages = [_message(row, name, x) for name in names for x in _list(row, name)]
    if not getattr(tokenizer, "chat_template", None):
        raise row.error(
            "it is a chat, but the tokenizer has no chat template; use an instruct model's"
        )
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template may raise whatever it likes
        raise row.error(f"the chat template refuses it: {first_line(error)}") from error


def _message(row: Row, name: str, message: Any) -> dict[str, Any]:
    pairs = message.items() if isinstance(message, dict) else ()
    fields = {plain(key): value for key, value in pairs if value is not None}
    if isinstance(fields.get("from"), str) and "value" in fields:
        return {"role": _ROLES.get(fields["from"], fields["from"]), "content": fields["value"]}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise row.error(f'"{name}" holds {_shown(message)}; a message needs a role and content')
    return fields


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]
