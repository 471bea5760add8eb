"""What `make test-quick` leaves out: new processes, torch.compile, large inputs, most GPU compiles.

It keeps the whole table of cases on the CPU backends, and a few cases on each GPU backend.
"""

_SLOW_FILES = (
    *("project/test_install.py", "project/test_imports.py", "project/test_docs.py"),
    *("hf/test_distributed.py", "hf/test_trainers.py", "hf/test_stalls.py", "cli/test_compare.py"),
    *("triton/test_compile.py", "triton/test_emulated.py", "triton/test_launch.py"),
    *("cuda/test_kernels.py", "tools/test_gpu_check.py", "tools/test_emulator.py"),
    *("hopper/test_kernels.py", "hopper/test_launch.py", "hopper/test_planted_faults.py"),
    *("tools/test_emulator_tma.py", "cli/test_workers.py", "hf/test_whole_rows.py"),
    *("hf/test_continuous.py", "project/test_stand_in.py", "test_parallel.py"),
    *("cli/test_bench.py", "backends/test_clamping.py", "hf/test_torch_tools.py"),
    *("hf/test_interrupts.py", "project/test_recipes.py", "cli/test_tune.py"),
    *("hf/test_wrapper.py", "hf/test_promise.py", "project/test_tasks.py"),
    *("training/test_balance.py", "training/test_ranks.py", "test_large_heads.py"),
)
_SLOW_WORDS = (
    *("compile", "inductor", "fullgraph", "flex", "own_c_launcher", "own_bindings"),
    *("TestEachInstructionSet", "out_of_memory_raises", "python_calls", "tf32", "test_nor_in"),
    *("child_process", "is_raced", "TestAtScale", "memory_does_not_grow", "test_many_threads"),
    *("test_onnx", "test_same_bits_twice", "test_very_many_sequences", "threads_add_in"),
    *("test_opcheck", "test_a_sample_of_the_", "plot", "test_the_gil"),
    "real_head_sizes",
)
_ON_GPU_BACKENDS = ("-every feature in torch.float16", "NaN past the last boundary")


def is_slow_file(path):
    return any(map(path.match, _SLOW_FILES))


def is_quick(item):
    if any(word.lower() in item.nodeid.lower() for word in _SLOW_WORDS):
        return False
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    return target in (None, "cpu", "torch") or any(x in item.name for x in _ON_GPU_BACKENDS)
