"""What the launcher knows of the GPU. All of it comes from Triton's active driver."""

import functools
from typing import Any, NamedTuple

import triton

from varattn import internals
from varattn.backends.gpu import raise_if_out_of_memory

# Why a driver did not start. Triton would run the C compiler again at every call, and word its
# error differently each time.
_failures: dict[Any, str] = {}


class Card(NamedTuple):
    arch: str  # "sm_80", "gfx942"
    is_nvidia: bool
    multiprocessors: int
    driver: Any
    device: Any


def current_card() -> Card:
    driver = triton.runtime.driver.active
    return _describe(driver, driver.get_current_device())


def why_unusable() -> str | None:
    """Why the current GPU cannot run our kernels, with the cure; None if it can."""
    before = internals.triton_driver_if_started()
    if before in _failures:
        return _failures[before]
    try:
        card = current_card()
    except Exception as error:  # Triton raises many kinds, from its compiler's subprocess too
        _failures[before] = _cannot_launch(error)
        return _failures[before]
    return _try_out(card)


@functools.cache
def _describe(driver: Any, device: Any) -> Card:
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(device)
    is_nvidia = target.backend == "cuda"
    arch = f"sm_{target.arch}" if is_nvidia else str(target.arch)
    return Card(arch, is_nvidia, properties["multiprocessor_count"], driver, device)


@functools.cache
def _try_out(card: Card) -> str | None:
    if card.is_nvidia and int(card.arch[3:]) < 80:
        return f"Triton uses no tensor cores on {card.arch}; it needs sm_80 (Ampere) or newer"
    if not isinstance(varattn_probe, triton.JITFunction):
        return "TRITON_INTERPRET is set, and Triton's interpreter gets bfloat16 wrong; unset it"
    try:
        varattn_probe[(1,)](enable_fp_fusion=True)
    except Exception as error:
        return _cannot_launch(error)
    return None


def _cannot_launch(error: Exception) -> str:
    raise_if_out_of_memory(error)
    return (
        f"Triton cannot launch a kernel ({type(error).__name__}: {error}); it needs a GPU with its "
        "driver, a C compiler and Python's headers"
    )


@triton.jit
def varattn_probe() -> None:
    pass
