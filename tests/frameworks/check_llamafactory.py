import json
from pathlib import Path

import pytest
import yaml
from training import manual, train

JOB = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M", "stage": "sft", "do_train": True}
JOB |= {"finetuning_type": "full", "dataset": "sums", "template": "empty", "cutoff_len": 128}
JOB |= {"max_steps": 4, "logging_steps": 1, "learning_rate": 0.01, "report_to": "none"}


def llamafactory(name, **changes):
    config = yaml.safe_load(manual("LLaMA-Factory", "yaml")) | JOB | {"output_dir": name, **changes}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config))
    return train(name, "llamafactory.cli", "train", f"{name}.yaml")


def test_neat_packing_has_sdpas_losses(project):
    Path("data/dataset_info.json").write_text(json.dumps({"sums": {"file_name": "train.jsonl"}}))
    ours, theirs = llamafactory("ours"), llamafactory("theirs", flash_attn="sdpa")
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    assert (len(ours.losses), theirs.boundaries) == (4, [])
    assert min(map(len, ours.boundaries)) > 2
