"""Importing this makes the checkout's `tests` importable, but hides no installed varattn.

Some frameworks install a package of that name themselves.
"""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
_spec = importlib.util.spec_from_file_location("tests", ROOT / "tests" / "__init__.py")
sys.modules["tests"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["tests"])
