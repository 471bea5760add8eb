"""Which addresses a kernel may touch: the elements of its tensor arguments, and nothing between."""

import ctypes
import functools

import numpy as np
import torch


def leaves(value):
    """The values inside nested tuples, in order."""
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


class Footprint:
    """One tensor's bytes. A gap between its rows or heads is outside it."""

    def __init__(self, tensor):
        size = tensor.element_size()
        dims = [(s * size, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True)]
        self.dims = sorted(((s, n) for s, n in dims if s and n > 1), reverse=True)
        self.run = size  # bytes that lie together
        while self.dims and self.dims[-1][0] == self.run:
            self.run *= self.dims.pop()[1]
        self.tensor, self.start = tensor, tensor.data_ptr()  # a captured graph keeps it alive
        self.stop = self.start + sum(s * (n - 1) for s, n in self.dims) + self.run

    @functools.cached_property
    def bytes(self):
        return np.frombuffer(
            (ctypes.c_ubyte * (self.stop - self.start)).from_address(self.start), "u1"
        )

    def holds(self, addresses, width):
        offsets = addresses - self.start
        for stride, count in self.dims:
            offsets = offsets - np.minimum(offsets // stride, count - 1) * stride
        return (addresses >= self.start) & (offsets + width <= self.run)


class Bounds:
    def __init__(self, arguments):
        tensors = [x for x in leaves(arguments) if isinstance(x, torch.Tensor) and x.numel()]
        self.footprints = [Footprint(x) for x in tensors]

    def by_tensor(self, addresses):
        """Indices of the addresses: all at once, or in two groups if they lie in two tensors.

        `load_stats` reads two at once. A gap must part the groups, so that an overrun of one
        tensor into its neighbour stays one group, and is caught.
        """
        if not addresses.size:
            return [slice(None)]
        low, high = int(addresses.min()), int(addresses.max())
        stop = max((x.stop for x in self.footprints if x.start <= low < x.stop), default=None)
        if stop is None or high < stop or (addresses == stop).any():
            return [slice(None)]
        return [addresses < stop, addresses >= stop]

    def check(self, addresses, width, kind):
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
