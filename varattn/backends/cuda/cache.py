"""Compiled kernels on disk. An entry is a checksum and then the image, and is replaced whole.

Processes that miss together each compile and each write the same bytes, so there is no lock.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from varattn import diagnostics

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned = False


def cached(recipe: bytes, build: Callable[[], bytes]) -> bytes:
    """The image for this recipe. An entry that is missing, unreadable or damaged is built again."""
    name = hashlib.sha256(recipe).hexdigest()
    with contextlib.suppress(OSError, RuntimeError):
        entry = (folder() / name).read_bytes()
        if entry == _sealed(name, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    image = build()
    try:
        _replace(folder() / name, _sealed(name, image))
    except (OSError, RuntimeError) as error:
        _warn_once(error)
    return image


def folder() -> Path:
    """Raises RuntimeError if it needs a home and the user has none."""
    if chosen := os.environ.get("VARATTN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "varattn"


def _sealed(name: str, image: bytes) -> bytes:
    return hashlib.sha256(name.encode() + image).digest() + image


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except PermissionError:
        # Windows will not replace an open file: another process was first, and is reading it.
        if not path.is_file() or path.read_bytes() != content:
            raise
    finally:
        draft.unlink(missing_ok=True)


def _warn_once(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        diagnostics.warn(
            f"varattn cannot store its compiled kernels ({error}), so each process compiles them "
            "again; set VARATTN_CACHE_DIR to a folder that you can write to"
        )
