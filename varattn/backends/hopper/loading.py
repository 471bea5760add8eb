"""Compiles and loads the Hopper kernels, through the CUDA backend's compiler and its cache."""

import functools
from typing import Any

from varattn.backends.cuda import compiler
from varattn.backends.cuda.driver import Gpu
from varattn.backends.hopper.variants import ListMaker, Variant

SHARED_BYTES = 227 * 1024  # all that a block may have


def target() -> str:
    """The suffix asks for the instructions that only this architecture has."""
    return f"{compiler.target_for(90)}a"


@functools.cache
def loaded(gpu: Gpu, variant: Variant | ListMaker) -> Any:
    shared_bytes = SHARED_BYTES if isinstance(variant, Variant) else 0
    return gpu.load(compiler.image_of(variant, target()), variant.kernel, shared_bytes)
