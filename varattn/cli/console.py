"""What the commands share: errors, argument types, progress and tables."""

import argparse
import importlib.metadata
import importlib.util
import math
import platform
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch


class UsageError(Exception):
    """Something that the user can put right. It is printed as one line, with no traceback."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def positive_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return value


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def progress(done: int, total: int, what: str) -> None:
    """A counter on stderr: in place on a terminal, and otherwise about ten lines in all."""
    if sys.stderr.isatty():
        line = f"{done}/{total} {what}" if done < total else ""
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
    elif done * 10 // total > (done - 1) * 10 // total:
        print(f"{done}/{total} {what}", file=sys.stderr, flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}: pip install {package}")


def require_room(paths: Iterable[Path], overwrite: bool) -> None:
    """Before the work starts, see that its results can be written and will replace nothing."""
    for path in paths:
        if path.is_dir() or (path.exists() and not overwrite):
            cure = "choose another name" + ", or add --overwrite" * (not path.is_dir())
            raise UsageError(f"{path} exists already; {cure}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise UsageError(f"cannot write in {path.parent}: {error.strerror}") from error


def versions(*packages: str) -> dict[str, str]:
    """Of those that are installed."""
    found: dict[str, str] = {}
    for package in packages:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns under a header row. The first `left` are flush left, the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in ruled
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
            break
    threads = torch.get_num_threads()
    return f"{name} CPU, {threads} thread{'s' * (threads > 1)}"
