"""Registers varattn with transformers once that has loaded, without importing either.

`import torch` calls `autoload`, through an entry point. So this module stands outside the package,
uses only the standard library, and never raises.
"""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_REGISTRY = "transformers.modeling_utils"  # every model imports it


def autoload() -> None:
    with contextlib.suppress(Exception):
        switch = os.environ.get("VARATTN_AUTOLOAD") or "1"
        if switch == "1":
            _watch()
        elif switch != "0":
            _warn(f"VARATTN_AUTOLOAD is {switch!r}, not 0 or 1, so varattn needs its import")


def install() -> None:
    """Register now if transformers' models are loaded, or else as soon as they are."""
    _watch()
    _FINDER.register_if_ready()


def _watch() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _warn(message: str) -> None:
    with contextlib.suppress(Exception):  # warnings may be set to raise
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class _Finder:
    """Lets the other finders locate a module, and tries to register once that has run.

    The registry's own import may be what imports torch, too late for us to see it. So the models'
    files are watched as well.
    """

    done = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self.done or not (name.startswith("transformers") and ".modeling_" in name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None or (name != _REGISTRY and not _registry_is_ready()):
            return spec
        with contextlib.suppress(AttributeError):  # a loader that cannot be wrapped
            execute = spec.loader.exec_module

            def execute_then_register(module: ModuleType) -> None:
                execute(module)
                self.register_if_ready()

            spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec

    def register_if_ready(self) -> None:
        if self.done or not _registry_is_ready():
            return
        self.done = True
        try:
            importlib.import_module("varattn.hf.register")
        except Exception as error:
            _warn(
                f"varattn could not register with transformers ({error!r}); it needs transformers "
                "5.17 or newer, and to be reinstalled if its folder has moved"
            )


def _registry_is_ready() -> bool:
    return hasattr(sys.modules.get(_REGISTRY), "ALL_ATTENTION_FUNCTIONS")


_FINDER = _Finder()
