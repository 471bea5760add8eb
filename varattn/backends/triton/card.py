"""What the launcher knows of the GPU. All of it comes from Triton's active driver."""

import functools
from typing import Any, NamedTuple

import triton

# Triton would run the C compiler again at every call, and word its error differently each time.
_failures: dict[Any, str] = {}


class Card(NamedTuple):
    arch: str  # "sm_80", "gfx942"
    shared_memory: int  # bytes a block
    multiprocessors: int


def current_card() -> Card:
    driver = triton.runtime.driver.active
    return _describe(driver, driver.get_current_device())


def why_unusable() -> str | None:
    """Why the current GPU cannot run our kernels, with the cure; None if it can."""
    config = triton.runtime.driver
    before = config._active
    if before in _failures:
        return _failures[before]
    try:
        driver = config.active
        return _try_out(driver, driver.get_current_device())
    except Exception as error:  # Triton raises many kinds, from its compiler's subprocess too
        _failures[before] = _cannot_launch(error)
        return _failures[before]


@functools.cache
def _describe(driver: Any, device: Any) -> Card:
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(device)
    arch = f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
    return Card(arch, properties["max_shared_mem"], properties["multiprocessor_count"])


@functools.cache
def _try_out(driver: Any, device: Any) -> str | None:
    arch = _describe(driver, device).arch
    if arch.startswith("sm_") and int(arch[3:]) < 80:
        return f"Triton uses no tensor cores on {arch}; it needs sm_80 (Ampere) or newer"
    try:
        varattn_probe[(1,)](enable_fp_fusion=True)
    except Exception as error:
        return _cannot_launch(error)
    return None


def _cannot_launch(error: Exception) -> str:
    return (
        f"Triton cannot launch a kernel ({type(error).__name__}: {error}); it needs a GPU with its "
        "driver, a C compiler and Python's headers"
    )


@triton.jit
def varattn_probe() -> None:
    pass
