"""NVIDIA's driver API for cards that are not there. The shipped CUDA launcher runs behind it.

It holds the launcher to the driver's rules on contexts, capture and sizes, and answers a breach
with the driver's error code. Host memory stands in for the card's.
"""

import collections
import contextlib
import ctypes
import functools
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from cuda.bindings import driver as real
from cuda.bindings.driver import CUresult

from tools.gpusim import fresh_launches
from tools.gpusim.driver import CARDS
from tools.gpusim.memory import Bounds
from tools.gpusim.ptx import parsed, run_grid
from tools.gpusim.tensor_map import SWIZZLES, TensorMap
from varattn.backends.cuda import compiler, driver, launch, placement

OK = CUresult.CUDA_SUCCESS
GREEN, FOREIGN = 10, 20
_RELAXED = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_MOST_STATIC_SHARED = 48 * 1024
_DYNAMIC_SHARED_LIMIT = real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_TYPES_OF_16_BITS = [x for x in real.CUtensorMapDataType if x.name.endswith("16")]
Answer = tuple[Any, ...]  # a return code and then the results, as NVIDIA's bindings give them


class Kernel(NamedTuple):
    name: str
    image: bytes
    context: int


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    binary: bytes
    device: int
    stream: int
    context: int
    counts: collections.Counter[str]  # of bytes, FLOPs and conflicts, if the kernel ran


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []  # a new thread has none
        self.capture_mode = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class CudaDriver:
    """Two cards of one kind. It runs PTX, and only notes a cubin.

    Device i's primary context is i + 1. Its green context is GREEN more than that, and shares its
    kernels. Its context of another program's is FOREIGN more, and does not.
    """

    def __getattr__(self, name: str) -> Any:
        """The bindings' types and constants, but none of their functions."""
        if not name.startswith(("CU", "cuuint")):
            raise AttributeError(name)
        return getattr(real, name)

    def __init__(self, arch: str, multiprocessors: int | None = None) -> None:
        self.arch = int(arch[3:])
        self.multiprocessors = multiprocessors or CARDS[arch][1]
        self.most_shared = CARDS[arch][0] if arch in CARDS else _MOST_STATIC_SHARED
        self.thread, self.started = _Thread(), False
        self.modules: list[tuple[bytes, int]] = []
        self.kernels: list[Kernel] = []
        self.launches: list[Launch] = []
        # The tensors whose addresses were taken, by id.
        self.tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._device, self.streams = 0, [0, 0]  # where torch would have its tensors and its work
        self.graph: list[Callable[[], None]] | None = None  # a list while a graph is captured
        self._graphs: list[Any] = []
        self.shared_limits: dict[int, int] = {}  # of dynamic shared memory, by kernel
        self.order: random.Random | None = None  # of the warpgroups
        self.edit: Callable[[str, str], str] = lambda name, ptx: ptx  # for planting faults
        self.choose_blocks: Callable[[int], Sequence[int] | None] = lambda count: None
        self._encode_in_c = driver.ENCODE_TILED(lambda *x: self.cuTensorMapEncodeTiled(*x)[0])

    @property
    def device(self) -> int:
        return self._device

    @device.setter
    def device(self, index: int) -> None:
        """A tensor on another card would have another `device`, and so another launch."""
        with fresh_launches():
            self._device = index

    def cuInit(self, flags: int) -> Answer:
        self.started = True
        return (OK,)

    def cuDeviceGet(self, index: int) -> Answer:
        if not self.started:
            return CUresult.CUDA_ERROR_NOT_INITIALIZED, None
        return (OK, index) if index in (0, 1) else (CUresult.CUDA_ERROR_INVALID_DEVICE, None)

    def cuDeviceGetAttribute(self, attribute: Any, device: int) -> Answer:
        name = self.CUdevice_attribute(attribute).name.rpartition("_")[2]
        major, minor = divmod(self.arch, 10)
        return OK, {"MAJOR": major, "MINOR": minor, "COUNT": self.multiprocessors}[name]

    def cuDevicePrimaryCtxRetain(self, device: int) -> Answer:
        return OK, device + 1

    def cuCtxGetCurrent(self) -> Answer:
        return OK, self.context

    def cuCtxGetDevice(self) -> Answer:
        return OK, self.context % GREEN - 1

    def cuCtxPushCurrent(self, context: int) -> Answer:
        self.thread.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self) -> Answer:
        if not self.context:
            return CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return OK, self.thread.contexts.pop()

    @property
    def context(self) -> int:
        return self.thread.contexts[-1] if self.thread.contexts else 0

    def cuThreadExchangeStreamCaptureMode(self, mode: Any) -> Answer:
        before, self.thread.capture_mode = self.thread.capture_mode, mode
        return OK, before

    def cuModuleLoadData(self, image: bytes) -> Answer:
        if not self.context:
            return CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        if self.graph is not None and self.thread.capture_mode != _RELAXED:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, None
        self.modules.append((image, self.context))
        return OK, len(self.modules)

    def cuModuleGetFunction(self, module: int, name: bytes) -> Answer:
        image, context = self.modules[module - 1]
        if name not in image:
            return CUresult.CUDA_ERROR_NOT_FOUND, None
        self.kernels.append(Kernel(name.decode(), image, context))
        return OK, len(self.kernels)

    def cuFuncSetAttribute(self, handle: int, attribute: Any, value: int) -> Answer:
        if attribute != _DYNAMIC_SHARED_LIMIT or value > self.most_shared:
            return (CUresult.CUDA_ERROR_INVALID_VALUE,)
        self.shared_limits[handle] = value
        return (OK,)

    def cuStreamGetCaptureInfo(self, stream: int) -> Answer:
        """A capture's number is the id of its list, which is kept so that none comes twice."""
        if self.graph is None:
            return OK, real.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE, 0
        self._graphs.append(self.graph)
        return OK, real.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE, id(self.graph)

    def cuGetProcAddress(self, name: bytes, version: int, flags: int) -> Answer:
        if name != b"cuTensorMapEncodeTiled":
            return CUresult.CUDA_ERROR_NOT_FOUND, None, None
        return OK, ctypes.cast(self._encode_in_c, ctypes.c_void_p).value, 0

    def cuTensorMapEncodeTiled(
        self,
        result: int,
        dtype: int,
        rank: int,
        address: int,
        shape_at: int,
        strides_at: int,
        box_at: int,
        steps_at: int,
        interleave: int,
        swizzle: int,
        promotion: int,
        fill: int,
    ) -> Answer:
        """As C calls it. It knows maps of 16-bit elements that skip none, with zeros outside."""
        longs, ints = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        shape, strides = longs.from_address(shape_at)[:], longs.from_address(strides_at)[: rank - 1]
        box, steps = ints.from_address(box_at)[:], ints.from_address(steps_at)[:]
        if not self.context:
            return (CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        if dtype not in _TYPES_OF_16_BITS or interleave or fill or set(steps) != {1}:
            return (CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        tensor_map = TensorMap(address, 2, shape, strides, box, SWIZZLES[swizzle])
        if self.arch < 90 or result % 64 or tensor_map.broken_rule():
            return (CUresult.CUDA_ERROR_INVALID_VALUE,)
        ctypes.memmove(result, tensor_map.encoded(), 128)
        return (OK,)

    def cuLaunchKernel(
        self,
        handle: int,
        x: int,
        y: int,
        z: int,
        threads: int,
        ty: int,
        tz: int,
        shared: int,
        stream: int,
        arguments: int,
        extra: int,
    ) -> Answer:
        kernel = self.kernels[handle - 1]
        if self.context not in (kernel.context, kernel.context + GREEN):
            return (CUresult.CUDA_ERROR_INVALID_HANDLE,)
        if not (0 < x < 2**31 and 0 < y < 2**16 and z == ty == tz == 1) or extra:
            return (CUresult.CUDA_ERROR_INVALID_VALUE,)
        counts: collections.Counter[str] = collections.Counter()
        where = (kernel.context - 1, stream, self.context)
        note = Launch(kernel.name, (x, y, z), kernel.image, *where, counts)
        self.launches.append(note)
        if kernel.image.startswith(b"\x7fELF"):
            return (OK,)

        ptx = self.edit(kernel.name, kernel.image.rstrip(b"\0").decode())
        program = parsed(ptx)
        room = self.shared_limits.get(handle, _MOST_STATIC_SHARED - program.shared_bytes)
        if threads > program.most_threads or shared > room:
            return (CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
        pointers = (ctypes.c_void_p * len(program.parameters)).from_address(arguments)
        values = list(map(ctypes.string_at, pointers, program.parameters.values()))
        job = (ptx, note.grid, threads, shared, values, self._bounds(b"".join(values)), counts)
        work = functools.partial(run_grid, *job, self.choose_blocks(x * y), order=self.order)
        if self.graph is None:
            work()
        else:
            self.graph.append(work)
        return (OK,)

    def _bounds(self, arguments: bytes) -> Bounds:
        """A kernel may touch the tensors that are still alive and that its arguments point to."""
        words = set(np.frombuffer(arguments, "u8").tolist())
        return Bounds([x for x in list(self.tensors.values()) if x.data_ptr() in words])


@contextlib.contextmanager
def attached(stand_in: CudaDriver, runs: bool = True, api: Any = None) -> Iterator[CudaDriver]:
    """Make CPU tensors look to the CUDA backend as if they were on the stand-in's card.

    If kernels are to run, NVRTC stops at PTX. The launcher calls `api`, if one is given.
    """

    def data_ptr(tensor: torch.Tensor) -> int:
        stand_in.tensors[id(tensor)] = tensor
        return torch._C.TensorBase.data_ptr(tensor)

    with (
        in_place_of_the_driver(stand_in, api),
        mock.patch.object(torch.Tensor, "data_ptr", data_ptr),
        as_ptx(stand_in.arch) if runs else fresh_launches(),
    ):
        yield stand_in


@contextlib.contextmanager
def in_place_of_the_driver(stand_in: CudaDriver, api: Any = None) -> Iterator[None]:
    with (
        mock.patch.object(driver, "api", api or stand_in),
        mock.patch.object(launch, "_gpu_at", functools.cache(driver.Gpu)),
        mock.patch.multiple(
            placement,
            on_nvidia=lambda x: x.is_cpu,
            card_name=lambda x: f"a stand-in for sm_{stand_in.arch}",
            device_index=lambda x: stand_in.device,
            current_stream=lambda index: stand_in.streams[index],
        ),
    ):
        yield


@contextlib.contextmanager
def as_ptx(arch: int) -> Iterator[None]:
    """Compile to this architecture's PTX, which a real card of that or a later one runs too."""
    launch._loaded.cache_clear()
    try:
        with (
            mock.patch.object(compiler, "target_for", return_value=f"compute_{arch}"),
            fresh_launches(),
        ):
            yield
    finally:
        launch._loaded.cache_clear()
