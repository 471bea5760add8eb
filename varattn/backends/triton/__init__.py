"""The "triton" backend. Triton is imported at the first call, as it may be missing."""

import functools
import importlib
import re
from types import ModuleType

from varattn.backends.call import BackwardPass, Call, ForwardPass, Upstream, past_kernel_limits

_OLDEST = (3, 6)


def why_not(call: Call) -> str | None:
    return past_kernel_limits(call) or _why_not_installed() or _launcher().why_not(call)


def prepare_forward(call: Call) -> ForwardPass:
    return _launcher().prepare_forward(call)


def prepare_backward(call: Call, upstream: Upstream) -> BackwardPass:
    return _launcher().prepare_backward(call, upstream)


@functools.cache
def _why_not_installed() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except (ImportError, OSError, AttributeError) as error:
        return f"Triton does not import ({error}); install the version that your torch asks for"
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < _OLDEST:
        return f"Triton is {version}; install {_OLDEST[0]}.{_OLDEST[1]} or newer"
    return None


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("varattn.backends.triton.launch")
