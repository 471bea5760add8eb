"""Puts a function of ours around a method of another library's class."""

import functools
from collections.abc import Callable
from typing import Any

from varattn.internals import only_inlined


def around_method(kind: type, name: str, ours: Callable[..., Any]) -> None:
    """Put `ours` in a method's place. It gets their method, and then that method's arguments."""

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, self), name)(*args, **kwargs)  # tracers patch the base class

    only_inlined(inherited)
    theirs = vars(kind).get(name, inherited)

    @functools.wraps(getattr(kind, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs)

    setattr(kind, name, method)
