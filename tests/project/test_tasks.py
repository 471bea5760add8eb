"""Each recipe for other models gives the padded script's results, from fewer tokens.

The models are tiny stand-ins. With `--pretrained` they are the real ones, which it downloads.
"""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import varattn
from tests import ROOT
from tests.models import exercises, save_with_tokenizer
from tools.model_matrix import tiny

START, *BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tasks.md").read_text(), re.S)
NAMES = ("images", "t5", "sentences", "reranker", "classifier", "reward", "scoring")
RECIPES = dict(zip(NAMES, BLOCKS, strict=True))


def save_stand_ins():
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        save_with_tokenizer("HuggingFaceTB/SmolLM2-135M"), model_max_length=256
    )
    bert, auto = tiny.tiny_config("bert", tiny.MASKED, num_labels=1), transformers
    t5 = tiny.tiny_config("t5", tiny.SEQ2SEQ, decoder_start_token_id=0)
    distilbert = tiny.tiny_config("distilbert", tiny.MASKED)
    for name, maker, config in (
        ("google-t5/t5-small", auto.AutoModelForSeq2SeqLM, t5),
        ("sentence-transformers/all-MiniLM-L6-v2", auto.AutoModel, bert),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", auto.AutoModelForSequenceClassification, bert),
        ("distilbert/distilbert-base-uncased", auto.AutoModel, distilbert),
    ):
        maker.from_config(config).save_pretrained(name)
        tokenizer.save_pretrained(name)

    pictures = auto.AutoImageProcessor.from_pretrained
    name, config = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        tiny.tiny_config("idefics3", tiny.IMAGE_TEXT),
    )
    side = {"longest_edge": config.vision_config.image_size}
    settings = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": side,
        "max_image_size": side,
    }
    config.save_pretrained(name)
    Path(name, "preprocessor_config.json").write_text(json.dumps(settings))
    processor = auto.Idefics3Processor(pictures(name), tokenizer, image_seq_len=4)
    processor.save_pretrained(name)
    config.image_token_id = processor.image_token_id
    auto.AutoModelForImageTextToText.from_config(config).save_pretrained(name)


@pytest.fixture
def _folder(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, exercises(24))))
    if not pytestconfig.getoption("pretrained"):
        save_stand_ins()


def outcome(recipe, autopack):
    """All that the recipe logs or prints, and its model. Dropout is off, so that two runs agree."""
    figures, check_arguments = [], transformers.TrainingArguments.__post_init__

    def with_our_settings(arguments):
        arguments.use_cpu, arguments.logging_steps = True, 1
        check_arguments(arguments)

    def log(trainer, logs, *_):
        figures.extend(logs[x] for x in ("loss", "grad_norm") if x in logs)

    def without_dropout(model):
        for module in model.modules():
            rates = (x for x in ("p", "dropout") if isinstance(vars(module).get(x), float))
            vars(module).update(dict.fromkeys(list(rates), 0.0))
        return autopack(model)

    torch.manual_seed(0)
    with (
        mock.patch.object(transformers.TrainingArguments, "__post_init__", with_our_settings),
        mock.patch.object(transformers.Trainer, "log", log),
        mock.patch.object(varattn, "autopack", without_dropout),
    ):
        exec(START + recipe, names := {"print": lambda x: figures.extend(np.ravel(x).tolist())})
    return figures, names["model"]


@pytest.mark.usefixtures("_folder")
@pytest.mark.filterwarnings("error:varattn")
@pytest.mark.parametrize("name", RECIPES)
def test_in_python(name):
    got, model = outcome(RECIPES[name], varattn.autopack)
    want, _ = outcome(RECIPES[name], lambda model: model)
    assert got
    assert got == pytest.approx(want, rel=1e-3, abs=1e-4)
    counts = varattn.stats(model)
    assert (counts.padded, counts.tokens < counts.slots) == ({}, True)
