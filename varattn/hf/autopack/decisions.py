"""What autopack may decide for a call."""

import dataclasses
from typing import Any, NamedTuple

from varattn.backends.forest import Indices
from varattn.hf.autopack.layout import Layout
from varattn.hf.forward.call import Call
from varattn.hf.masks.mask import PackedRow
from varattn.hf.mixers.rows import Rows
from varattn.hf.models import Head
from varattn.hf.rows import Marks


class Padded(NamedTuple):
    cause: str | None = None  # None if packing would save nothing


class Packing(NamedTuple):
    backbone: Any
    layout: Layout
    tokens: Indices  # (B, T): the packed token whose results each slot gets, or -1
    row: PackedRow | None  # None if the backbone runs padded, and only its layers are packed
    rows: Rows | None  # for its mixers
    may_cache: bool  # the padded pass would keep a cache, if the call or the config asks
    plain_embedding: bool  # if not, that runs on the padded ids
    scored: Marks  # (B, T): the slots that predict a label
    columns: Any  # those that get logits
    # The slots that the head runs on, if the backbone is to hand it only those, as one row.
    head_slots: Indices | None = None


class Readers(NamedTuple):
    """What reads a backbone's output."""

    head: Head
    sides: list[str]  # on which it reads the slots of pads


@dataclasses.dataclass
class Later:
    """The model merges in images or sound, or has a decoder too. Its text models decide."""

    call: Call
    readers: Readers
    cause: str  # for when none of them is of a known type
    decided: list[tuple[int, Packing | Padded]] = dataclasses.field(default_factory=list)  # slots
    for_the_head: Packing | None = None
