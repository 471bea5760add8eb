from pathlib import Path

import pytest
import yaml
from training import manual, train

SMALL = {"sequence_len": 512, "max_steps": 4, "save_steps": 4, "logging_steps": 1}
SMALL |= {"learning_rate": 0.01, "dataset_num_proc": 1, "dataloader_num_workers": 0}


def axolotl(name, **changes):
    config = yaml.safe_load(manual("Axolotl", "yaml")) | SMALL | {"output_dir": name, **changes}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config))
    return train(name, "axolotl.cli.train", f"{name}.yaml")


LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= {f"lora_{name}_kernel": False for name in ("mlp", "qkv", "o")}  # these need a GPU
LORA |= {"seed": 0}  # without one, each run draws its own adapter


@pytest.mark.parametrize("how", [{}, {**LORA, "gradient_checkpointing": True}], ids=["all", "lora"])
def test_the_manuals_yaml_trains_with_sdpas_losses(project, how, monkeypatch):
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "1")
    ours = axolotl("ours", **how)
    theirs = axolotl("theirs", plugins=None, attn_implementation="sdpa", **how)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    assert (len(ours.losses), theirs.boundaries) == (4, [])
    rows = yaml.safe_load(manual("Axolotl", "yaml"))["micro_batch_size"]
    assert min(map(len, ours.boundaries)) > 2 * rows


@pytest.mark.parametrize("how", [{"context_parallel": {"size": 2}}, {"context_parallel_size": 2}])
def test_its_context_parallelism_is_refused(project, how, monkeypatch):
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "1")
    with pytest.raises(AssertionError, match="varattn would attend within each shard"):
        axolotl("ours", **how)
