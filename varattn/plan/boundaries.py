"""Keeps a plan's boundaries checked, where they may be read."""

from torch import Tensor

from varattn.backends.boundaries import Sequences
from varattn.backends.call import Batch, Call


class CheckedBoundaries:
    """Checks the boundaries once, and again only if they have been edited in place.

    It compares their bytes, because a tensor's version counter misses an edit through NumPy.
    """

    def __init__(self, batch: Batch) -> None:
        cu_k = None if batch.cu_k is batch.cu_q else batch.cu_k
        tensors = (batch.cu_q, cu_k, batch.used_q, batch.used_k, batch.parents, batch.block_table)
        self._tensors = [x for x in tensors if x is not None]
        self._sequences, self._contents = Sequences(batch), self._read()

    def checked(self, call: Call, inputs: tuple[Tensor | None, ...]) -> Call:
        """The call, with a copy of the boundaries for the backward if `inputs` will need one."""
        contents = self._read()
        if contents != self._contents:
            self._sequences, self._contents = Sequences(call), contents
        self._sequences.require_within(call)
        has_a_backward = any(x is not None and x.requires_grad for x in inputs)
        return call.with_indices(Tensor.clone) if has_a_backward else call

    def _read(self) -> list[bytes]:
        return [x.cpu().numpy().tobytes() for x in self._tensors]
