import json
from pathlib import Path

import checkout  # noqa: F401
import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder in which the manual's model and data are tiny, and need no network."""
    from tests.models import exercises, save_with_tokenizer

    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": tmp_path, "DO_NOT_TRACK": "1"}.items():
        monkeypatch.setenv(name, str(value))
    save_with_tokenizer(tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    rows = [
        {"instruction": x["prompt"], "input": "", "output": x["completion"]} for x in exercises(32)
    ]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


@pytest.fixture
def group_of_two():
    """A process group of size two in one process. Its collectives move no data."""
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield distributed.group.WORLD
    distributed.destroy_process_group()
