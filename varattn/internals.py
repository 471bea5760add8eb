"""Every private API of Python, torch and Triton that varattn uses.

Each has a test in tests/test_internals.py, which runs on the oldest and newest supported versions.
"""

import contextlib
import inspect
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Grid = tuple[int, int, int]
Function = TypeVar("Function", bound=Callable[..., Any])

# The Triton releases whose `CompiledKernel.run` is known to take the arguments that we give it.
TESTED_TRITON = ("3.6.", "3.7.", "3.8.")

assert_on_device = torch._assert_async
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
next_node_number = torch._C._autograd._get_sequence_nr  # autograd counts the nodes of each thread
running_backward_id = torch._C._current_graph_task_id  # a reentrant checkpoint starts another
# Sets what compiles the Python frames that this thread enters, or None, and gives the earlier one.
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

# Each is true while something intercepts torch's ops.
dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._len_torch_function_stack
jit_is_tracing = torch._C._is_tracing
functorch_is_active = torch._C._are_functorch_transforms_active

# These are plain tensors to Python, but have no memory that a kernel could read.
is_lazy_zero = Tensor._is_zerotensor  # as the gradient of `sgn` is
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # under `is_grads_batched=True`


def forward_mode_is_active() -> bool:
    """Inside `torch.autograd.forward_ad.dual_level()`."""
    return torch.autograd.forward_ad._current_level >= 0


def has_values(x: Tensor) -> bool:
    """False on the meta device, and for the fake tensors that torch.compile traces with."""
    return not (x.is_meta or torch._subclasses.fake_tensor.is_fake(x))


def edit_count(*tensors: Tensor | None) -> int:
    """How often torch has written to them in place. An inference tensor has no count."""
    count = 0
    for x in tensors:
        count += 0 if x is None or x.is_inference() else x._version
    return count


def is_mapped(x: Tensor) -> bool:
    """Whether `torch.vmap` maps over it, in which case Python cannot read it."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(x) and not functorch.is_batchedtensor(x):
        x = functorch.get_unwrapped(x)
    return functorch.is_batchedtensor(x)


# These two run on every module at each pass of `autopack`, so they call no Python for a module.


def modules_in(root: Any, but: Any = None) -> list[Any]:
    """`root.modules()` without one part."""
    found = [root]
    for module in found:
        if module is not None and module is not but and module._modules:
            found += module._modules.values()
    return [module for module in found if module is not None and module is not but]


def hook_tables(modules: Iterable[Any]) -> list[dict[int, Any]]:
    """The modules' forward and backward hooks, and those that torch runs on every module."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    shared = [getattr(torch.nn.modules.module, f"_global{name}") for name in names]
    own = map(operator.itemgetter(*names), map(vars, modules))
    return list(filter(None, itertools.chain(shared, *own)))


def attribute_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its plain attributes and its buffers."""
    return vars(module), module._buffers


def is_one_of_several_views(x: Tensor) -> bool:
    """Whether it comes from `unbind`, `split` or `chunk`."""
    autograd: Any = torch._C._autograd
    return (
        x._is_view() and autograd._get_creation_meta(x) == autograd.CreationMeta.MULTI_OUTPUT_NODE
    )


def has_backward_hooks(x: torch.nn.Module | Tensor) -> bool:
    return bool(x._backward_hooks or getattr(x, "_backward_pre_hooks", None))


def gathers_weights(modules: list[Any]) -> bool:
    """Whether FSDP or ZeRO-3 gathers weights at each call of one of these, or of a part of one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    parts = [x for module in modules for x in modules_in(module)]
    has_fsdp = any(
        hasattr(x, "_get_fsdp_state") or hasattr(x, "_fsdp_wrapped_module") for x in parts
    )
    return has_fsdp or any(hasattr(y, "ds_id") for x in parts for y in x._parameters.values())


