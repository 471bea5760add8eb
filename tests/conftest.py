import importlib.util
import os
import shutil
import sys
from unittest import mock

import pytest
import torch

from tests import quick, sample
from tests.backends.cpu.native.runner import Runner
from tests.targets import TARGETS, late_error, target_named
from tools.gpusim import fresh_launches
from varattn import ops
from varattn.backends import tuning
from varattn.cli import main

_ON_GPU = [
    *("backends/test_gpu.py", "backends/triton/test_gpu_variants.py"),
    *("hf/test_batches.py", "hf/test_forms.py", "hf/test_generation.py", "hf/test_training.py"),
    *("hf/test_masked_tokens.py", "hf/test_autopack.py"),
]


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only the tests that tests/quick.py picks"
    )
    parser.addoption("--share", help="a commit's hash, which picks a share of the slow cases")
    parser.addoption("--pretrained", action="store_true", help="real weights for docs/tasks.md")
    parser.addoption("--cpu-module", help="another build of varattn._cpu to test")
    parser.addoption(
        "--cpu-runner", help="a command that runs tests/backends/cpu/native/runner.cpp, to test"
    )


def pytest_configure(config):
    if path := config.getoption("--cpu-module"):
        spec = importlib.util.spec_from_file_location("varattn._cpu", path)
        sys.modules["varattn._cpu"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["varattn._cpu"])
    if command := config.getoption("--cpu-runner"):
        sys.modules["varattn._cpu"] = Runner(command)
    os.environ.pop("VARATTN_BACKEND", None)
    os.environ.pop("VARATTN_CHECK", None)
    # No other test needs the hub, and TRL would report to it.
    os.environ["HF_HUB_OFFLINE"] = "0" if config.getoption("--pretrained") else "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores


def pytest_report_header(config):
    commit = config.getoption("--share")
    return (
        [] if commit is None else f"slow cases: SHARE={sample.share_of(commit)}, of {sample.SHARES}"
    )


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--quick") and quick.is_slow_file(collection_path)) or None


@pytest.hookimpl(tryfirst=True)  # before `-m` and `-k` select
def pytest_collection_modifyitems(config, items):
    left_out = {x for x in items if config.getoption("--quick") and not quick.is_quick(x)}
    if (commit := config.getoption("--share")) is not None:
        left_out |= {
            x for x, shares in sample.dealt(items) if sample.share_of(commit) not in shares
        }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if hasattr(item, "callspec") and "target" in item.callspec.params:
            on_gpu = item.callspec.params["target"] != "cpu"
        else:
            on_gpu = any(map(item.path.match, _ON_GPU))
        if on_gpu:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_environment():
    """PEFT's BOFT, for one, leaves CXX=gcc behind, with which a later install links wrongly."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _own_launches():
    """A ready launch would hide what a test has patched."""
    with fresh_launches():
        yield


@pytest.fixture(autouse=True)
def _no_false_alarm():
    """No kernel may report bad indices, unless the test has expected that."""
    yield
    assert late_error() is None


@pytest.fixture(autouse=True)
def _compile_only_what_runs(request):
    """Compiling ahead for lengths that a test does not have would double its time."""
    if request.node.get_closest_marker("compiles_ahead"):
        yield
    else:
        with mock.patch("varattn.backends.triton.compiler.compile_ahead"):
            yield


@pytest.fixture(params=TARGETS)
def target(request):
    """Each backend, on the GPU where there is one."""
    with target_named(request.param, bool(request.node.get_closest_marker("long"))) as ready:
        yield ready


@pytest.fixture
def threads():
    """`threads(n)` sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def matmul():
    """torch's settings for a GPU's products. A test may change `fp32_precision`."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture(params=["llama", "mistral", "qwen2"])
def models(request):
    """A tiny model with eager attention, and the same with ours."""
    from tests.models import pair

    return pair(request.param)


@pytest.fixture
def kernel_calls():
    """A spy on each call of a plan. Its first argument is the Call."""
    with mock.patch.object(ops, "attend", wraps=ops.attend) as spy:
        yield spy


@pytest.fixture
def command(capsys):
    """Runs `varattn` in this process, and gives its exit code, stdout and stderr."""
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def no_records(tmp_path_factory, monkeypatch):
    """A cache with no tuning record, whose compiled kernels the tests share."""
    monkeypatch.setenv("VARATTN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "varattn"))
    shutil.rmtree(tuning.own_folder(), ignore_errors=True)
