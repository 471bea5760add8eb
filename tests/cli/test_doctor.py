"""`varattn doctor`."""

import json
import sys

import pytest
import torch

from varattn.backends import cpu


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
