import shlex

import pytest
import torch
from training import manual, train

JOB = """--model HuggingFaceTB/SmolLM2-135M --model_type llama --template default --use_hf true
--dataset data/train.jsonl --tuner_type full --torch_dtype float32 --learning_rate 0.01
--logging_steps 1 --report_to none --dataloader_num_workers 0 --check_model false --use_cpu true"""


def swift(name, *flags):
    return train(name, "swift.cli.sft", *JOB.split(), "--output_dir", name, *flags)


def test_packing_has_the_losses_of_padding(project):
    """Each step takes all 32 examples, in one packed row or in 32 padded ones."""
    packing = shlex.split(manual("ms-swift", "sh").partition("...")[2])
    ours = swift("ours", *packing, "--max_length", 4096, "--max_steps", 3)
    theirs = swift(
        "theirs", "--attn_impl", "sdpa", "--per_device_train_batch_size", 32, "--max_steps", 3
    )
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    assert ({len(x) - 1 for x in ours.boundaries}, theirs.boundaries) == ({32}, [])


def test_its_sequence_parallelism_is_refused_under_our_name(monkeypatch):
    from swift.sequence_parallel import sequence_parallel

    from tests.models import tiny

    model, ids = tiny("llama", "varattn"), torch.arange(6)[None]
    model(ids)
    monkeypatch.setattr(sequence_parallel, "world_size", 2)  # as its `prepare` does
    with pytest.raises(NotImplementedError, match="ms-swift's sequence_parallel_size"):
        model(ids)
