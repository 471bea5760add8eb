"""Where a test runs: a backend and its device."""

import contextlib
from typing import NamedTuple

import pytest
import torch

BACKENDS = ("triton", "cpu", "torch")
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


class Target(NamedTuple):
    backend: str | None
    device: str = "cpu"

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


@contextlib.contextmanager
def target_named(backend):
    target = Target(backend, "cuda" if HAS_GPU and backend != "cpu" else "cpu")
    if target.interpreted:
        from tests.gpusim.interpreter import interpreted

        with interpreted():
            yield target
    else:
        yield target


@contextlib.contextmanager
def poisoned():
    """Fill every new output and workspace with NaN, so that an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
