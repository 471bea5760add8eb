"""Which addresses a kernel may touch: the elements of its tensor arguments, and nothing between."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Addresses = NDArray[Any]


def leaves(value: Any) -> Iterator[Any]:
    """The values inside nested tuples, in order."""
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


class Footprint:
    """One tensor's bytes. A gap between its rows or heads is outside it."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        dims = [(s * size, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True)]
        self.dims = sorted(((s, n) for s, n in dims if s and n > 1), reverse=True)
        self.run = size  # bytes that lie together
        while self.dims and self.dims[-1][0] == self.run:
            self.run *= self.dims.pop()[1]
        self.tensor, self.start = tensor, tensor.data_ptr()  # a captured graph keeps it alive
        self.stop = self.start + sum(s * (n - 1) for s, n in self.dims) + self.run

    @functools.cached_property
    def bytes(self) -> NDArray[np.uint8]:
        memory = (ctypes.c_ubyte * (self.stop - self.start)).from_address(self.start)
        return np.frombuffer(memoryview(memory), np.uint8)

    def holds(self, addresses: Addresses, width: int) -> NDArray[np.bool_]:
        offsets = addresses - self.start
        for stride, count in self.dims:
            offsets = offsets - np.minimum(offsets // stride, count - 1) * stride
        return (addresses >= self.start) & (offsets + width <= self.run)


class Bounds:
    """One access may touch only one tensor, but for a load from the pair `read_together`."""

    def __init__(self, arguments: Sequence[Any], read_together: Sequence[Tensor] = ()) -> None:
        tensors = [x for x in leaves(arguments) if isinstance(x, Tensor) and x.numel()]
        self.footprints = [Footprint(x) for x in tensors]
        self.together = sorted(map(Footprint, read_together), key=lambda x: x.start)

    @staticmethod
    def of_triton_kernel(arguments: dict[str, Any]) -> "Bounds":
        """The dK/dV kernel's `load_stats` reads `stats` and `deltas` in one load."""
        together = [arguments["stats"], arguments["deltas"]] if "dk_rows" in arguments else []
        # A tensor descriptor keeps its tensor as `base`.
        return Bounds([getattr(x, "base", x) for x in arguments.values()], together)

    def by_tensor(self, addresses: Addresses) -> list[Any]:
        """Indices of a load's addresses: all at once, or a group for each of `read_together`."""
        if self.together and addresses.size:
            first, second = self.together
            low, high = int(addresses.min()), int(addresses.max())
            if first.start <= low < first.stop and second.start <= high < second.stop:
                return [addresses < second.start, addresses >= second.start]
        return [slice(None)]

    def check(self, addresses: Addresses, width: int, kind: str) -> Footprint | None:
        """The footprint that holds `width` bytes at every address. Raises if none does."""
        if not addresses.size:
            return None
        addresses = addresses.astype(np.int64)
        low, high = int(addresses.min()), int(addresses.max()) + width
        for footprint in self.footprints:
            within = footprint.start <= low and high <= footprint.stop
            if within and (not footprint.dims or footprint.holds(addresses, width).all()):
                return footprint
        raise IndexError(f"out-of-bounds {kind} of {width} bytes, within {low:#x} to {high:#x}")
