"""The choice of backend."""

import sys
import warnings
from unittest import mock

import pytest
import torch
import triton

import varattn
from tests.gpusim.driver import StandInDriver, active
from tests.problem import boundaries
from varattn import backends
from varattn.backends import cpu, portable


@pytest.fixture(autouse=True)
def _forgetful(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    yield
    cpu._extension.cache_clear()
    backends.triton._why_not_installed.cache_clear()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "kernels_for", lambda x: ("triton",))
    backends.triton._why_not_installed.cache_clear()


def run(size=16, dtype=torch.float32, **how):
    """Whether the "torch" backend took the call."""
    q = torch.ones(5, 1, size, dtype=dtype)
    with mock.patch.object(portable, "forward", wraps=portable.forward) as spy:
        torch.testing.assert_close(varattn.varlen_attention(q, q, q, boundaries([5]), **how), q)
    return spy.called


def assert_falls_back_with_one_warning(words, **how):
    with pytest.warns(RuntimeWarning, match=words) as caught:
        assert [run(**how), run(**how)] == [True, True]
    assert len(caught) == 1


def test_the_argument_beats_the_environment_which_beats_the_default(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert not run()
        monkeypatch.setenv("VARATTN_BACKEND", "torch")
        assert run()
        assert not run(backend="cpu")
    monkeypatch.setenv("VARATTN_BACKEND", "fast")
    with pytest.raises(ValueError, match="VARATTN_BACKEND is 'fast'"):
        run()


@pytest.mark.parametrize(
    ("how", "words"), [({"size": 512}, "head size is 512"), ({"dtype": torch.float64}, "float64")]
)
def test_past_the_kernels_limits(how, words):
    assert_falls_back_with_one_warning(words, **how)
    for backend in ("cpu", "triton"):
        with pytest.raises(ValueError, match=words):
            run(backend=backend, **how)


def test_cuda_refuses_cpu_tensors():
    with pytest.raises(ValueError, match="'cuda', which cannot run this call: the tensors are on"):
        run(backend="cuda")


def test_no_cpu_kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "varattn._cpu", None)
    cpu._extension.cache_clear()
    assert_falls_back_with_one_warning("install GCC or Clang")


@pytest.mark.usefixtures("as_on_a_gpu")
class TestWhenTritonCannotRun:
    def test_missing(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", None)
        assert_falls_back_with_one_warning("Triton does not import")

    def test_too_old(self, monkeypatch):
        monkeypatch.setattr(triton, "__version__", "3.5.1")
        assert_falls_back_with_one_warning("Triton is 3.5.1")

    def test_on_a_t4(self):
        with active(StandInDriver("sm_75")):
            assert_falls_back_with_one_warning("no tensor cores on sm_75")

    @pytest.mark.parametrize("step", ["get_current_device", "launcher_cls"])
    def test_with_no_c_compiler(self, step):
        driver = StandInDriver("sm_80")
        errors = [RuntimeError(f"Failed to find C compiler for {n}.c") for n in range(9)]
        setattr(driver, step, mock.Mock(side_effect=errors))
        with active(driver):
            assert_falls_back_with_one_warning("Failed to find C compiler")
            with pytest.raises(ValueError, match="Failed to find C compiler"):
                run(backend="triton")
