"""Registers varattn with transformers once that has loaded, without importing either.

`import torch` calls `autoload`, through an entry point. So this module stands outside the package,
uses only the standard library, and never raises.
"""

import contextlib
import importlib
import importlib.abc
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any


def autoload() -> None:
    with contextlib.suppress(Exception):
        switch = os.environ.get("VARATTN_AUTOLOAD") or "1"
        if switch == "1":
            _TRANSFORMERS.start()
            _SERVER.start()
        elif switch != "0":
            _warn(f"VARATTN_AUTOLOAD is {switch!r}, not 0 or 1, so varattn needs its import")


def install() -> None:
    """Register with each library now if it is loaded, or else as soon as it is."""
    for registration in (_TRANSFORMERS, _SERVER, _FLOP_COUNTER):
        registration.start()
        registration.run_if_ready()


def when_loaded(theirs: str, last_name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module `theirs`: now if it is loaded, or else as soon as it is."""
    registration = _Registration(theirs, last_name, action)
    registration.start()
    registration.run_if_ready()


def _warn(message: str) -> None:
    with contextlib.suppress(Exception):  # warnings may be set to raise
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class _Registration(importlib.abc.MetaPathFinder):
    """Calls `action` once the module `theirs` has loaded and defines `last_name`.

    It finds no module and calls no other finder, so it cannot clash with one. It is a finder only
    to learn that an import has begun. Python ends an import by setting the module as an attribute
    of its package, and that is what it waits for. This also works for an import that is already
    under way, as transformers' is when that is what imports torch.
    """

    def __init__(self, theirs: str, last_name: str, action: Callable[[ModuleType], object]) -> None:
        self.theirs, self.last_name, self.action = theirs, last_name, action
        self.done = False
        self.watched: dict[ModuleType, type] = {}  # each package with its own class

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self.find_spec("")

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        if not self.done and (fullname == self.theirs or self.theirs in sys.modules):
            # transformers replaces its package while it loads, so look it up each time.
            package = sys.modules.get(self.theirs.rpartition(".")[0])
            if isinstance(package, ModuleType) and package not in self.watched:
                self._watch(package)

    def _watch(self, package: ModuleType) -> None:
        own_class: Any = type(package)

        def set_then_run(module: ModuleType, name: str, value: Any) -> None:
            own_class.__setattr__(module, name, value)
            self.run_if_ready()

        self.watched[package] = own_class
        package.__class__ = type(own_class.__name__, (own_class,), {"__setattr__": set_then_run})

    def run_if_ready(self) -> None:
        if self.done or not hasattr(sys.modules.get(self.theirs), self.last_name):
            return
        self.done = True
        for package, own_class in self.watched.items():
            package.__class__ = own_class
        self.action(sys.modules[self.theirs])


def _importing(ours: str, needs: str) -> Callable[[ModuleType], None]:
    def action(theirs: ModuleType) -> None:
        try:
            importlib.import_module(ours)
        except Exception as error:
            _warn(
                f"varattn could not register with {theirs.__name__} ({error!r}); it needs "
                f"{needs}, and to be reinstalled if its folder has moved"
            )

    return action


_register = _importing("varattn.hf.register", "transformers 5.6 or newer")
# Every model imports this module. `transformers serve` checks our name before it imports any model.
_TRANSFORMERS = _Registration("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS", _register)
_SERVER = _Registration("transformers.cli.serving.model_manager", "ModelManager", _register)
# Importing this one at once would import Triton.
_FLOP_COUNTER = _Registration(
    "torch.utils.flop_counter",
    "FlopCounterMode",
    _importing("varattn.flops", "torch 2.11 or newer"),
)
