"""A TMA tensor map: the driver's rules for encoding one, and which bytes a copy through it moves.

The real encoding is secret. The stand-in driver and the emulator share this one.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHUNK = 16  # bytes
SWIZZLES = (0, 32, 64, 128)  # the span in bytes of each CUtensorMapSwizzle
_MOST_AXES = 5
_LAYOUT = struct.Struct("<Q5Q5Q5H3H24x")  # 128 bytes, with the address first


class TensorMap(NamedTuple):
    """The innermost axis comes first."""

    address: int
    element_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes, for every axis but the first
    box: Sequence[int]
    swizzle: int  # its span in bytes, or 0

    def broken_rule(self) -> str | None:
        """What cuTensorMapEncodeTiled's manual forbids in it, if anything."""
        rank = len(self.shape)
        if not (1 <= rank <= _MOST_AXES and rank == len(self.box) == len(self.strides) + 1):
            return "it needs one to five axes"
        row = self.box[0] * self.element_bytes
        rules = {
            "the address must be a multiple of 16": self.address and not self.address % CHUNK,
            "a size must be from 1 to 2^32": all(1 <= n <= 2**32 for n in self.shape),
            "a stride must be a multiple of 16": not any(s % CHUNK for s in self.strides),
            "a stride must be under 2^40": all(0 <= s < 2**40 for s in self.strides),
            "a side of the box must be from 1 to 256": all(1 <= n <= 256 for n in self.box),
            "a row of the box must be a multiple of 16 bytes": not row % CHUNK,
            "a row of the box must fit the swizzle": not self.swizzle or row <= self.swizzle,
        }
        return next((rule for rule, kept in rules.items() if not kept), None)

    def encoded(self) -> bytes:
        axes = (self.shape, self.strides, self.box)
        padded = (x for axis in axes for x in (*axis, *[0] * (_MOST_AXES - len(axis))))
        return _LAYOUT.pack(self.address, *padded, len(self.box), self.element_bytes, self.swizzle)

    @staticmethod
    def decoded(data: bytes) -> "TensorMap":
        address, *axes, rank, element_bytes, swizzle = _LAYOUT.unpack_from(data)
        shape, strides, box = (axes[n * _MOST_AXES :][:rank] for n in range(3))
        return TensorMap(address, element_bytes, shape, strides[:-1], box, swizzle)

    def global_chunks(self, corner: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The address of each 16 bytes of the box at these coordinates, and which are in bounds."""
        strides, per_chunk = (self.element_bytes, *self.strides), CHUNK // self.element_bytes
        if corner[0] % per_chunk or self.shape[0] % per_chunk:
            raise NotImplementedError("a box or a row ends inside 16 bytes")
        start = self.address + sum(x * stride for x, stride in zip(corner, strides, strict=True))
        # Addresses wrap around at 2^64.
        addresses, inside = np.array([start % 2**64], "u8").view("i8"), np.ones(1, bool)
        for axis in reversed(range(len(corner))):
            steps = np.arange(0, self.box[axis], per_chunk if axis == 0 else 1)
            at = corner[axis] + steps
            addresses = np.add.outer(addresses, steps * strides[axis])
            inside = np.logical_and.outer(inside, (at >= 0) & (at < self.shape[axis]))
        return addresses.flatten(), inside.flatten()

    def shared_chunks(self, start: int) -> NDArray[np.int64]:
        """Where those 16 bytes lie in shared memory, for a box that starts at this address."""
        if self.swizzle not in (0, self.box[0] * self.element_bytes):
            raise NotImplementedError("a row of the box is narrower than its swizzle")
        dense = start + np.arange(0, math.prod(self.box) * self.element_bytes, CHUNK)
        return swizzled(dense, self.swizzle) if self.swizzle else dense


def swizzled(addresses: NDArray[np.int64], span: int) -> NDArray[np.int64]:
    """The index of each 16 bytes within its span is XORed with the low bits of address // 128."""
    return addresses ^ addresses // 128 % (span // CHUNK) * CHUNK
