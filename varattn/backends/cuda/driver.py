"""Loads and launches kernels through the CUDA driver, in the context that torch uses."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as api

from varattn.backends.cuda.codes import checked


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
        self.index, self.arch = index, 10 * major + minor
        self._context = checked(api, "cuDevicePrimaryCtxRetain", device)

    def load(self, image: bytes, name: str, shared_bytes: int = 0) -> Any:
        """The kernel's handle. It stays loaded, as a captured graph may hold it.

        Its launches may ask for `shared_bytes` of dynamic shared memory.
        """
        # The first use may come during a graph's capture, which allows a load only in relaxed mode.
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = self._in_context("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            try:
                module = self._in_context("cuModuleLoadData", image)
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()  # a backward kernel first loads when memory is fullest
                module = self._in_context("cuModuleLoadData", image)
            kernel = self._in_context("cuModuleGetFunction", module, name.encode())
            if shared_bytes:
                limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._in_context("cuFuncSetAttribute", kernel, limit, shared_bytes)
            return kernel
        finally:
            self._in_context("cuThreadExchangeStreamCaptureMode", before)

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, int],
        threads: int,
        stream: int,
        params: Any,
        shared_bytes: int = 0,
    ) -> None:
        """`params` is the kernel's one argument, a ctypes struct. The driver copies it at once."""
        arguments = ctypes.c_void_p(ctypes.addressof(params))
        shape = (*grid, 1, threads, 1, 1)
        self._in_context(
            "cuLaunchKernel", kernel, *shape, shared_bytes, stream, ctypes.addressof(arguments), 0
        )

    def capture_on(self, stream: int) -> int | None:
        """The number of the graph capture that this stream is in, if it is in one."""
        status, number, *_ = self._in_context("cuStreamGetCaptureInfo", stream)
        idle = status == api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return None if idle else int(number)

    def encode_tensor_map(
        self, address: int, shape: Sequence[int], byte_strides: Sequence[int], box: Sequence[int]
    ) -> bytes:
        """A map of 16-bit elements, innermost axis first. Its swizzle is as wide as its box."""
        encoded = self._in_context(
            "cuTensorMapEncodeTiled",
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(shape),
            address,
            [*map(api.cuuint64_t, shape)],
            [*map(api.cuuint64_t, byte_strides)],
            [*map(api.cuuint32_t, box)],
            [api.cuuint32_t(1)] * len(shape),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)

    def _in_context(self, function: str, *arguments: Any) -> Any:
        """Another GPU's context may be current, or on one of autograd's threads none at all."""
        if int(checked(api, "cuCtxGetCurrent")) == int(self._context):
            return checked(api, function, *arguments)
        checked(api, "cuCtxPushCurrent", self._context)
        try:
            return checked(api, function, *arguments)
        finally:
            checked(api, "cuCtxPopCurrent")
