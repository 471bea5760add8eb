"""A libcuda.so.1 whose functions are a stand-in driver's, with the C signatures of cuda.h."""

import ctypes
import re
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path
from typing import Any

import triton

from tools.gpusim.cuda_driver import CudaDriver

_SOURCE = """
void* (*look_up)(const char*);
int cuGetProcAddress_v2(const char* name, void** found, int version, long flags, void* status) {
  *found = look_up ? look_up(name) : 0;
  return 0;
}

/* Triton's launcher links to the driver's functions by name. */
void (*on_launch)(void* configuration, void* function, void** parameters);
int cuLaunchKernelEx(void* configuration, void* function, void** parameters, void** extra) {
  on_launch(configuration, function, parameters);
  return 0;
}
int cuCtxGetCurrent(void** context) { *context = (void*)1; return 0; }
int cuPointerGetAttribute(void** found, int which, void* address) { *found = address; return 0; }
"""
_UNSUPPORTED = 801  # CUDA_ERROR_NOT_SUPPORTED
# What each function writes through its first argument, if anything, and what it takes after that.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (None, c_uint),
    "cuDeviceGet": (c_int, c_int),
    "cuDeviceGetAttribute": (c_int, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxPushCurrent": (None, c_void_p),
    "cuCtxPopCurrent": (c_void_p,),
    "cuThreadExchangeStreamCaptureMode": (c_int,),
    "cuModuleLoadData": (c_void_p, c_char_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuLaunchKernel": (None, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuFuncSetAttribute": (None, c_void_p, c_int, c_int),
}
_kept: list[Any] = []


def build(folder: Path) -> Path:
    """Preload it, so that it hides a real driver."""
    path = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", str(path), "-xc", "-"]
    unused = (f"int {name}() {{ return {_UNSUPPORTED}; }}\n" for name in _linked_by_triton())
    subprocess.run(command, input=_SOURCE + "".join(unused), text=True, check=True)
    return path


def _linked_by_triton() -> set[str]:
    """The other driver functions in Triton's C code. They must exist, but a launch calls none."""
    folder = Path(triton.__file__).parent / "backends" / "nvidia"
    text = "".join((folder / name).read_text() for name in ("driver.c", "driver.py"))
    names = set(re.findall(r"\bcu[A-Z]\w+", text))
    return (names | {f"{name}_v2" for name in names}) - set(re.findall(r"cu[A-Z]\w+", _SOURCE))


def serve(stand_in: CudaDriver, path: str) -> None:
    functions = {name.encode(): _in_c(stand_in, name) for name in _SIGNATURES}
    functions |= _with_odd_results(stand_in)
    look_up = ctypes.CFUNCTYPE(c_void_p, c_char_p)(lambda name: _address(functions.get(name)))
    c_void_p.in_dll(ctypes.CDLL(path), "look_up").value = _address(look_up)
    _kept.append(look_up)


def _in_c(stand_in: CudaDriver, name: str) -> Any:
    method, (result, *arguments) = getattr(stand_in, name), _SIGNATURES[name]
    if result is None:
        return ctypes.CFUNCTYPE(c_int, *arguments)(lambda *values: int(method(*values)[0]))

    def function(written: Any, *values: Any) -> int:
        code, value = method(written[0]) if "Exchange" in name else method(*values)
        written[0] = int(value or 0)
        return int(code)

    return ctypes.CFUNCTYPE(c_int, POINTER(result), *arguments)(function)


def _with_odd_results(stand_in: CudaDriver) -> dict[bytes, Any]:
    """The functions whose results are not one number that is written through the first argument."""
    longs, ints = POINTER(ctypes.c_uint64), POINTER(c_uint)

    @ctypes.CFUNCTYPE(c_int, c_void_p, ints, longs)
    def capture_info(stream: int, status: Any, number: Any) -> int:
        code, status[0], number[0] = map(int, stand_in.cuStreamGetCaptureInfo(stream))
        return code

    @ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int, ctypes.c_uint64, ints)
    def address_of(name: bytes, found: Any, version: int, flags: int, status: Any) -> int:
        code, found[0], status[0] = stand_in.cuGetProcAddress(name, version, flags)
        return int(code)

    return {b"cuStreamGetCaptureInfo": capture_info, b"cuGetProcAddress": address_of}


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value
