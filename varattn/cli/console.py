"""What the commands share: errors, argument types, progress and tables."""

import argparse
import importlib.metadata
import math
import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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


def cause_of(error: BaseException) -> str:
    return getattr(error, "strerror", None) or first_line(error)


def progress(done: int, total: int, what: str) -> None:
    """A counter on stderr: in place on a terminal, and otherwise about ten lines in all."""
    if sys.stderr.isatty():
        line = f"{done}/{total} {what}" if done < total else ""
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
    elif done * 10 // total > (done - 1) * 10 // total:
        print(f"{done}/{total} {what}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """With an escape for each character that a terminal would obey, or that has no bytes."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def listed(names: Iterable[object]) -> list[str]:
    """The first few of a user's names, each cut to fit a line."""
    texts = [x if len(x) <= 30 else f"{x[:27]}..." for x in map(str, names)]
    return texts if len(texts) <= 12 else [*texts[:12], "..."]


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def require(module: str, purpose: str) -> Any:
    """Import a module that varattn does not install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(f"{purpose} needs {package}: pip install {package}") from error


def versions(*packages: str) -> dict[str, str]:
    """Of those that are installed."""
    found: dict[str, str] = {}
    for package in packages:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def markdown_text(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", printable(text))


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


def usual_half_type() -> str:
    """The 16-bit type that people train in on this GPU."""
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def memory_of(device: torch.device) -> float:
    """In bytes; infinite where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hasattr(os, "sysconf")
        else math.inf
    )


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
