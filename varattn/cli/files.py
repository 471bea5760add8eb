"""Reads users' text, and writes reports so that a failure loses nothing."""

import contextlib
import importlib
import io
import os
import shutil
import tempfile
import textwrap
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from varattn.cli.console import UsageError, cause_of, listed, printable, require

MOST_CHARACTERS = 4_000_000  # in one line, or one cell of a table
NOT_UTF8 = "not valid UTF-8; save the file as UTF-8"
# Each is imported when it is needed, as Python may have been built without it.
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
# The first bytes of files that people take for text.
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a ZIP archive; save it as CSV, or end its name in .zip",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a compressed Parquet file; extract it",
    b"ARROW1": "a compressed Arrow file; extract it",
    b"\x1f\x8b": "compressed with gzip; end its name in .gz",
    b"\xfd7zXZ": "compressed with xz; end its name in .xz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; decompress it",
    b"7z\xbc\xaf": "a 7-Zip archive; extract it",
    b"SQLite format 3": "an SQLite database; export its table as CSV",
    b"\x93NUMPY": "a NumPy array; save the rows as JSON Lines",
    b"\x80": "a pickle; save the rows as JSON Lines",
}


def _member_of(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not x.endswith("/") and "__MACOSX" not in x]
    if len(names) != 1:
        raise UsageError(f"{path} is a ZIP archive of {listed(names)}; extract the one to read")
    return names[0]


def _opened(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:  # the member keeps the file open
            return archive.open(_member_of(path))
    return importlib.import_module(COMPRESSED.get(suffix, "io")).open(path, "rb")


def inner_suffix(path: Path) -> str:
    """The suffix of what a file holds, once it is unpacked."""
    outer = path.suffix.lower()
    name = _member_of(path) if outer == ".zip" else path.stem if outer in COMPRESSED else path.name
    return Path(name).suffix.lower()


def lines_of(path: Path) -> Iterator[str]:
    """Lines with their own endings. Only a JSON array's may pass the limit; it comes in pieces."""
    first = ""  # the file's first character that is not white space
    for number, line in enumerate(_pieces(path), start=1):
        line = line.removeprefix("\ufeff")  # files that were joined may each bring this mark
        first = first or line.lstrip()[:1]
        if len(line) > MOST_CHARACTERS and first != "[":
            raise UsageError(
                f"{path}, line {number}: it has over {MOST_CHARACTERS:,} characters; split the "
                "row, or if it is a whole table, save that as JSON Lines"
            )
        if number == 1 and "\0" in line[:4]:
            raise UsageError(f"{path}, line 1: {NOT_UTF8}")
        yield line


def _pieces(path: Path) -> Iterator[str]:
    """Bytes that are not UTF-8 become lone surrogates, so that the row that uses them is named."""
    # It reads UTF-8, or the UTF-16 that a byte-order mark announces.
    webencodings = require("webencodings", "reading a text file")
    with _opened(path) as file:
        for signature, what in _NOT_TEXT.items():
            if file.peek(32).startswith(signature):
                raise UsageError(f"{path} is {what}")
        blocks, rest = iter(lambda: file.read(2**16), b""), ""
        for text in webencodings.iter_decode(blocks, "utf-8", "surrogateescape")[0]:
            *lines, rest = io.StringIO(rest + text, newline="").readlines() or [""]
            yield from lines
            if len(rest) > MOST_CHARACTERS:
                end = rest.rfind(",", MOST_CHARACTERS) + 1 or len(rest)  # between values, if it can
                yield rest[:end]
                rest = rest[end:]
        yield from filter(None, [rest])


def require_room(paths: Iterable[Path], overwrite: bool) -> None:
    """Before the work starts, see that its results can be written and will replace nothing."""
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            if path.is_dir() or (path.exists() and not overwrite):
                cure = "choose another name" + ", or add --overwrite" * (not path.is_dir())
                raise UsageError(f"{path} exists already; {cure}")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {cause_of(error)}") from error


def write_all(contents: dict[Path, bytes]) -> None:
    """Write files of one folder. Until all are whole on the disk, none replaces an earlier one."""
    folder = next(iter(contents)).parent
    try:
        with tempfile.TemporaryDirectory(prefix=".varattn-", dir=folder) as staging:
            for path, content in contents.items():
                with Path(staging, path.name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())  # some file systems report a full disk only now
            for path in contents:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, Path(staging, path.name))
                Path(staging, path.name).replace(path)
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {cause_of(error)}") from error


def image_of(figure: Any, kind: str = "png") -> bytes:
    """A matplotlib figure as a file's bytes. Its titles stay text, whatever signs they hold."""
    for axes in figure.axes:
        points = axes.get_position().width * figure.get_figwidth() * 72
        letters = int(points / (0.65 * axes.title.get_fontsize()))  # a capital's usual width
        lines = (printable(x) for x in axes.get_title().split("\n"))
        text = "\n".join(textwrap.fill(x, letters, max_lines=4, placeholder="...") for x in lines)
        axes.title.set(text=text, parse_math=False, usetex=False)
    figure.savefig(image := io.BytesIO(), format=kind, dpi=110)
    return image.getvalue()
