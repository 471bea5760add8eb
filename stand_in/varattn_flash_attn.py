"""Serves varattn/integrations/flash_attn as `flash_attn`, and as flash-attn's metadata.

Python imports this at every start, through the .pth file beside it, so it imports almost nothing.
No file of this distribution has a name of flash-attn's, and the finder steps aside for any other
`flash_attn`. So the real one is never overwritten or hidden, and pip still installs it.
flash-attn 4 has only the folder flash_attn/cute, which the stand-in offers beside its own modules.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from typing import Any

_PACKAGE = "flash_attn"
_FILES = {
    "METADATA": "Metadata-Version: 2.1\nName: flash-attn\nVersion: 2.8.3+varattn\n"
    "Summary: Not flash-attn: varattn's stand-in for it, from varattn-flash-attn\n",
    "top_level.txt": f"{_PACKAGE}\n",
}
_asking: set[int] = set()  # the threads that are in `_folders`


def _lacks(name: str) -> str:
    return f"{name} is not part of varattn's stand-in for flash-attn; it needs the real flash-attn"


def _found_by_others(name: str) -> ModuleSpec | None:
    finders = (x for x in sys.meta_path if x is not _finder and hasattr(x, "find_spec"))
    return next(filter(None, (x.find_spec(name, None) for x in finders)), None)


def _folders() -> list[str]:
    """The stand-in's, then flash-attn 4's. Empty if there is a flash-attn 2, or no varattn."""
    if (thread := get_ident()) in _asking:  # another finder is asking this one in turn
        return []
    _asking.add(thread)
    try:
        other, varattn = _found_by_others(_PACKAGE), _found_by_others("varattn")
    finally:
        _asking.remove(thread)
    if (other and other.origin) or varattn is None or varattn.origin is None:
        return []
    folder = os.path.join(os.path.dirname(varattn.origin), "integrations", _PACKAGE)
    others = other.submodule_search_locations if other else None
    return [folder, *(others or ())] if os.path.isdir(folder) else []


def _explain_missing_names(module: Any) -> None:
    def missing(name: str) -> Any:
        import dis

        # `from x import y` would replace an AttributeError's message with its own.
        caller = sys._getframe(1)
        importing = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
        raise (ImportError if importing else AttributeError)(_lacks(f"{module.__name__}.{name}"))

    module.__getattr__ = missing


class _Finder:
    folders: tuple[str, ...] = ()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _PACKAGE:
            self.folders = tuple(_folders())
            path = [os.path.dirname(x) for x in self.folders[:1]]
        if not self.folders or name.partition(".")[0] != _PACKAGE:
            return None
        if name.startswith(f"{_PACKAGE}.cute") and len(self.folders) > 1:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            # An import gets the reason. `importlib.util.find_spec` only asks, and gets None.
            if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
                raise ModuleNotFoundError(_lacks(name), name=name)
            return None
        if name == _PACKAGE:
            spec.submodule_search_locations = list(self.folders)
        if spec.loader is None:  # a folder with no __init__.py
            return spec
        execute = spec.loader.exec_module

        def execute_and_explain(module: Any) -> None:
            execute(module)
            _explain_missing_names(module)

        spec.loader.exec_module = execute_and_explain
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """pip asks about one folder at a time, and so does not take flash-attn for installed."""
        from importlib.metadata import Distribution
        from pathlib import Path

        name = (getattr(context, "name", None) or _PACKAGE).lower().replace("-", "_")
        everywhere = getattr(context, "path", sys.path) is sys.path
        if name == _PACKAGE and everywhere and (folders := _folders()):
            root = Path(folders[0]).parent

            class StandIn(Distribution):
                def read_text(self, filename: str) -> str | None:
                    return _FILES.get(filename)

                def locate_file(self, path: Any) -> Path:
                    return root / path

            yield StandIn()


_finder = _Finder()
sys.meta_path.insert(0, _finder)
