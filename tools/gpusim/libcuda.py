"""A libcuda.so.1 whose functions are a stand-in driver's, with the C signatures of cuda.h."""

import ctypes
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

_SOURCE = """
void* (*look_up)(const char*);
int cuGetProcAddress_v2(const char* name, void** found, int version, long flags, void* status) {
  *found = look_up ? look_up(name) : 0;
  return 0;
}
"""
# What each function writes through its first argument, if anything, and what it takes after that.
_SIGNATURES = {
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
}
_kept = []


def build(folder):
    """Preload it, so that it hides a real driver."""
    path = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return path


def serve(stand_in, path):
    functions = {name.encode(): _in_c(stand_in, name) for name in _SIGNATURES}
    look_up = ctypes.CFUNCTYPE(c_void_p, c_char_p)(lambda name: _address(functions.get(name)))
    c_void_p.in_dll(ctypes.CDLL(path), "look_up").value = _address(look_up)
    _kept.append(look_up)


def _in_c(stand_in, name):
    method, (result, *arguments) = getattr(stand_in, name), _SIGNATURES[name]
    if result is None:
        return ctypes.CFUNCTYPE(c_int, *arguments)(lambda *values: int(method(*values)[0]))

    def function(written, *values):
        code, value = method(written[0]) if "Exchange" in name else method(*values)
        written[0] = int(value or 0)
        return int(code)

    return ctypes.CFUNCTYPE(c_int, POINTER(result), *arguments)(function)


def _address(function):
    return ctypes.cast(function, c_void_p).value
