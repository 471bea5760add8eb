"""The choice of backend."""

import contextlib
import sys
import warnings
from unittest import mock

import pytest
import torch
import triton
from cuda.bindings.driver import CUresult

import varattn
from tests.problem import boundaries
from tools.gpusim.cuda_driver import CudaDriver, attached
from tools.gpusim.driver import StandInDriver, active
from tools.gpusim.interpreter import interpreted
from varattn import backends, diagnostics
from varattn.backends import cpu, cuda, portable
from varattn.backends.cuda import compiler
from varattn.backends.launch import Launch


@pytest.fixture(autouse=True)
def _forgetful(monkeypatch):
    monkeypatch.setattr(diagnostics, "warned", set())
    yield
    cpu._extension.cache_clear()
    backends.triton._why_not_installed.cache_clear()
    cuda._why_not_installed.cache_clear()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "kernels_for", lambda x: ("triton",))
    backends.triton._why_not_installed.cache_clear()


def run(size=16, dtype=torch.float32, **how):
    """Whether the "torch" backend took the call."""
    q = torch.ones(5, 1, size, dtype=dtype)
    with mock.patch.object(Launch, "forward", autospec=True, side_effect=Launch.forward) as spy:
        torch.testing.assert_close(varattn.varlen_attention(q, q, q, boundaries([5]), **how), q)
    return spy.call_args.args[0].backend is portable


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
    ("how", "words"), [({"size": 513}, "head size is 513"), ({"dtype": torch.float64}, "float64")]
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


@contextlib.contextmanager
def on_nvidia(arch):
    """The automatic choice, as for tensors on this card."""
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=divmod(int(arch[3:]), 10)),
        mock.patch.multiple(backends, kernels_for=backends._kernels_for_gpu.__wrapped__),
        attached(CudaDriver(arch, multiprocessors=40)) as driver,
    ):
        yield driver


class TestWithTheCudaBackend:
    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_a_t4_takes_float16_in_silence_and_needs_no_triton(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", None)
        with on_nvidia("sm_75") as driver:
            assert not run(dtype=torch.float16)
        assert [launch.name for launch in driver.launches] == ["varattn_fwd"]

    @pytest.mark.parametrize(
        ("how", "words"),
        [
            ({"dtype": torch.float32}, "no torch.float32 kernel for sm_75; use torch.float16, "),
            ({"dtype": torch.bfloat16}, "no torch.bfloat16 kernel for sm_75; use torch.float16, "),
            ({"dtype": torch.float16, "size": 264}, "is 264; use heads of at most 256"),
        ],
    )
    def test_what_a_t4_cannot_do(self, how, words):
        with on_nvidia("sm_75"):
            assert_falls_back_with_one_warning(words, **how)
            with pytest.raises(ValueError, match=words):
                run(backend="cuda", **how)

    def test_a_newer_card_prefers_triton(self):
        with on_nvidia("sm_80") as driver, interpreted() as triton_run:
            assert not run(dtype=torch.float16)
        assert (len(driver.launches), len(triton_run.launches)) == (0, 1)

    def test_a_newer_card_without_triton(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", None)
        backends.triton._why_not_installed.cache_clear()
        with on_nvidia("sm_86") as driver:
            with pytest.warns(RuntimeWarning, match="its 'cuda' backend.*Triton does not") as seen:
                assert [run(dtype=torch.bfloat16), run(dtype=torch.float16)] == [False, False]
            assert (len(seen), len(driver.launches)) == (1, 2)
            assert_falls_back_with_one_warning("Triton does not.*float16 or torch.bfloat16")

    def test_a_v100(self):
        with on_nvidia("sm_70"):
            assert_falls_back_with_one_warning("this GPU is sm_70", dtype=torch.float16)

    def test_no_bindings(self, monkeypatch):
        with on_nvidia("sm_75"):
            monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
            cuda._why_not_installed.cache_clear()
            assert_falls_back_with_one_warning("does not import.*'cuda' extra", dtype=torch.float16)

    def test_no_nvrtc(self, monkeypatch):
        missing = mock.Mock(side_effect=RuntimeError("Failure finding libnvrtc.so"))
        monkeypatch.setattr(compiler, "nvrtc", mock.Mock(nvrtcCreateProgram=missing))
        with on_nvidia("sm_75"):
            assert_falls_back_with_one_warning("libnvrtc.so.*'cuda' extra", dtype=torch.float16)

    def test_a_driver_older_than_nvrtc(self):
        with on_nvidia("sm_75") as driver:
            driver.cuModuleLoadData = lambda image: (CUresult.CUDA_ERROR_INVALID_IMAGE, None)
            assert_falls_back_with_one_warning("INVALID_IMAGE.*update the", dtype=torch.float16)

    def test_an_amd_card_is_never_offered_it(self, monkeypatch):
        monkeypatch.setattr(torch.version, "hip", "7.0")
        assert backends._kernels_for_gpu.__wrapped__(0) == ("triton",)
