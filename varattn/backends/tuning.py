"""Reads tuning records: the backend and tiles that `varattn tune` found fastest on a card.

A record is a JSON file. It belongs to a card's name, the kernels' source and the compilers'
versions, and is used only if all three match. docs/tuning.md describes the format.
"""

import contextlib
import functools
import hashlib
import importlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn import diagnostics
from varattn.backends import cuda, hopper, triton
from varattn.backends.call import UNBOUNDED, Call
from varattn.backends.cuda import cache, placement, sources

FORMAT = 1
SHIPPED = Path(__file__).parent / "records"
KERNELS = ("forward", "dq", "dkv")
TILE_TYPES: dict[str, Any] = {"triton": triton.Tile, "cuda": cuda.Tile, "hopper": hopper.Tile}
Entries = dict[str, dict[str, Any]]  # by class: the backend, each kernel's tile, and the times


class Choice(NamedTuple):
    backend: str
    tiles: tuple[Any, ...] | None = None  # one for each of KERNELS; None for the backend's table

    def as_entry(self) -> dict[str, Any]:
        tiles = zip(KERNELS, self.tiles or (), strict=True)
        return {"backend": self.backend, **{kernel: tile._asdict() for kernel, tile in tiles}}

    @staticmethod
    def from_entry(entry: dict[str, Any]) -> "Choice":
        tile = TILE_TYPES[entry["backend"]]
        return Choice(entry["backend"], tuple(tile(**entry[kernel]) for kernel in KERNELS))


class Unusable(Exception):
    """Says what is wrong with a record."""


def class_of(call: Call, length: str) -> str:
    """Such as "bfloat16, D=128, short, window". Calls of one class get the same choice."""
    size, value_size = call.q.shape[2], call.v.shape[-1]
    features = {
        f"Dv={value_size}": value_size != size,
        length: True,
        "window": call.left != UNBOUNDED,
        "softcap": call.softcap > 0,
        "sinks": call.sinks is not None,
        "forest": call.parents is not None,
        "bidirectional": call.bidirectional is not None,
        "ALiBi": call.slopes is not None,
        "dropout": call.dropout_p > 0,
        "other keys": call.k.shape[:-2] != call.q.shape[:1],  # a cache, or cross-attention
    }
    dtype = str(call.q.dtype).removeprefix("torch.")
    return ", ".join([dtype, f"D={size}", *(name for name, has in features.items() if has)])


def choice_for(call: Call, length: str) -> Choice | None:
    card = card_of(call.q)
    entry = None if card is None else in_force(card).get(class_of(call, length))
    return None if entry is None else Choice.from_entry(entry)


def card_of(x: Tensor) -> str | None:
    return placement.card_name(x) if x.is_cuda or placement.on_nvidia(x) else None


@functools.cache
def in_force(card: str) -> Entries:
    """Read once, so that a process never changes its choice."""
    found = Records.of(card)
    if found.complaint:
        diagnostics.warn(found.complaint)
    return found.shipped | found.own


class Records(NamedTuple):
    """What is on the disk for one card."""

    shipped: Entries
    own: Entries
    complaint: str | None  # why the user's record is not used

    @staticmethod
    def of(card: str) -> "Records":
        shipped: Entries = {}
        with contextlib.suppress(Unusable):  # one for other compilers is no fault of the user's
            shipped = _find(SHIPPED, card)
        try:
            return Records(shipped, _find(own_folder(), card), None)
        except (OSError, RuntimeError):  # there is no home, or none that we may look in
            return Records(shipped, {}, None)
        except Unusable as error:
            return Records(shipped, {}, f"varattn is not using {error}; run `varattn tune` again")


def own_folder() -> Path:
    return cache.folder() / "tuning"


def files_of(folder: Path, card: str) -> list[Path]:
    """Environments with other versions each keep their own record."""
    return sorted(folder.glob(f"{_slug(card)}.*.json"))


def file_name(card: str) -> str:
    return f"{_slug(card)}.{_digest(identity(card))[:8]}.json"


def identity(card: str) -> dict[str, Any]:
    return {"format": FORMAT, "card": card, "kernels": _source_digest(), "compilers": _compilers()}


def encoded(card: str, entries: Entries) -> bytes:
    record = {**identity(card), "classes": dict(sorted(entries.items()))}
    text = json.dumps({**record, "checksum": _digest(record)}, indent=1)
    # One line for each object that holds no other, such as a tile.
    return re.sub(r"{[^{}]*}", lambda x: re.sub(r"\n *", " ", x[0]), text).encode() + b"\n"


def read(path: Path, card: str) -> Entries:
    try:
        record = json.loads(path.read_bytes())
        if record.pop("checksum") != _digest(record):
            raise ValueError("its checksum is wrong")
        for field, ours in identity(card).items():
            if record[field] != ours:
                raise Unusable(
                    f"the tuning record {path}, which was made for the {field} {record[field]!r}, "
                    f"and not {ours!r}"
                )
        for entry in record["classes"].values():
            Choice.from_entry(entry)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Unusable(f"the tuning record {path}, which is damaged ({error})") from error
    return record["classes"]


def _find(folder: Path, card: str) -> Entries:
    """If only other versions' records are there, reading one of them says so."""
    if not (files := files_of(folder, card)):
        return {}
    ours = folder / file_name(card)
    return read(ours if ours in files else files[0], card)


def _slug(card: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", card.lower()).strip("-")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def _source_digest() -> str:
    in_triton = (Path(triton.__file__).parent / "kernels").glob("*.py")
    paths = sources.paths() | {path.name: path for path in in_triton}
    return _digest({name: path.read_text("utf-8") for name, path in paths.items()})


@functools.cache
def _compilers() -> dict[str, str | None]:
    """None for one that is missing."""
    found: dict[str, str | None] = {"triton": None, "nvrtc": None}
    with contextlib.suppress(ImportError, OSError, AttributeError):
        found["triton"] = importlib.import_module("triton").__version__
    with contextlib.suppress(ImportError, OSError, RuntimeError):
        if not torch.version.hip:
            version = importlib.import_module("varattn.backends.cuda.compiler").version()
            found["nvrtc"] = "{}.{}".format(*version)
    return found
