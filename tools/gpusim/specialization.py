"""Checks a launch against what its kernel was compiled to assume.

The launcher compiles for example arguments and then skips Triton's own look at the real ones. A
wrong assumption would read the wrong memory on a GPU, so the stand-in driver raises.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tools.gpusim.memory import Footprint

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
Path = tuple[int, ...]


def flattened(kind: Any, value: Any, path: Path = ()) -> Iterator[tuple[Path, str, Any]]:
    """Each argument inside nested tuples: its indices, its type in the signature, and its value."""
    if isinstance(kind, tuple):
        for i, (inner_kind, inner) in enumerate(zip(kind, value, strict=True)):
            yield from flattened(inner_kind, inner, (*path, i))
    else:
        yield path, kind, value


def check(source: Any, arguments: Sequence[Any]) -> None:
    for path, kind, value in flattened(tuple(source.signature.values()), arguments):
        promises = dict(source.attrs.get(path, ()))
        if kind == "constexpr":
            kept = not torch.is_tensor(value) and value == source.constants[path]
        elif kind.startswith("*"):
            kept = torch.is_tensor(value) and _pointer_keeps(value, kind, promises)
        elif kind.startswith("tensordesc"):
            kept = torch.is_tensor(value.base)
        elif kind.startswith("fp"):
            kept = isinstance(value, float)
        else:
            fits = isinstance(value, int) and value.bit_length() <= int(kind[1:]) - (kind[0] == "i")
            kept = fits and value % promises.get("tt.divisibility", 1) == 0
        if not kept:
            name = list(source.signature)[path[0]]
            raise ValueError(f"{name}{list(path[1:])} is not the {kind} {promises} compiled for")


def _pointer_keeps(tensor: torch.Tensor, kind: str, promises: dict[str, int]) -> bool:
    footprint = Footprint(tensor)
    in_range = "tt.pointer_range" not in promises or footprint.stop - footprint.start < 2**31
    aligned = footprint.start % promises.get("tt.divisibility", 1) == 0
    return _POINTERS.get(tensor.dtype, kind) == kind and aligned and in_range
