"""Trainer with DeepSpeed's Ulysses on two processes, against one. This file is the worker too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from training import manual

from tests.models import examples, tiny, with_labels

ROWS = [{"input_ids": row} for row in examples([9, 20, 3, 12])]


def losses(attention, collate, **arguments):
    """Every step takes all the rows."""
    arguments |= {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "max_grad_norm": 0}
    arguments |= {"per_device_train_batch_size": 1, "save_strategy": "no"}
    arguments |= {"lr_scheduler_type": "constant"}
    settings = transformers.TrainingArguments("out", **arguments)
    trainer = transformers.Trainer(tiny("llama", attention), settings, collate, ROWS)
    trainer.train()
    return [x["loss"] for x in trainer.state.log_history if "loss" in x]


def test_trainer_has_one_processs_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", __file__]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    want = losses("sdpa", lambda _: with_labels([row["input_ids"] for row in ROWS]))
    assert json.loads(Path("0.json").read_text()) == pytest.approx(want, abs=1e-5)


if __name__ == "__main__":
    exec(manual("DeepSpeed's Ulysses", "python"), names := {})
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    config["gradient_clipping"] = 0.0
    flatten = transformers.DataCollatorWithFlattening()
    got = losses(
        "varattn",
        lambda _: flatten(ROWS),
        parallelism_config=names["parallelism"],
        deepspeed=config,
    )
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(got))
