"""Turns a row's columns into examples: as plain text, as a chat, as token ids or as a length."""

import itertools
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from varattn.cli.console import UsageError, first_line
from varattn.cli.data.columns import CONTEXT, PAIR, Row, Source, plain
from varattn.cli.files import MOST_CHARACTERS, NOT_UTF8

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_HEADINGS = {"user": "### Instruction:\n", "assistant": "### Response:\n"}  # Alpaca's
_WRITTEN = {
    "chat": re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\]\s*$""", re.S),
    "ids": re.compile(r"\s*\[\s*\d[\d\s,.]*\]\s*$"),
    "length": re.compile(r"\s*([1-9]\d{0,8})(\.0*)?\s*$"),
}


class Form(NamedTuple):
    kind: str  # "text", "alpaca", "chat", "ids" or "length"
    names: tuple[str, ...]
    extras: tuple[str, ...] = ()  # columns that count too, in the rows that have them

    @property
    def examples_a_row(self) -> int:
        return 2 if self.names[-2:] == PAIR else 1

    def contents(self, row: Row, tokenizer: Any) -> Sequence[Any]:
        """The text or the ids of each example in the row. A preference has two."""
        if self.kind == "length":
            if not (found := _WRITTEN["length"].match(str(row.value(self.names[0])))):
                raise row.bad(self.names[0], "be a number of tokens, from 1 to 999999999")
            return [range(int(found[1]))]
        if self.kind == "ids":
            return [_ids(row, *self.names, *filter(row.has, self.extras))]
        if tokenizer is None:
            raise UsageError("this data is text, so it needs --tokenizer")
        paired = self.examples_a_row == 2
        examples = [(*self.names[:-2], answer) for answer in PAIR] if paired else [self.names]
        return [self._text(row, names, tokenizer) for names in examples]

    def _text(self, row: Row, names: tuple[str, ...], tokenizer: Any) -> str:
        extras = list(filter(row.has, self.extras))
        lists = [x for x in extras if x != "system" and str(row.values[x]).lstrip()[:1] in "[{"]
        prose = "\n\n".join(row.text(name) for name in extras if name not in lists)
        system = [{"role": "system", "content": prose}] * bool(prose)
        history = _history(row) if "history" in lists else []
        tools = row.items("tools") if "tools" in lists else None
        if self.kind == "chat":
            own = _messages(row, names)
            text = _chat(
                row, system * (own[0]["role"] != "system") + history + own, tools, tokenizer
            )
        elif text := "".join(map(row.text, names)) if self.kind == "text" else _alpaca(row, names):
            headings = _HEADINGS if self.kind == "alpaca" else {}
            said = [
                f"{headings.get(x['role'], '')}{x.get('content', '')}" for x in system + history
            ]
            text = "\n\n".join([*(json.dumps(x, default=float) for x in tools or ()), *said, text])
        if not 0 < len(text) <= MOST_CHARACTERS:
            amount = f"over {MOST_CHARACTERS:,} characters" if text else "no text"
            raise row.error(f"there is {amount} in {' or '.join(names)}")
        if half := re.search("[\ud800-\udfff]", text):  # from a bad byte, or from JSON's "\ud83d"
            bad_byte = "\udc80" <= half[0] <= "\udcff"
            raise row.error(NOT_UTF8 if bad_byte else "the text holds half of a surrogate pair")
        return text

    def tokenised(self, batch: list[tuple[Row, Any]], tokenizer: Any) -> Iterator[Any]:
        contents = [content for _, content in batch]
        if self.kind in ("ids", "length") or not batch:
            yield from contents
            return
        bare = self.kind != "chat"  # a chat template adds the special tokens itself
        end = [tokenizer.eos_token_id] if bare and tokenizer.eos_token_id is not None else []
        how = {"add_special_tokens": bare, "return_attention_mask": False, "verbose": False}
        for (row, _), ids in zip(batch, tokenizer(contents, **how)["input_ids"], strict=True):
            if not ids + end:
                raise row.error("the tokenizer makes no token of it")
            yield ids + end


def form_of(rows: list[Row], source: Source) -> Form:
    """The first row gives the columns, and most of the rows say what these hold."""
    if not (names := source.among(rows[0].values)):
        raise rows[0].error(source.missing(rows[0].values))
    first, context = names[0], tuple(x for x in CONTEXT if x not in names)
    kinds = {x: statistics.mode(_kind(row.values.get(x)) for row in rows) for x in names}
    if first in ("messages", "conversations") or "chat" in (kinds[first], kinds.get("chosen")):
        return Form("chat", names, context)
    if names == ("text",) and not isinstance(rows[0].values[first], list):
        return Form("text", names)
    if len(names) == 1 and (first == "input_ids" or kinds[first] == "ids"):
        mask = re.sub("^(ids|token_ids|tokens)$|input_ids", "attention_mask", first)
        return Form("ids", names, (mask,) * (mask != first))
    if source.chosen:
        return Form(kinds[first] if len(names) == 1 else "text", names)
    return Form("alpaca" if first == "instruction" else "text", names, context)


def _kind(cell: Any) -> str:
    if isinstance(cell, list):
        return "ids" if cell and isinstance(cell[0], int) else "chat"
    return next((kind for kind, written in _WRITTEN.items() if written.match(str(cell))), "text")


def _ids(row: Row, name: str, mask_name: str | None = None) -> list[int]:
    ids = row.items(name)
    if set(map(type, ids)) != {int} or min(ids) < 0:
        raise row.bad(name, "hold whole numbers from 0 up")
    if mask_name is None:
        return ids
    mask = row.items(mask_name)
    if len(mask) != len(ids) or not any(mask) or set(map(type, mask)) & {str, list, type(None)}:
        raise row.bad(mask_name, f"hold a number for each of the {len(ids)} ids, not all 0")
    return list(itertools.compress(ids, mask))


def _alpaca(row: Row, names: tuple[str, ...]) -> str:
    given = row.text("input") if row.has("input") or row.values.get("input") == "[]" else ""
    parts = {"Instruction": row.text(names[0]), "Input": given, "Response": row.text(names[-1])}
    return "\n\n".join(f"### {title}:\n{text}" for title, text in parts.items() if text)


def _history(row: Row) -> list[dict[str, Any]]:
    """Messages, or LLaMA-Factory's pairs of a question and its answer."""
    turns = row.items("history")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        return [_message(row, "history", turn) for turn in turns]
    roles = ("user", "assistant")
    return [{"role": a, "content": b} for turn in turns for a, b in zip(roles, turn, strict=True)]


def _messages(row: Row, names: tuple[str, ...]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for name in names:
        value = row.value(name)
        if len(names) > 1 and isinstance(value, str) and _kind(value) != "chat":
            messages.append(
                {"role": "assistant" if name == names[-1] else "user", "content": value}
            )
            continue
        own = [_message(row, name, item) for item in row.items(name)]
        # A preference's answers often repeat the prompt, as whole conversations.
        messages = own if name in PAIR and own[0]["role"] != "assistant" else messages + own
    return messages


def _message(row: Row, name: str, message: Any) -> dict[str, Any]:
    pairs = message.items() if isinstance(message, dict) else ()
    fields = {plain(key): value for key, value in pairs if value is not None}
    if isinstance(fields.get("from"), str) and "value" in fields:
        return {"role": _ROLES.get(fields["from"], fields["from"]), "content": fields["value"]}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise row.bad(name, "hold messages, each with a role and content")
    return fields


def _chat(row: Row, messages: list[Any], tools: Any, tokenizer: Any) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise row.error(
            "it is a chat, but the tokenizer has no chat template; use an instruct model's"
        )
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except Exception as error:  # a template may raise whatever it likes
        raise row.error(f"the chat template refuses it: {first_line(error)}") from error
