"""Triton's interpreter, switched on inside a `with`, mended and watched.

The stock one computes bfloat16 on its raw bits, gives 0 for a masked load with no `other`, and on
Triton 3.6 cannot loop to a run-time bound under NumPy 2.4. This one also checks every address.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from tools.gpusim.driver import StandInDriver, active
from tools.gpusim.memory import Bounds

_Builder, _Handle = stock.InterpreterBuilder, stock.TensorHandle
_load, _store = _Builder.create_masked_load, _Builder.create_masked_store
_dot, _cast, _binary = _Builder.create_dot, _Builder.cast_impl, _Builder.binary_op
_stock_numpy_dtype = functools.cache(stock._get_np_dtype)  # it builds a table at each call
# Triton works out whether each integer operation overflows, and drops the answer unless debugging.
_OPTIONS = dataclasses.replace(stock.interpreter_builder.options, sanitize_overflow=False)


class _Uncompiled:
    """Takes the place of the compiled kernel that `warmup` returns."""

    function = packed_metadata = None

    def __init__(self, launch: Callable[..., None], examples: tuple[Any, ...]) -> None:
        self._launch, self._examples = launch, examples

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, stream: int) -> None:
            # The launcher passes plain tuples, and the kernel reads the examples' field names.
            named = [
                example._make(x) if hasattr(example, "_make") else x
                for example, x in zip(self._examples, args, strict=True)
            ]
            self._launch(grid, *named)

        return launch

    def run(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        _function, _metadata, _description, _enter_hook, _exit_hook, *args = rest
        self[x, y, z](*args, stream=stream)


class Interpreter:
    """Records each launch as (kernel name, grid, counts of bytes and FLOPs)."""

    def __init__(self, choose_programs: Callable[[int], Iterable[int]]) -> None:
        self.choose_programs = choose_programs
        self.launches: list[tuple[str, tuple[int, ...], collections.Counter[str]]] = []

    def run(self, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Takes the place of `JITFunction.run`."""
        if warmup:
            return _Uncompiled(functools.partial(self.launch, kernel), args)
        keywords = {name: x for name, x in kwargs.items() if name in kernel.arg_names}
        return self.launch(kernel, grid, *args, **keywords)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        given = inspect.getcallargs(kernel.fn, *args, **kwargs)
        values = {
            p.name: given[p.name] if p.is_constexpr else _wrap(given[p.name]) for p in kernel.params
        }
        grid = (*grid, 1, 1)[:3]
        self.bounds = Bounds.of_triton_kernel(given)
        self.counts: collections.Counter[str] = collections.Counter()
        if given:  # not the backend's probe
            self.launches.append((kernel.fn.__name__, grid, self.counts))
        builder, body = stock.interpreter_builder, _rewritten(kernel.fn)
        builder.set_grid_dim(*grid)
        scope = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        scope.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        try:
            with np.errstate(all="ignore"):
                rest = (range(grid[1]), range(grid[2]))
                for program in itertools.product(self.choose_programs(grid[0]), *rest):
                    builder.set_grid_idx(*program)
                    body(**values)
        finally:
            scope.restore()

    def watch(self, kind: str, pointers: Any, mask: Any) -> None:
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        for group in self.bounds.by_tensor(addresses) if kind == "load" else [slice(None)]:
            self.bounds.check(addresses[group], width, kind)
        self.counts[kind] += addresses.size * width


@contextlib.contextmanager
def interpreted(
    arch: str = "sm_80", choose_programs: Callable[[int], Iterable[int]] = range, **card: int
) -> Iterator[Interpreter]:
    """Run `@triton.jit` kernels on CPU tensors, with the tiles that `arch` would get."""
    run = Interpreter(choose_programs)

    def watched_load(builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        run.watch("load", pointers, mask)
        if other is None:
            dtype = pointers.get_element_ty()
            ones = np.full(pointers.data.shape, -1, f"i{max(1, dtype.primitive_bitwidth // 8)}")
            other = _Handle(ones.view(stock._get_np_dtype(dtype)), dtype)  # NaN, as a float
        return _load(builder, pointers, mask, other, *rest)

    def watched_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        run.watch("store", pointers, mask)
        return _store(builder, pointers, value, mask, *rest)

    def counted_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        run.counts["flops"] += 2 * a.data.size * b.data.shape[-1]
        return _dot(builder, _widen(a), _widen(b), *rest)

    def mended_cast(builder: Any, x: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            return _to_bfloat16(_widen(x).data)
        return _cast(builder, _widen(x), to)

    def mended_binary(builder: Any, a: Any, b: Any, operation: Any) -> Any:
        result = _binary(builder, _widen(a), _widen(b), operation)
        narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return _to_bfloat16(result.data) if narrow else result

    def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
        exact = a.data.astype(np.float64) * b.data + c.data
        return _Handle(exact.astype(c.data.dtype), c.dtype.scalar)

    with (
        active(StandInDriver(arch, **card)),
        mock.patch.object(stock.interpreter_builder, "options", _OPTIONS),
        mock.patch.object(stock, "_get_np_dtype", _numpy_dtype),
        mock.patch.multiple(
            triton.JITFunction,
            run=lambda kernel, *args, **kwargs: run.run(kernel, *args, **kwargs),
            __call__=lambda helper, *args, **kw: _rewritten(helper.fn)(*map(_unwrap, args), **kw),
        ),
        mock.patch.multiple(
            _Builder,
            create=True,
            create_masked_load=watched_load,
            create_masked_store=watched_store,
            create_dot=counted_dot,
            create_fma=fused,
            cast_impl=mended_cast,
            binary_op=mended_binary,
            get_bf16=lambda builder, value: _to_bfloat16([value]),
        ),
    ):
        yield run


@functools.cache
def _rewritten(function: types.FunctionType) -> Callable[..., Any]:
    """The interpreter's form of a function. It gets its own globals, which rewriting adds to."""
    copy = types.FunctionType(function.__code__, dict(function.__globals__), function.__name__)
    return stock.FunctionRewriter(copy).rewrite_ast()


def _numpy_dtype(dtype: Any) -> Any:
    return _stock_numpy_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _wrap(value: Any) -> Any:
    """A kernel argument as the compiled kernel sees it: a float is a float32."""
    if isinstance(value, tuple):
        items = map(_wrap, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, float):
        return tl.tensor(_Handle(np.array([value], np.float32), tl.float32), tl.float32)
    return stock._implicit_cvt(value)


def _unwrap(value: Any) -> Any:
    """The compiler looks through a constexpr for an attribute; the interpreter does not."""
    return value.value if isinstance(value, tl.constexpr) else value


def _widen(x: Any) -> Any:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return _Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return _Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
