"""Compiles the sources in csrc/cuda with NVRTC, which needs no toolkit and no GPU."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from cuda.bindings import nvrtc

from varattn.backends.cuda.cache import cached
from varattn.backends.cuda.codes import CudaError, checked
from varattn.backends.cuda.sources import paths

_PROBE = b'extern "C" __global__ void probe() {}'


class Variant(Protocol):
    @property
    def source(self) -> str:
        """The kernel's file, within csrc/cuda."""

    @property
    def macros(self) -> Sequence[str]: ...


def target_for(arch: int) -> str:
    """Machine code if NVRTC knows the card, and otherwise PTX for the driver to finish."""
    known = _ask("nvrtcGetSupportedArchs")
    if arch in known:
        return f"sm_{arch}"
    return f"compute_{max((x for x in known if x < arch), default=arch)}"


def image_of(variant: Variant, target: str) -> bytes:
    """What the driver loads, from the disk cache if it is there."""
    files, name = sources(), variant.source.encode()
    folders = (b"", name.partition(b"/")[0])
    headers = {
        other: text
        for other, text in files.items()
        if not other.endswith(b".cu") and other.rpartition(b"/")[0] in folders
    }
    job = (name, files[name], headers, target, variant.macros)
    return cached(repr((version(), job)).encode(), lambda: _compile(*job))


def probe_image(target: str) -> bytes:
    """An empty kernel, `probe`, with which to see that the driver takes what NVRTC makes."""
    return _compile(b"probe.cu", _PROBE, {}, target, [])


def version() -> tuple[int, int]:
    return _ask("nvrtcVersion")


@functools.cache
def sources() -> dict[bytes, bytes]:
    """By the name that includes them."""
    if not (found := paths()):
        raise CudaError("varattn's CUDA sources are missing; reinstall varattn")
    return {name.encode(): path.read_bytes() for name, path in found.items()}


def _compile(
    name: bytes, text: bytes, headers: dict[bytes, bytes], target: str, macros: Sequence[str]
) -> bytes:
    options = [x.encode() for x in (f"--gpu-architecture={target}", "--std=c++17", *macros)]
    program = _ask("nvrtcCreateProgram", text, name, len(headers), [*headers.values()], [*headers])
    try:
        try:
            _ask("nvrtcCompileProgram", program, len(options), options)
        except CudaError as error:
            log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise CudaError(f"{error} on {name.decode()} for {target}: {log}") from None
        return _fetch("CUBIN" if target.startswith("sm_") else "PTX", program)
    finally:
        _ask("nvrtcDestroyProgram", program)


def _fetch(what: str, program: Any) -> bytes:
    room = bytearray(_ask(f"nvrtcGet{what}Size", program))
    _ask(f"nvrtcGet{what}", program, room)
    return bytes(room)


def _ask(function: str, *arguments: Any) -> Any:
    return checked(nvrtc, function, *arguments)