def after_this_backward(function: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def running_node_number() -> int | None:
    """In a backward pass, the `next_node_number()` at which the running node was made."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_compiled(module: torch.nn.Module) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None


def is_one_graph(module: torch.nn.Module) -> bool:
    """Whether `module.compile` or `torch.compile` made it, with `fullgraph=True`."""
    compiled = module._compiled_call_impl or vars(module).get("forward")
    if not hasattr(compiled, "_torchdynamo_orig_callable") or not inspect.isfunction(compiled):
        return False
    return getattr(inspect.getclosurevars(compiled).nonlocals.get("self"), "fullgraph", False)


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def only_inlined(*functions: Any) -> None:
    """Dynamo traces these, and the functions inside them, only as part of a caller's graph.

    After a graph break it otherwise traces all that lies below once more for each frame above.
    """
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    for code in (function.__code__ for function in functions):
        for part in (code, *(x for x in code.co_consts if isinstance(x, type(code)))):
            frames.set_code_exec_strategy(part, strategy)


@constant_when_traced
def may_break_graph() -> bool:
    """While Dynamo traces: false under `fullgraph=True` and its kin."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


def mark_dynamic(x: Tensor, axes: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(x, axes)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


@constant_when_traced
def active_transforms() -> tuple[str, ...]:
    """Such as ("Vmap", "Grad"), the outermost first."""
    return tuple(x.key().name for x in torch._C._functorch.get_interpreter_stack() or ())


@constant_when_traced
def context_parallel_is_active() -> bool:
    """Inside torch's `context_parallel`, which puts its own function in SDPA's place."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return (getattr(sdpa, "__module__", None) or "").startswith("torch.distributed")


def environment_variable(name: str) -> Callable[[], str]:
    """A function that gives the variable's current value, or "" if it is not set."""
    encoded = os.environ.encodekey(name)

    def read() -> str:
        # os.environ.get raises and catches twice for a missing name, which takes a microsecond.
        stored = getattr(os.environ, "_data", None)
        return "" if stored is not None and encoded not in stored else os.environ.get(name, "")

    return read


def current_stream(index: int) -> int:
    """torch.cuda.current_stream(index).cuda_stream, without building the object."""
    return torch._C._cuda_getCurrentRawStream(index)


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that only spins, on the current stream."""
    torch.cuda._sleep(cycles)


def aten_op(name: str) -> Any:
    """One of the attention kernels that torch carries, such as "cudnn_attention_forward"."""
    return getattr(torch.ops.aten, f"_{name}")


def has_aten_kernel(name: str, device: torch.device) -> bool:
    """Whether this build of torch can run `aten_op(name)` on the device."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::_{name}", device.type.upper())


@contextlib.contextmanager
def ops_unrecorded() -> Iterator[None]:
    """Inside a running profiler, keep its memory events but not its record of every op."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def triton_driver_if_started() -> Any:
    """Triton's active driver, or None. Unlike `driver.active`, this never tries to start one."""
    import triton

    return triton.runtime.driver._active


def triton_launcher(compiled: Any) -> Callable[..., None]:
    """`launch(grid, stream, arguments)` for a kernel that `warmup` has compiled.

    It loads the kernel, so it raises `triton.OutOfResources` if that does not fit the card.
    """
    import triton

    def publicly(grid: Grid, stream: int, arguments: tuple[Any, ...]) -> None:
        compiled[grid](*arguments, stream=stream)

    compiled[1, 1, 1]  # indexing loads it, and launches nothing
    if not triton.__version__.startswith(TESTED_TRITON):
        return publicly
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    knobs = triton.knobs.runtime

    def directly(grid: Grid, stream: int, arguments: tuple[Any, ...]) -> None:
        # A hook is a chain, which is usually empty, or whatever a profiler has put in its place.
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            publicly(grid, stream, arguments)
        else:
            run(*grid, stream, function, metadata, None, None, None, *arguments)

    return directly
