import json
from pathlib import Path

import pytest

from tests.models import exercises, save_with_tokenizer


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """A folder in which the recipes' model and data are tiny, and need no network."""
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    Path("data").mkdir()
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("data/train.jsonl").write_text("".join(json.dumps(x) + "\n" for x in exercises(8)))
