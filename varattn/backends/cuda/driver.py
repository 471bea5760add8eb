"""Loads and launches kernels through the CUDA driver, in the context that torch uses."""

import ctypes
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

    def load(self, image: bytes, name: str) -> Any:
        """The kernel's handle. It stays loaded, as a captured graph may hold it."""
        # The first use may come during a graph's capture, which allows a load only in relaxed mode.
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = self._in_context("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            try:
                module = self._in_context("cuModuleLoadData", image)
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()  # a backward kernel first loads when memory is fullest
                module = self._in_context("cuModuleLoadData", image)
            return self._in_context("cuModuleGetFunction", module, name.encode())
        finally:
            self._in_context("cuThreadExchangeStreamCaptureMode", before)

    def launch(
        self, kernel: Any, grid: tuple[int, int], threads: int, stream: int, params: Any
    ) -> None:
        """`params` is the kernel's one argument, a ctypes struct. The driver copies it at once."""
        arguments = ctypes.c_void_p(ctypes.addressof(params))
        shape = (*grid, 1, threads, 1, 1)
        self._in_context(
            "cuLaunchKernel", kernel, *shape, 0, stream, ctypes.addressof(arguments), 0
        )

    def _in_context(self, function: str, *arguments: Any) -> Any:
        """Another GPU's context may be current, or on one of autograd's threads none at all."""
        if int(checked(api, "cuCtxGetCurrent")) == int(self._context):
            return checked(api, function, *arguments)
        checked(api, "cuCtxPushCurrent", self._context)
        try:
            return checked(api, function, *arguments)
        finally:
            checked(api, "cuCtxPopCurrent")
