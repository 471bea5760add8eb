import pytest

from varattn.hf import models
from varattn.hf.masks import interface
from varattn.hf.mixers import table


@pytest.fixture
def no_rows(monkeypatch):
    """The types that need rows then stand for new ones, of which varattn knows nothing."""
    monkeypatch.setattr(models, "PACKING_TYPES", models.PACKING_TYPES - table.AROUND_MIXERS)
    monkeypatch.setattr(interface, "COMPUTE_ON_MASKS", frozenset())
    for name in ("AROUND_MIXERS", "BY_LAYER", "CAUSAL"):
        monkeypatch.setattr(table, name, frozenset())
