"""Under torch.compile, `autopack` packs outside the graph, which takes any number of tokens."""

import random

import pytest
import torch

import varattn
from tests import models as batches
from tests.hf.agreement import assert_agree, autopacked, eager, on_varattn, step
from tests.models import examples, flattened, with_labels
from tools.model_matrix import tiny
from tools.model_matrix.media import batch_of

pytestmark = pytest.mark.filterwarnings("error:varattn")


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    torch.compiler.reset()


def compiled(model):
    """It, and a list that gets each graph."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return torch.compile(model, backend=backend), graphs


def uneven(seed):
    """Now and then with a shared prompt, or with no pads at all."""
    rng = random.Random(seed)
    rows = examples([rng.randrange(5, 60) for _ in range(rng.randrange(3, 6))], seed)
    prompt = examples([20], seed)[0] * (seed % 5 == 3)
    return [prompt + row[: 5 if seed == 7 else None] for row in rows]


def test_twenty_uneven_batches_compile_at_most_three_times():
    theirs = eager("llama", num_hidden_layers=2).train()
    ours, graphs = compiled(autopacked(theirs))
    for seed in range(20):
        batch = with_labels(uneven(seed))
        assert_agree(step(ours, batch), step(theirs, batch))
    assert 1 <= len(graphs) <= 3
    assert all("varattn" in graph.code for graph in graphs)
    counts = varattn.stats(ours)
    assert (counts.passes, counts.padded) == (20, {})
    assert counts.tokens < sum(len(row) for seed in range(20) for row in uneven(seed))


@pytest.mark.parametrize("kind", ["lfm2", "bloom"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_mixers_run_between_the_graphs(kind, checkpoints):
    theirs = eager(kind).train()
    ours, graphs = compiled(autopacked(theirs))
    if checkpoints:
        ours.gradient_checkpointing_enable()
    counts = []
    for seed in (0, 1, 2, 4, 5, 6):
        batch = with_labels(uneven(seed))
        assert_agree(step(ours, batch), step(theirs, batch))
        counts.append(len(graphs))
    assert counts[-2] == counts[-1]
    assert graphs or checkpoints  # torch runs a checkpoint in which a graph breaks as it is
    assert varattn.stats(ours).padded == {}


def test_a_packed_batch_of_a_hybrid():
    theirs, rows = eager("lfm2"), uneven(0)
    ours, graphs = compiled(on_varattn(theirs))
    assert_agree(step(ours, flattened(rows)), step(theirs, with_labels(rows)))
    assert graphs
    torch.compiler.reset()
    whole = torch.compile(on_varattn(theirs), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="number of rows cannot vary"):
        whole(**flattened(rows), use_cache=False)


def test_each_layer_compiled_by_itself_and_checkpointed_from_outside():
    theirs, rows = eager("lfm2").train(), uneven(0)
    ours = on_varattn(theirs)
    ours.gradient_checkpointing_enable({"use_reentrant": True})
    for layer in ours.model.layers:
        layer.compile(backend="eager")
    assert_agree(step(ours, flattened(rows)), step(theirs, with_labels(rows)))


@pytest.mark.parametrize("in_place", [False, True])
def test_layers_that_are_each_one_graph_get_no_packed_row(in_place):
    theirs, rows = eager("lfm2"), uneven(0)
    ours = autopacked(theirs)
    for n, layer in enumerate(ours.model.layers):
        if in_place:
            layer.compile(backend="eager", fullgraph=True)
        else:
            ours.model.layers[n] = torch.compile(layer, backend="eager", fullgraph=True)
    batch = with_labels(rows) | {"use_cache": False}
    with pytest.warns(varattn.PerformanceWarning, match="under fullgraph=True; compile"):
        assert_agree([ours(**batch).loss], [theirs(**batch).loss])
    with pytest.raises(RuntimeError, match="model without fullgraph"):
        ours(**flattened(rows), use_cache=False)


@pytest.mark.parametrize(("kind", "family"), [("gemma3", tiny.IMAGE_TEXT), ("t5", tiny.SEQ2SEQ)])
def test_images_and_encoders_with_decoders(kind, family):
    theirs = eager(kind, family)
    (ours, graphs), batch = compiled(autopacked(theirs)), batch_of(theirs, uneven(3), [0] * 3)
    real = batch.get("decoder_attention_mask", batch["attention_mask"]).bool()
    assert_agree([ours(**batch).logits[real]], [theirs(**batch).logits[real]])
    assert graphs
    assert varattn.stats(ours).tokens < varattn.stats(ours).slots
