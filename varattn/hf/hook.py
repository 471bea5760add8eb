"""Registers varattn with transformers when that is imported, without importing it."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_TARGET = "transformers.modeling_utils"  # defines the registry; every model imports it


def install() -> None:
    """Register now if transformers' models are loaded, or else as soon as they are."""
    if hasattr(sys.modules.get(_TARGET), "ALL_ATTENTION_FUNCTIONS"):
        _register()
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    try:
        importlib.import_module("varattn.hf.attention")  # which registers as it loads
    except Exception as error:  # a failure here must not break the import of transformers
        warnings.warn(
            f"varattn could not register with transformers ({error!r}); it needs 5.17 or newer",
            RuntimeWarning,
            stacklevel=2,
        )


class _Finder:
    """Lets the other finders locate the target, and registers once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _TARGET:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _TARGET:  # some loaders serve many modules
                _register()

        spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec
