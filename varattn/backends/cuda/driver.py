"""Loads and launches kernels through the CUDA driver, in the context that torch uses."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

import torch
from cuda.bindings import driver as api

from varattn.backends.cuda.codes import CudaError, checked, fail

Result = TypeVar("Result")
ENCODE_TILED = ctypes.PYFUNCTYPE(
    c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, c_int, c_int, c_int, c_int
)


class Gpu:
    def __init__(self, index: int) -> None:
        checked(api, "cuInit", 0)
        device, names = checked(api, "cuDeviceGet", index), api.CUdevice_attribute
        major, minor, self.multiprocessors = (
            checked(api, "cuDeviceGetAttribute", getattr(names, f"CU_DEVICE_ATTRIBUTE_{x}"), device)
            for x in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        self.index, self.arch, self._device = index, 10 * major + minor, int(device)
        self._primary = int(checked(api, "cuDevicePrimaryCtxRetain", device))

    def run(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """`job(*arguments)`, with a context of this card current.

        One that is current already stays so: it may be a green context, with a default stream of
        its own. But another card's may be current, or on one of autograd's threads none at all.
        """
        code, current = api.cuCtxGetCurrent()
        if code:
            fail("cuCtxGetCurrent", code)
        if int(current) == self._primary or (
            int(current) and int(checked(api, "cuCtxGetDevice")) == self._device
        ):
            return job(*arguments)
        return self._in_primary_context(job, *arguments)

    def load(self, image: bytes, name: str, shared_bytes: int = 0) -> Any:
        """The kernel's handle. It stays loaded, as a captured graph may hold it.

        Its launches may ask for `shared_bytes` of dynamic shared memory.
        """
        return self._in_primary_context(_load, image, name, shared_bytes)

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, int],
        threads: int,
        stream: int,
        params: Any,
        shared_bytes: int = 0,
    ) -> None:
        """Inside `run`. `params` is the kernel's one argument, a struct that is copied at once."""
        arguments = c_void_p(ctypes.addressof(params))
        (code,) = api.cuLaunchKernel(
            kernel, *grid, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(arguments), 0
        )
        if code and code.name in ("CUDA_ERROR_INVALID_HANDLE", "CUDA_ERROR_INVALID_CONTEXT"):
            raise CudaError(
                f"cuLaunchKernel failed with {code.name}: the current stream or context is not one "
                f"of cuda:{self.index}'s primary context, or of a green context made from that"
            )
        if code:
            fail("cuLaunchKernel", code)

    def capture_on(self, stream: int) -> int | None:
        """Inside `run`: the number of the graph capture that this stream is in, if any."""
        status, number, *_ = checked(api, "cuStreamGetCaptureInfo", stream)
        return int(number) if status else None

    @functools.cached_property
    def encode_tiled(self) -> Callable[..., int]:
        """cuTensorMapEncodeTiled itself. It needs a result on a 64-byte boundary, which the
        bindings' own wrapper does not promise."""
        address, _ = checked(api, "cuGetProcAddress", b"cuTensorMapEncodeTiled", 12000, 0)
        return ENCODE_TILED(int(address))

    def _in_primary_context(self, job: Callable[..., Result], *arguments: Any) -> Result:
        checked(api, "cuCtxPushCurrent", self._primary)
        try:
            return job(*arguments)
        finally:
            checked(api, "cuCtxPopCurrent")


def tiled_layout(
    shape: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
) -> tuple[Any, ...]:
    """`encode_tiled`'s arguments after the address, for 16-bit elements, innermost axis first.

    The swizzle is as wide as the box.
    """
    rank = len(shape)
    return (
        (c_uint64 * rank)(*shape),
        (c_uint64 * rank)(*byte_strides),
        (c_uint32 * rank)(*box),
        (c_uint32 * rank)(*[1] * rank),
        int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B")),
        int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


def _load(image: bytes, name: str, shared_bytes: int) -> Any:
    # The first use may come during a graph's capture, which allows a load only in relaxed mode.
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = checked(api, "cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        try:
            module = checked(api, "cuModuleLoadData", image)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # a backward kernel first loads when memory is fullest
            module = checked(api, "cuModuleLoadData", image)
        kernel = checked(api, "cuModuleGetFunction", module, name.encode())
        if shared_bytes:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(api, "cuFuncSetAttribute", kernel, limit, shared_bytes)
        return kernel
    finally:
        checked(api, "cuThreadExchangeStreamCaptureMode", before)
