"""What varattn leaves in a process and on a model, and how a model comes to be wrapped."""

import gc
import logging
import pickletools
import threading
import weakref
import zipfile

import pytest
import torch
import transformers

import varattn
from tests.models import assert_close, examples, flattened, pair, tiny, with_labels
from tests.project.test_imports import python

ROWS = examples([9, 4, 6])
MODEL = """
import sys, torch, transformers
config = transformers.LlamaConfig(vocab_size=8, hidden_size=16, intermediate_size=8,
                                  num_hidden_layers=1, num_attention_heads=2)
ids, positions = torch.tensor([[1, 2, 1, 2]]), torch.tensor([[0, 1, 0, 1]])
"""


def test_a_process_that_never_chooses_varattn_runs_none_of_it():
    code = """
import varattn, peft
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig())
def ours_in_a_pass():
    model(ids)  # this imports what it needs
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_globals.get("__name__") or ""))
    model(ids)
    sys.setprofile(None)
    return any("varattn" in name for name in names)
tables = vars(torch.nn.modules.module)
print(ours_in_a_pass(), any(x for name, x in tables.items() if name.startswith("_global")))
model.set_attn_implementation("varattn")
print(ours_in_a_pass())
"""
    out, err = python(MODEL + code)
    assert out == "False False\nTrue", err


def test_a_name_that_is_set_by_hand_and_peft_that_is_imported_later():
    code = """
model = transformers.LlamaForCausalLM(config)
model.config._attn_implementation = "varattn"
print(torch.allclose(model(ids, position_ids=positions, labels=ids).loss,
                     model(ids[:, :2], labels=ids[:, :2]).loss))
import peft
prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
model = peft.get_peft_model(model, prompts)
model.forward(ids, position_ids=positions)
"""
    out, err = python(MODEL + code)
    assert (out, "prompt tuning, or a cached prefix" in err) == ("True", True), err


def test_a_pickle_names_one_function_of_ours_and_is_wrapped_where_it_loads(tmp_path):
    model = varattn.autopack(tiny("llama").cpu())
    torch.save(model, path := tmp_path / "model.pt")
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(x for x in archive.namelist() if x.endswith("data.pkl")))
    names = {x for op, x, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert {x for x in names if "varattn" in x} == {"varattn.migrations restore"}
    code = f"""
import torch
model = torch.load({str(path)!r}, weights_only=False)
model.forward(torch.tensor([[1, 2, 3], [4, 0, 0]]), torch.tensor([[1, 1, 1], [1, 0, 0]]))
import varattn
print(varattn.stats(model).tokens)
"""
    assert python(code, VARATTN_AUTOLOAD="0")[0] == "4"


def test_a_class_whose_forward_is_replaced_later(monkeypatch):
    def forward(self, input_ids, position_ids=None, labels=None, **_):
        logits = self.lm_head(self.model(input_ids, position_ids=position_ids)[0])
        return logits if labels is None else self.loss_function(logits, labels, logits.shape[2])

    (eager, ours), batch = pair("llama"), flattened(ROWS)
    want = eager(**with_labels(ROWS)).loss
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    assert_close(ours(**batch | {"labels": batch["input_ids"]}), want)


def test_only_the_text_of_a_model_may_choose_it():
    from tools.model_matrix import tiny as matrix

    config, batch = matrix.tiny_config("llava", matrix.IMAGE_TEXT), flattened(ROWS)
    eager, ours = (
        matrix.tiny_model(config, name, matrix.IMAGE_TEXT).to(batch["labels"].device)
        for name in ("eager", {"text_config": "varattn"})
    )
    batch["labels"] = batch["input_ids"]
    assert_close(ours(**batch).loss, eager(**with_labels(ROWS)).loss)


def test_a_model_is_freed_at_once_and_holds_no_batch():
    model, batch = varattn.autopack(tiny("llama")), with_labels(ROWS)
    gc.disable()
    try:
        logits = weakref.ref(model(**batch).logits)
        left = [weakref.ref(model), weakref.ref(batch.pop("labels")), logits]
        del model
        assert [x() is None for x in left] == [True] * 3
    finally:
        gc.enable()


def test_threads_share_a_model():
    eager, ours = tiny("llama"), varattn.autopack(tiny("llama"))
    each, results = [with_labels(examples([9, 2, 6 + n % 2], n)) for n in range(4)], {}

    @torch.no_grad()
    def run(number):
        batch = {name: x for name, x in each[number].items() if name != "labels"}
        results[number] = [ours(**batch).logits[:, :2] for _ in range(20)]

    threads = [threading.Thread(target=run, args=(n,)) for n in range(4)]
    [x.start() for x in threads], [x.join() for x in threads]
    for number, batch in enumerate(each):
        assert_close(results[number], [eager(**batch).logits[:, :2]] * 20)
    assert (varattn.stats(ours).passes, ours.lm_head._forward_hooks) == (80, {})


def test_the_logger_names_the_backend_and_its_tiles(target, caplog):
    q = torch.ones(4, 1, 64, dtype=torch.float16, device=target.device)
    with caplog.at_level(logging.DEBUG, "varattn"):
        varattn.varlen_attention(
            q, q, q, torch.tensor([0, 4], device=q.device), backend=target.backend
        )
    (message,) = (x.getMessage() for x in caplog.records if x.name == "varattn")
    assert f"backend {target.backend!r}" in message
    assert ("Tile(" in message) == (target.backend not in ("cpu", "torch"))


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="a later varattn"):
        varattn.migrations.restore(4, transformers.LlamaModel)
