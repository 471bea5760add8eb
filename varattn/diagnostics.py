"""How varattn speaks to its user: one class of warning, and the logger `varattn`."""

import inspect
import itertools
import logging
import traceback
import warnings

logger = logging.getLogger("varattn")
warned: set[str] = set()
# The packages that lie between a user's line and ours.
_LIBRARIES = ("varattn", "torch", "transformers", "peft", "trl", "accelerate", "contextlib")


class PerformanceWarning(RuntimeWarning):
    """The result is right, but it comes more slowly than you asked for."""

    __module__ = "varattn"


def warn(message: str) -> None:
    """Give a PerformanceWarning that points at the user's line."""
    frames = traceback.walk_stack(inspect.currentframe())
    callers = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = itertools.takewhile(lambda name: name.partition(".")[0] in _LIBRARIES, callers)
    warnings.warn(message, PerformanceWarning, stacklevel=len(list(ours)) + 1)


def warn_once(message: str) -> None:
    """The same, once a process."""
    if message not in warned:
        warned.add(message)
        warn(message)
