"""A whole model under torch.func, the FLOP counter, tracing and ONNX."""

import io

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import models as batches
from tests.models import assert_close, examples, in_one_form, padded, pair, with_labels

ROWS = examples([9, 4, 6])


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    torch.compiler.reset()


class TestTorchTools:
    @pytest.mark.parametrize("form", ["plain", "padded", "position_ids", "cu_seq_lens_q"])
    def test_per_example_gradients(self, form):
        eager, ours = pair("llama", use_cache=form == "position_ids")
        packs = [examples(lengths, seed) for seed, lengths in enumerate([[2, 7], [5, 4]])]
        if form == "plain":
            packs = [[a + b] for a, b in packs]
            each = [{"input_ids": torch.tensor(rows)} for rows in packs]
        elif form == "padded":
            packs = [examples([7, 2]), examples([4, 7], 1)]
            each = [with_labels(rows) for rows in packs]
        else:
            each = [in_one_form(form, rows) for rows in packs]

        def loss(weights, batch):
            return torch.func.functional_call(
                ours, weights, (), {"labels": batch["input_ids"], **batch}
            ).loss

        weights = {name: x.detach() for name, x in ours.named_parameters()}
        stacked = {name: torch.stack([x[name] for x in each]) for name in each[0]}
        got = torch.vmap(torch.func.grad(loss), (None, 0))(weights, stacked)
        for i, rows in enumerate(packs):
            want = batches.gradients(eager, with_labels(rows))
            assert_close({name: x[i] for name, x in got.items()}, want)
            assert_close(torch.func.grad(loss)(weights, each[i]), want)

    @pytest.mark.parametrize("compiled", [False, True])
    def test_flops(self, compiled):
        model = pair("llama", num_hidden_layers=1)[1]
        if compiled:
            model = torch.export.export(model, (), padded(ROWS) | {"use_cache": False}).module()
        with FlopCounterMode(display=False) as counter:
            model(**padded(ROWS), use_cache=False)
        counts = counter.get_flop_counts()["Global"].items()
        assert [n for op, n in counts if "varattn" in str(op)] == [4 * 48 * 9 * (9 + 4 + 6)]

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize("tool", ["jit.trace", "onnx", "onnx by dynamo"])
    def test_tracing_and_onnx_are_refused(self, tool):
        class Logits(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = pair("llama", num_hidden_layers=1, use_cache=False)[1]

            def forward(self, ids, mask):
                return self.model(ids, attention_mask=mask).logits

        inputs = tuple(padded(ROWS).values())
        run = torch.jit.trace
        if tool != "jit.trace":
            run = lambda *x: torch.onnx.export(*x, io.BytesIO(), dynamo=tool != "onnx")  # noqa: E731
        with pytest.raises(RuntimeError, match=r'varattn.*attn_implementation="sdpa"'):
            run(Logits(), inputs)
