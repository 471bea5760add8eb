"""Environment variables that are read on every call."""

import functools
import os

_encoded = functools.cache(os.environ.encodekey)


def setting(name: str) -> str:
    """The variable's value, or "" if it is not set."""
    # os.environ.get raises and catches twice for a missing name, which takes over a microsecond.
    stored = getattr(os.environ, "_data", None)
    if stored is not None and _encoded(name) not in stored:
        return ""
    return os.environ.get(name, "")
