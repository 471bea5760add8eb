"""The integration's one fork between eager and traced code."""

from typing import Any

from varattn import tracing
from varattn.hf import eager, traced


def mode() -> Any:
    """The module `eager` or `traced`. They have the same functions."""
    return tracing.choose(eager, traced)
