"""Training texts: from a JSON Lines file, or made up."""

import json
import random
from pathlib import Path

from varattn.cli.console import UsageError
from varattn.cli.workloads import draw_lengths

_FIELDS = ("prompt", "completion")


def read_texts(path: Path) -> list[str]:
    """Each row's prompt followed by its completion."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not valid UTF-8; save it as UTF-8") from error
    # Not splitlines(): a JSON string may hold U+2028 and its like.
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1)
    texts = [_text_of(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not texts:
        raise UsageError(f"{path} has no examples")
    return texts


def _text_of(line: str, place: str) -> str:
    wanted = 'each line must be one object with the strings "prompt" and "completion"'
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UsageError(f"{place}: not JSON ({cause}); {wanted}") from error
    if not isinstance(row, dict):
        raise UsageError(f"{place}: found a {type(row).__name__}; {wanted}")
    for field in _FIELDS:
        if field not in row:
            raise UsageError(f'{place}: no "{field}" among {list(row)}; {wanted}')
        if not isinstance(row[field], str):
            raise UsageError(f'{place}: "{field}" is {json.dumps(row[field])[:40]}; {wanted}')
    text = "".join(row[field] for field in _FIELDS)
    if not text:
        raise UsageError(f"{place}: the prompt and the completion are both empty")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise UsageError(f"{place}: the text holds half of a surrogate pair, which is no character")
    return text


def built_in_texts(count: int) -> list[str]:
    """Counting exercises whose lengths in bytes are as uneven as P3's are in tokens."""
    rng = random.Random(0)
    texts = []
    for length in draw_lengths("p3", count):
        number, step = rng.randrange(100), rng.choice((1, 2, 5, 10))
        text = f"Count by {step} from {number}:"
        while len(text) < length:
            text += f" {number},"
            number += step
        texts.append(text[:-1] + ".")
    return texts
