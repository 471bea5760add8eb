"""Each way of installing runs a packed training step from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import ROOT
from varattn.backends import tuning

MAIN_JOB = """
import sys, warnings
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, LlamaConfig
config = LlamaConfig(vocab_size=8, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
                     num_attention_heads=2)
model = AutoModelForCausalLM.from_config(config, attn_implementation="varattn")
examples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
with warnings.catch_warnings(record=True) as caught:
    model(**DataCollatorWithFlattening()(examples)).loss.backward()
import varattn
print(varattn.__file__.startswith(sys.prefix), all(p.grad.any() for p in model.parameters()),
      sum("C++ kernel is missing" in str(w.message) for w in caught))
"""
COMPILE_CUDA = """
import os, sys
from varattn.backends import tuning
from varattn.backends.cuda import compiler, variants
from varattn.backends.hopper.variants import FORWARD, Variant
os.environ["VARATTN_CACHE_DIR"] = os.environ["PATH"] = "empty"
turing = compiler.image_of(variants.Variant("varattn_fwd", False, 8, 8, 1), "sm_75")
hopper = compiler.image_of(Variant.of(FORWARD, False, 64, 1, False), "sm_90a")
print(compiler.__file__.startswith(sys.prefix), turing[1:4].decode(), hopper[1:4].decode(),
      tuning.identity("")["kernels"])
"""


def run(*command, cwd, check=True, **variables):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": tools, "VARATTN_REQUIRE_NATIVE": "1", **variables}
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """The project's files, with nothing built."""
    junk = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return Path(shutil.copytree(ROOT, tmp_path / "source", ignore=junk))


class Environment:
    """A new virtual environment. It borrows our dependencies, so it needs no network."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.packages = next(folder.glob("lib/*/site-packages"))
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, what, **how):
        flags = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
        return run(self.python, "-m", "pip", "install", *flags, what, cwd=self.folder, **how)

    def main_job(self):
        return run(self.python, "-c", MAIN_JOB, cwd=self.folder).stdout.strip()


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def test_a_wheel_built_from_the_sdist(source, environment):
    record = Path("varattn", "backends", "records", "a-card.json")
    (source / record).parent.mkdir(exist_ok=True)
    (source / record).write_text("{}")
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    environment.install(next(source.glob("dist/*.whl")))
    assert environment.main_job() == "True True 0"
    compiled = run(environment.python, "-c", COMPILE_CUDA, cwd=environment.folder)
    assert compiled.stdout == f"True ELF ELF {tuning.identity('')['kernels']}\n"
    assert (environment.packages / record).exists()
    assert "compare" in run(environment.folder / "bin" / "varattn", "--help", cwd="/").stdout


def test_from_git_without_openmp(source, environment):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m.", cwd=source)
    environment.install(f"git+{source.as_uri()}", CMAKE_ARGS="-DVARATTN_OPENMP=OFF")
    assert environment.main_job() == "True True 0"


def test_with_no_compiler(source, environment):
    missing = {"CC": "/no/compiler", "CXX": "/no/compiler"}
    refused = environment.install(source, check=False, **missing)
    assert refused.returncode
    assert "CPU kernel did not build" in refused.stdout + refused.stderr
    environment.install(source, VARATTN_REQUIRE_NATIVE="0", **missing)
    assert environment.main_job() == "True True 1"


def test_an_editable_install_whose_checkout_has_moved(source, environment):
    environment.install(f"--editable={source}", VARATTN_REQUIRE_NATIVE="0", CXX="/no/compiler")
    source.rename(source.with_name("moved"))
    code = "import sys, torch, transformers.models.llama.modeling_llama as m\n"
    code += "print(sys.modules['_varattn_hook'].__file__.startswith(sys.prefix))"
    done = run(environment.python, "-c", code, cwd=environment.folder)
    assert (done.stdout, "reinstalled if its folder has moved" in done.stderr) == ("True\n", True)
