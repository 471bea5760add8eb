"""`varattn doctor`."""

import functools
import json
import os
import sys

import pytest
import torch

from tools.gpusim.cuda_driver import CudaDriver, attached
from varattn.backends import cpu
from varattn.cli import doctor


def statuses(out):
    return {x["name"]: x["status"] for x in json.loads(out)["backends"]}


def test_this_machine(command):
    code, out, _ = command("doctor", "--json")
    assert (code, statuses(out)["cpu"], statuses(out)["torch"]) == (0, "ok", "ok")
    assert json.loads(out)["versions"]["torch"] in torch.__version__
    assert all(x["detail"] for x in json.loads(out)["backends"])


@pytest.mark.parametrize(
    ("factor", "status"), [(1.01, "wrong"), (torch.nan, "wrong"), (None, "failed")]
)
def test_a_backend_that_is_wrong_or_raises(command, monkeypatch, factor, status):
    def faulty(build, call, upstream, grads, backward=cpu._backward):
        backward(build, call, upstream, grads)
        grads.dk.mul_(factor)

    monkeypatch.setattr(cpu, "_backward", faulty)
    code, out, _ = command("doctor", "--json")
    assert (code, statuses(out)["cpu"], statuses(out)["torch"]) == (1, status, "ok")


def test_a_missing_kernel_gets_its_cure_and_is_no_failure(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "varattn._cpu", None)
    monkeypatch.setattr(cpu, "_extension", cpu._extension.__wrapped__)
    code, out, _ = command("doctor")
    assert (code, "install GCC or Clang" in out) == (0, True)


def test_a_variable_that_would_fail_every_call(command, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", "fast")
    code, out, _ = command("doctor")
    assert (code, "VARATTN_BACKEND is 'fast'" in out) == (1, True)


def errors_on_a_stand_in(parent, backend, device, dtypes):
    assert (os.getpid() != parent) == (backend == "hopper")
    with attached(CudaDriver("sm_90", multiprocessors=2)):
        return {dtypes[0]: doctor._error(backend, device, dtypes[0])}


@pytest.mark.parametrize(("seconds", "code", "status"), [(600, 0, "ok"), (0, 1, "failed")])
def test_hopper_is_checked_in_a_child_process(command, monkeypatch, seconds, code, status):
    def examine(name, examine=doctor._examine):
        if name != "hopper":
            return examine(name)
        with attached(CudaDriver("sm_90")):
            return examine(name)

    monkeypatch.setattr(doctor, "_examine", examine)
    monkeypatch.setattr(doctor, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(doctor, "_CHILD_SECONDS", seconds)
    monkeypatch.setattr(doctor, "_errors", functools.partial(errors_on_a_stand_in, os.getpid()))
    got, out, _ = command("doctor", "--json")
    assert (got, statuses(out)["hopper"], statuses(out)["cpu"]) == (code, status, "ok")
