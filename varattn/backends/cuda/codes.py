"""The one way in which NVIDIA's libraries are called, so that no return code goes unread."""

from typing import Any

import torch


class CudaError(RuntimeError):
    pass


def checked(library: Any, function: str, *arguments: Any) -> Any:
    """The function's result, or a tuple if it has none or several."""
    code, *results = getattr(library, function)(*arguments)
    if code != 0:
        kind = torch.OutOfMemoryError if code.name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError
        raise kind(f"{function} failed with {code.name}")
    return results[0] if len(results) == 1 else tuple(results)
