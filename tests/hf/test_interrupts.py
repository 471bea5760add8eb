"""Ctrl-C, an exception or a failed export leaves nothing behind for a later call."""

import contextlib
from unittest import mock

import peft
import pytest
import torch

import varattn
from tests import models as batches
from tests.models import assert_close, examples, flattened, gradients, padded, pair, with_labels
from varattn import internals
from varattn.hf.attention import layer
from varattn.hf.forward.call import thread

ROWS, LATER = examples([9, 4, 6]), examples([3, 9, 7], 1)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    torch.compiler.reset()
    yield
    assert thread.now.call is None


@contextlib.contextmanager
def stopped_midway(error=KeyboardInterrupt):
    """It stops inside attention, as a hook of ours would keep autopack from packing."""

    @torch.compiler.disable
    def stop(*_):
        raise error

    with mock.patch.object(layer, "_broadcast", stop), pytest.raises(error):
        yield


@pytest.fixture(params=["packed", "autopacked", "compiled", "exported"])
def stopped(request):
    """A model with eager attention, and the same with ours, whose last call did not end."""
    eager, ours = pair("llama", use_cache=False)
    if request.param == "exported":
        with stopped_midway(ZeroDivisionError):
            torch.export.export(ours, (), flattened(ROWS))
    elif request.param == "autopacked":
        with stopped_midway():
            varattn.autopack(ours)(**with_labels(ROWS))
    else:
        call = torch.compile(ours, backend="eager") if request.param == "compiled" else ours
        with stopped_midway():
            call(**flattened(ROWS))
    return eager, ours


def test_the_same_model(stopped):
    eager, ours = stopped
    assert_close(ours(**with_labels(LATER)).loss, eager(**with_labels(LATER)).loss)


def test_its_own_head(stopped):
    eager, ours = stopped
    hidden = torch.randn(3, 9, 48)
    assert_close(ours.lm_head(hidden), eager.lm_head(hidden))
    assert not internals.hook_tables(ours.modules())


def test_its_own_backbone(stopped):
    batch = padded(LATER)
    real = batch["attention_mask"].bool()
    want, got = (x.model(**batch).last_hidden_state[real] for x in stopped)
    assert_close(got, want)


@pytest.mark.parametrize("how", ["plain", "compiled", "checkpointed"])
def test_another_model(stopped, how):
    eager, ours = pair("llama", use_cache=False)
    if how == "compiled":
        ours.compile(backend="eager", fullgraph=True)
    if how == "checkpointed":
        ours.gradient_checkpointing_enable()
    assert_close(gradients(ours, flattened(LATER)), gradients(eager, with_labels(LATER)))


def test_a_model_that_was_compiled_before():
    stopped, (eager, ours) = varattn.autopack(pair("llama")[1]), pair("llama", use_cache=False)
    ours.compile(backend="eager", fullgraph=True)
    for _ in range(2):
        assert_close(ours(**flattened(LATER)).loss, eager(**with_labels(LATER)).loss)
        with stopped_midway():
            stopped(**with_labels(ROWS))


def test_generating_after_training_with_adapters():
    eager, ours = pair("llama")
    wrapped = varattn.autopack(peft.get_peft_model(ours, peft.LoraConfig()))
    with stopped_midway():
        wrapped(**with_labels(ROWS))
    batch = padded(LATER, side="left") | {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(wrapped.generate(**batch), eager.generate(**batch))
