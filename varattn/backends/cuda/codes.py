"""The one way in which NVIDIA's libraries are called, so that no return code goes unread."""

from typing import Any


class CudaError(RuntimeError):
    pass


def checked(library: Any, function: str, *arguments: Any) -> Any:
    """The function's result, or a tuple if it has none or several."""
    code, *results = getattr(library, function)(*arguments)
    if code != 0:
        raise CudaError(f"{function} failed with {code.name}")
    return results[0] if len(results) == 1 else tuple(results)
