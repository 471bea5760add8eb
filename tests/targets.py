"""Where a test runs: a backend and its device."""

import contextlib
import dataclasses
from typing import NamedTuple

import pytest
import torch

from varattn.backends import late_errors
from varattn.backends.hopper.variants import HEAD_SIZES, MAX_GROUP

BACKENDS = ("triton", "cuda", "hopper", "cpu", "torch")
TARGETS = (*BACKENDS, "cuda-turing")  # the CUDA kernel has other code for sm_75
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# "hopper" refuses dropout and caches, which its own tests show.
with_dropout = with_caches = pytest.mark.parametrize(
    "target", [name for name in TARGETS if name != "hopper"], indirect=True
)


class Target(NamedTuple):
    backend: str | None
    device: str = "cpu"
    turing: bool = False
    stand_in: object = None  # the CUDA driver, where there is no GPU

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def dtype(self, wanted=torch.float32):
        """The nearest that this target has."""
        lacking = wanted == torch.float32 or (self.turing and wanted == torch.bfloat16)
        return torch.float16 if self.backend in ("cuda", "hopper") and lacking else wanted

    def size(self, wanted):
        """The nearest head size that this target has."""
        if self.backend == "hopper":
            return next((x for x in HEAD_SIZES if x >= wanted), max(HEAD_SIZES))
        return min(wanted, 256) if self.backend == "cuda" else wanted

    def fitted(self, case):
        """The nearest case that this target runs."""
        case = dataclasses.replace(case, size=self.size(case.size), dtype=self.dtype(case.dtype))
        if self.backend != "hopper":
            value_size = case.value_size and self.size(case.value_size)
            return dataclasses.replace(case, value_size=value_size)
        heads, kv_heads = case.heads
        return dataclasses.replace(
            case,
            value_size=None,
            heads=(min(heads, MAX_GROUP * kv_heads), kv_heads),
            alibi=None,
            options={name: x for name, x in case.options.items() if name != "dropout_p"},
        )


@contextlib.contextmanager
def target_named(name, long=False):
    """With no GPU, Triton is interpreted, or for `long` work compiled and emulated."""
    backend, _, turing = name.partition("-")
    if backend == "triton" and HAS_GPU and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU from Ampere on")
    target = Target(backend, "cuda" if HAS_GPU and backend != "cpu" else "cpu", bool(turing))
    if target.interpreted:
        from tools.gpusim import driver, emulator, interpreter

        with (
            driver.active(emulator.EmulatingDriver("sm_80")) if long else interpreter.interpreted()
        ):
            yield target
    elif backend in ("cuda", "hopper"):
        with (_cuda_ready if backend == "cuda" else _hopper_ready)(target) as ready:
            yield ready
    else:
        yield target


@contextlib.contextmanager
def _cuda_ready(target):
    from tools.gpusim.cuda_driver import CudaDriver, as_ptx, attached

    if not HAS_GPU:
        with attached(CudaDriver("sm_75" if target.turing else "sm_80")) as stand_in:
            yield target._replace(stand_in=stand_in)
    elif torch.version.hip or torch.cuda.get_device_capability() < (7, 5):
        pytest.skip("needs an NVIDIA GPU from Turing on")
    elif torch.cuda.get_device_capability() == (7, 5):
        yield target._replace(turing=True)
    else:
        with as_ptx(75) if target.turing else contextlib.nullcontext():
            yield target


@contextlib.contextmanager
def _hopper_ready(target):
    from tools.gpusim.cuda_driver import CudaDriver, attached

    if not HAS_GPU:  # with few multiprocessors, a block takes several items
        with attached(CudaDriver("sm_90", multiprocessors=5)) as stand_in:
            yield target._replace(stand_in=stand_in)
    elif torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    else:
        yield target


def late_error():
    """The message that the next call would raise, if any. It is then forgotten."""
    for device, mailbox in late_errors._mailboxes.items():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        try:
            mailbox.look()
        except ValueError as error:
            return str(error)
    return None


@contextlib.contextmanager
def one_process():
    """A device mesh of this process alone."""
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    finally:
        distributed.destroy_process_group()
