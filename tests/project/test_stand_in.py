"""The distribution in stand_in/, from its wheel, in an environment outside the checkout."""

import shutil
import sys

import pytest

from tests import ROOT
from tests.project.test_install import Environment, run

LOOK = """
import importlib.metadata as m, importlib.util as u
spec = u.find_spec("flash_attn")
print(spec and spec.origin.split("/")[-3], [x.version for x in m.distributions(name="flash-attn")])
"""
USE = """
import importlib.metadata, importlib.util, pickle
from unittest import mock
from flash_on_a_cpu import allow_flash_attention_2
allow_flash_attention_2()

import flash_attn, pytest, torch, transformers, varattn.cli.doctor, varattn.ops
from flash_attn import bert_padding
from flash_attn.flash_attn_interface import flash_attn_gpu
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.ops.triton.rotary import apply_rotary

assert flash_attn.__version__ == importlib.metadata.version("flash_attn")
assert "varattn's stand-in" in varattn.cli.doctor._flash_attn()
assert pickle.loads(pickle.dumps(RotaryEmbedding(4))).dim == 4
for line in ("from flash_attn import nothing", "from flash_attn.bert_padding import nothing",
             "import flash_attn.ops.triton.layer_norm", "flash_attn.nothing"):
    with pytest.raises((ImportError, AttributeError), match="not part of varattn's stand-in"):
        exec(line)
assert not hasattr(flash_attn, "nothing") and importlib.util.find_spec("flash_attn.cute") is None

config = transformers.MistralConfig(vocab_size=32, hidden_size=32, intermediate_size=8,
    num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, sliding_window=3)
model = transformers.AutoModelForCausalLM.from_config(
    config, attn_implementation="flash_attention_2")
rows = [[1, 2, 3, 4, 5], [6, 7]]
packed = transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in rows])
ids = torch.tensor([rows[0], [0, 0, 0, *rows[1]]])
with mock.patch.object(varattn.ops, "attend", wraps=varattn.ops.attend) as spy:
    got = [model(**packed).logits[0], model(ids, attention_mask=ids > 0).logits[ids > 0]]
assert [x.args[0].cu_q.tolist() for x in spy.call_args_list] == [[0, 5, 7]] * 2
model.set_attn_implementation("eager")
want = torch.cat([model(torch.tensor([row])).logits[0] for row in rows])
torch.testing.assert_close(got, [want, want])
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = shutil.copytree(ROOT / "stand_in", tmp_path_factory.mktemp("wheel") / "source")
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture
def environment(tmp_path):
    environment = Environment(tmp_path / "environment")
    (environment.packages / "varattn").symlink_to(ROOT / "varattn")
    (environment.packages / "_varattn_hook.py").symlink_to(ROOT / "_varattn_hook.py")
    return environment


def look(environment):
    return run(environment.python, "-c", LOOK, cwd=environment.folder).stdout.strip()


def test_it_runs_transformers_flash_path(wheel, environment):
    environment.install(wheel)
    shutil.copy(ROOT / "tests" / "integrations" / "flash_on_a_cpu.py", environment.folder)
    assert run(environment.python, "-c", USE, cwd=environment.folder).returncode == 0


def test_beside_flash_attn_4_both_import(wheel, environment):
    (cute := environment.packages / "flash_attn" / "cute").mkdir(parents=True)
    (cute / "__init__.py").write_text("from flash_attn.cute.interface import flash_attn_func")
    (cute / "interface.py").write_text("def flash_attn_func(): ...")
    environment.install(wheel)
    script = "import flash_attn.cute as c, flash_attn as f\n"
    script += "print(c.flash_attn_func.__module__, f.flash_attn_func.__module__)"
    found = run(environment.python, "-c", script, cwd=environment.folder).stdout.split()
    assert found == ["flash_attn.cute.interface", "varattn.api.flash_attn"]
    assert look(environment) == "integrations ['2.8.3+varattn']"


def test_a_real_flash_attn_wins_in_either_order_and_nothing_is_left(wheel, environment, tmp_path):
    def files():
        return {x for x in environment.folder.rglob("*") if x.is_file()}

    def pip(*arguments):
        return run(environment.python, "-m", "pip", *arguments, cwd=environment.folder).stdout

    (real := tmp_path / "real" / "flash_attn").mkdir(parents=True)
    (real / "__init__.py").touch()
    (real.parent / "pyproject.toml").write_text('[project]\nname = "flash-attn"\nversion = "2.7"')
    pip("wheel", "--no-build-isolation", "--wheel-dir", tmp_path, real.parent)
    before = files()
    assert look(environment) == "None []"
    environment.install(wheel)
    assert look(environment) == "integrations ['2.8.3+varattn']"
    pip("install", "--no-index", "--find-links", tmp_path, "flash-attn")
    assert look(environment) == "site-packages ['2.7']"
    environment.install(wheel)
    assert look(environment) == "site-packages ['2.7']"
    pip("uninstall", "--yes", "flash-attn", "varattn-flash-attn")
    assert (look(environment), files()) == ("None []", before)
