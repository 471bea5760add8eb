"""Turns the return codes of NVIDIA's libraries into exceptions."""

from typing import Any, NoReturn

import torch


class CudaError(RuntimeError):
    pass


def checked(library: Any, function: str, *arguments: Any) -> Any:
    """The function's result, or a tuple if it has none or several."""
    code, *results = getattr(library, function)(*arguments)
    if code != 0:
        fail(function, code)
    return results[0] if len(results) == 1 else tuple(results)


def fail(function: str, code: Any) -> NoReturn:
    kind = torch.OutOfMemoryError if code.name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError
    raise kind(f"{function} failed with {code.name}")
