"""The promise, on drawn scripts: padded eager attention's result, or an error from varattn."""

import copy
import random
import warnings

import peft
import pytest
import torch

import varattn
from tests import models as batches
from tests.models import examples, padded
from tools.model_matrix import tiny
from varattn.hf import user_code
from varattn.hf.autopack import causes, stage
from varattn.hf.forward import arguments, in_rows
from varattn.hf.forward.batch import cache_in
from varattn.hf.masks import plan

SEEDS = range(60)
KINDS = ["llama", "mistral", "gpt2", "gemma2", "mixtral", "roberta", "lfm2"]
PACKED = ["position_ids", "cu_seq_lens_q", "seq_idx", "attention_mask"]
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    warnings.simplefilter("ignore")


class Script:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.kind, self.form = rng.choice(KINDS), rng.choice([*PACKED, *["left", "right"] * 3])
        self.adapter = rng.choice([None, None, None, "lora", "lora", "prompt"])
        self.hook = rng.choice([None, None, "embedding", "layer"])
        self.dropout, self.checkpointing, self.steps = (rng.random() < 0.25 for _ in range(3))
        prompt, *ends = examples([rng.choice([0, 18]), *rng.choices(range(1, 12), k=3)], seed)
        self.rows = [prompt + end for end in [*ends, ends[0]]]  # one is there twice
        self.is_packed, self.has_stepped = self.form in PACKED, False

    def model(self, attention):
        config = tiny.tiny_config(self.kind, num_hidden_layers=2, layer_types=self._layers())
        model = tiny.tiny_model(config, attention)
        for module in model.modules():
            module.p = 0  # as TRL turns dropout off
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        self._hook(model)
        torch.manual_seed(0)
        if self.adapter:
            model = peft.get_peft_model(model, ADAPTERS[self.adapter]())
        return model.train()

    def _layers(self):
        kinds = {"lfm2": "conv", "gemma2": "sliding_attention"}
        return [kinds[self.kind], "full_attention"] if self.kind in kinds else None

    def _hook(self, model):
        """Where the batch comes padded, a hook may tell its rows apart."""

        def scale(module, args, x):
            return x * (1.5 if self.is_packed else torch.linspace(1, 2, len(x))[:, None, None])

        norms = (x for x in model.base_model.modules() if "Norm" in type(x).__name__)
        if self.hook:
            where = model.get_input_embeddings() if self.hook == "embedding" else next(norms)
            where.register_forward_hook(scale)

    def results(self, model, packs):
        batch = batches.with_labels(self.rows, "right" if self.is_packed else self.form)
        real, extra = batch["attention_mask"].bool(), 2 * (self.adapter == "prompt")
        if packs:
            batch = batches.in_one_form(self.form, self.rows)
            batch["labels"], real = batch["input_ids"], batch["input_ids"] > 0
        output = model(**batch)
        weights = [x for x in model.parameters() if x.requires_grad]
        gradients = torch.autograd.grad(output.loss, weights, materialize_grads=True)
        results = [output.loss, output.logits[:, extra:][real], *gradients]
        if self.steps and not extra and (cache := cache_in(output)) is not None:
            self.has_stepped = True
            mask = torch.nn.functional.pad(real, (0, 1), value=True)
            step = torch.full_like(mask[:, :1], 7, dtype=torch.long)
            results.append(model(step, attention_mask=mask, past_key_values=cache).logits)
        return results

    def holds(self):
        """Whether the result is "right" or "wrong", or varattn "raised" an error."""
        ours = self.model("varattn")
        ours = ours if self.is_packed else varattn.autopack(ours)
        want = self.results(self.model("eager"), False)
        try:
            got = self.results(ours, self.is_packed)
        except NotImplementedError as error:
            return "raised" if self.is_packed and "varattn cannot take" in str(error) else "wrong"
        self.stayed_padded = bool(varattn.stats(ours).padded.keys() - {stage._CONTINUES})
        agree = (
            x.shape == y.shape and (x - y).abs().max() <= 2e-5 + 2e-4 * y.abs().max()
            for x, y in zip(got, want, strict=True)
        )
        return "right" if all(agree) and self._draws_for_each_row(ours) else "wrong"

    def _draws_for_each_row(self, model):
        """Dropout draws other bits than eager's, so only this much can be compared."""
        if not self.dropout or self.is_packed or self.hook:
            return True
        model = copy.deepcopy(model)
        for module in model.modules():
            module.p = 0.2
            if type(getattr(module, "attention_dropout", None)) is float:
                module.attention_dropout = 0.2
        batch = padded(self.rows, self.form)
        logits = model(**batch).logits[:, -batch["input_ids"].shape[1] :]
        first, again = logits[[0, -1]][:, batch["attention_mask"][0].bool()][:, :16]
        return len(first) < 9 or not torch.allclose(first, again, atol=1e-4)

    @property
    def cannot_be_packed(self):
        return self.is_packed and (self.adapter == "prompt" or self.has_stepped)


@pytest.mark.parametrize("seed", SEEDS)
def test_it_holds(seed):
    script = Script(seed)
    assert script.holds() == ("raised" if script.cannot_be_packed else "right"), vars(script)
    if not script.is_packed:  # staying padded would keep the promise too easily
        has_a_cause = script.adapter == "prompt" or script.hook == "layer"
        assert script.stayed_padded == has_a_cause, vars(script)


@pytest.mark.parametrize(
    ("module", "name", "leak", "needs"),
    [
        (plan, "with_their_cuts", lambda *_: None, lambda x: x.is_packed),
        (arguments, "labels", lambda _: {}, lambda x: x.is_packed),
        (
            in_rows,
            "_around_mixers",
            lambda call, proceed: proceed(call),
            lambda x: x.kind == "lfm2",
        ),
        (user_code, "own_hook", lambda _: None, lambda x: x.hook),
        (causes, "draws_at_random", lambda *_: False, lambda x: x.dropout),
    ],
    ids=["attention", "labels", "convolution", "hooks", "dropout"],
)
def test_control_a_planted_leak_breaks_it(module, name, leak, needs, monkeypatch):
    monkeypatch.setattr(module, name, leak)
    assert any(script.holds() == "wrong" for script in map(Script, SEEDS) if needs(script))
