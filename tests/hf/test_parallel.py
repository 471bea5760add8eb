"""Models whose rows are cut across real processes, against one process."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard

import varattn
from tests import ranks
from tests.models import assert_close, examples, flattened, gradients, tiny, with_labels
from tools.model_matrix.tiny import MASKED, tiny_config, tiny_model
from varattn.hf import LEAK, models
from varattn.hf.parallel.slices import shifted, slice_of

ROWS = examples([9, 20, 1, 12, 3])  # 45 tokens, which no group here divides but for three


def test_on_four_processes():
    ranks.assert_passes(__name__, 4)


def test_a_batch_is_joined_padded_and_shifted_before_the_cut():
    ids = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    positions = torch.tensor([[0, 1, 2], [0, 1, 0], [0, 1, 2]])
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "weights": ids / 2, "n": 3}
    slices = [slice_of(batch, rank, 4) for rank in range(4)]

    def joined(name):
        return torch.cat([x[name] for x in slices], 1).tolist()

    assert joined("input_ids") == [[1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0]]
    assert joined("shift_labels") == [[2, 3, -100, 5, -100, -100, 8, 9, -100, -100, -100, -100]]
    assert joined("weights")[0][-4:] == [4.5, 0, 0, 0]
    for one in slices:
        assert (one["cu_seq_lens_q"].tolist(), one["n"]) == ([0, 3, 5, 6, 9, 12], 3)
    with pytest.raises(ValueError, match="labels must be a tensor with one number for each"):
        slice_of(batch | {"labels": ids[:, 0]}, 0, 4)
    with pytest.raises(ValueError, match="padded on the left"):
        slice_of(with_labels(ROWS, "left"), 0, 4)
    with pytest.raises(ValueError, match="must hold input_ids"):
        slice_of({"input_ids": ids.tolist()}, 0, 4)


def by_hand(batch, group):
    return {name: x.chunk(group.size(), 1)[group.rank()] for name, x in batch.items()}


def compare(model, batch, group, cut=varattn.context_parallel_batch, want=None, items=None):
    """The loss on every rank, the logits, and the mean of the gradients."""
    alone = copy.deepcopy(model).train()
    want = alone(**(want or batch), num_items_in_batch=items)
    want.loss.backward()
    ours = varattn.context_parallel(copy.deepcopy(model), group).train()
    got = ours(**cut(batch, group), num_items_in_batch=items and items / group.size())
    got.loss.backward()
    assert_close(got.loss, want.loss)
    if want.logits.shape[:2] == batch["labels"].shape:
        first, width = group.rank() * got.logits.shape[1], got.logits.shape[1]
        logits = want.logits.flatten(0, 1)[first : first + width]
        assert_close(got.logits[0, : len(logits)], logits)
    for x, y in zip(ours.parameters(), alone.parameters(), strict=True):
        if y.grad is not None:
            distributed.all_reduce(x.grad, group=group)
            assert_close(x.grad / group.size(), y.grad)


def check_against_eager_attention_on_padded_rows():
    for size, family in enumerate(("llama", "qwen2", "mistral", "llama"), 1):
        for group in ranks.groups_of(size):
            compare(tiny(family), flattened(ROWS), group, want=with_labels(ROWS))


def check_every_form_of_batch():
    group, model = distributed.group.WORLD, tiny("qwen2", "varattn")
    even = flattened(examples([9, 20, 1, 12, 2]), return_seq_idx=True)
    ids, labels = even["input_ids"], even["labels"]
    plain = {"input_ids": ids, "labels": labels}
    holes = (torch.arange(44)[None] % 7 != 3).long()
    for batch in (
        plain,
        plain | {"position_ids": even["position_ids"]},
        plain | {"seq_idx": even["seq_idx"]},
        plain | {"attention_mask": even["seq_idx"] + 1},
        plain | {"attention_mask": holes},
        {"inputs_embeds": torch.randn(1, 44, 48), "labels": labels, "seq_idx": even["seq_idx"]},
        plain | {"labels": labels.masked_fill(torch.arange(44) < 40, -100)},  # on one rank alone
    ):
        compare(model, batch, group)
        compare(model, batch, group, by_hand)
    compare(model, flattened(ROWS, return_flash_attn_kwargs=True), group, items=70)
    compare(model, with_labels(ROWS), group)
    compare(model, flattened(examples([2])), group)  # fewer tokens than ranks


def check_the_backbone_by_itself_and_tuples():
    group, batch = distributed.group.WORLD, flattened(examples([9, 20, 15]))
    alone, ours = tiny("llama", "varattn"), varattn.context_parallel(tiny("llama"), group)
    own = varattn.context_parallel_batch(batch, group) | {"return_dict": False}
    assert_close(ours.model(**own)[0], alone.model(**batch)[0].chunk(4, 1)[group.rank()])
    assert_close(ours(**own)[0], alone(**batch).loss)


def check_a_term_beside_the_cross_entropy_keeps_its_weight():
    settings = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=9)
    model = peft.get_peft_model(tiny("llama", "varattn"), settings)
    compare(model, flattened(ROWS), distributed.group.WORLD, items=160)


def check_an_encoder():
    for kind in ("modernbert", "roberta"):
        config = tiny_config(kind, MASKED, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        batch = flattened(ROWS)
        batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] % 3 > 0, -100)
        compare(tiny_model(config, "varattn", MASKED), batch, distributed.group.WORLD)


def check_another_label_to_ignore():
    group, batch = distributed.group.WORLD, flattened(ROWS)
    want, model = tiny("llama")(**with_labels(ROWS)).loss, tiny("llama")
    batch["labels"] = batch["labels"].clamp(min=-1)
    own = varattn.context_parallel_batch(batch, group)
    assert_close(varattn.context_parallel(model, group)(**own, ignore_index=-1).loss, want)


def check_an_unchecked_type_under_fsdp2_when_only_one_rank_packs():
    mesh, eager = distributed.init_device_mesh("cpu", (4,)), tiny("llama")
    model = tiny("llama", "varattn")
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    with mock.patch.object(models, "PACKING_TYPES", frozenset()):
        loss = model(**(with_labels if distributed.get_rank() else flattened)(ROWS)).loss
    loss.backward()
    want = gradients(eager, with_labels(ROWS))
    assert_close({name: x.grad.full_tensor() for name, x in model.named_parameters()}, want)
    assert vars(model)[LEAK] == ""


def check_lora_checkpointing_and_autopack():
    model = varattn.autopack(tiny("llama"))
    model.gradient_checkpointing_enable()
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    compare(peft.get_peft_model(model, settings), flattened(ROWS), distributed.group.WORLD)


def check_compiled_whole_and_by_layer():
    group, batch = distributed.group.WORLD, flattened(ROWS)
    want = tiny("llama", "varattn", num_hidden_layers=1)(**batch).loss
    for by_layer in (False, True):
        model = varattn.context_parallel(tiny("llama", num_hidden_layers=1), group)
        (model.model.layers[0] if by_layer else model).compile(backend="eager")
        assert_close(model(**varattn.context_parallel_batch(batch, group)).loss, want)


def check_fsdp2_on_a_mesh_of_two_dimensions():
    mesh = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    steps = [examples([9, 20, 3, 12, 6], seed) for seed in range(3)]

    def train(model, batch_of, workers):
        optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.2), []
        for rows in steps:
            scored = sum(len(row) - 1 for row in rows) / workers
            losses.append(model(**batch_of(rows), num_items_in_batch=scored).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]
        return torch.stack(losses).detach(), weights

    def own_slice(rows):
        batch = flattened(rows[mesh.get_local_rank("dp") :: 2])
        return varattn.context_parallel_batch(batch, mesh["cp"])

    model = varattn.context_parallel(tiny("qwen2"), mesh["cp"])
    model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    losses, weights = train(model, own_slice, 4)
    distributed.all_reduce(losses, group=mesh.get_group("dp"))
    assert_close((losses / 2, weights), train(tiny("qwen2"), with_labels, 1))
    assert not torch.allclose(weights[1], list(tiny("qwen2").parameters())[1], atol=1e-3)


def check_what_cannot_be_cut_raises():
    group = distributed.group.WORLD
    batch = varattn.context_parallel_batch(flattened(ROWS), group)
    config = tiny("llama").config
    for model, cause in (
        (
            transformers.AutoModelForSequenceClassification.from_config(config),
            "one result for each row",
        ),
        (tiny_model(tiny_config("lfm2"), "eager"), "need all of a document"),
    ):
        with pytest.raises(NotImplementedError, match=cause):
            varattn.context_parallel(model, group)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    own_loss, replaced = tiny("llama"), tiny("llama")
    replaced.forward = lambda **batch: replaced.model(batch["input_ids"])
    own_loss.loss_function = lambda logits, labels, **_: logits.sum()
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, cause in (
        (tiny("llama", rope_parameters=rope, max_position_embeddings=16), "past 16 positions"),
        (peft.get_peft_model(tiny("llama"), prompts), "prompt tuning"),
        (replaced, "how the loss of LlamaForCausalLM divides"),
        (own_loss, "how the loss of LlamaForCausalLM divides"),
        (transformers.GPT2DoubleHeadsModel(tiny_config("gpt2")), "how the loss"),
    ):
        with pytest.raises(NotImplementedError, match=cause):
            varattn.context_parallel(model, group)(**batch)

    with pytest.raises(NotImplementedError, match=r"must be called as model\("):
        replaced.forward(**batch)

    model, ids = varattn.context_parallel(tiny("llama"), group), batch["input_ids"]
    local = torch.tensor([0, ids.shape[1]])
    for changes, kind, cause in (
        ({"use_cache": True}, NotImplementedError, "a cache"),
        ({"attention_mask": torch.ones(1, 1, 12, 12)}, NotImplementedError, "one number for each"),
        ({"input_ids": ids.expand(2, -1)}, ValueError, "one row"),
        ({"cu_seq_lens_q": local, "cu_seq_lens_k": local}, ValueError, "all 48 tokens"),
    ):
        with pytest.raises(kind, match=cause):
            model(**batch | changes)
    with pytest.raises(ValueError, match="ranks disagree on input_ids"):
        model(ids[:, group.rank() :])
    own_batch = flattened(examples([9 + group.rank(), 39 - group.rank()]))
    with pytest.raises(ValueError, match="ranks disagree on cu_seq_lens_q"):
        model(**varattn.context_parallel_batch(own_batch, group))
    assert_close(model.forward(**batch).loss, model(**batch).loss)
    whole = flattened(examples([48]))
    own = by_hand(whole, group)
    with pytest.raises(ValueError, match="leaves out a label at a cut"):
        model(**own, shift_labels=shifted(own["labels"]))
    with pytest.raises(TypeError, match="save_pretrained"):
        pickle.dumps(model)
    with pytest.raises(NotImplementedError, match="enabled=False"):
        model.generate(ids, max_new_tokens=2)
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="attention was changed"):
        model(**batch)
    varattn.context_parallel(model, group, enabled=False)
    assert_close(model(ids).logits, tiny("llama")(ids).logits)


def check_what_is_over_the_whole_row_raises():
    group = distributed.group.WORLD
    ids = torch.ones(1, 16).long()
    batch = varattn.context_parallel_batch({"input_ids": ids, "labels": ids}, group)
    experts = tiny("mixtral", output_router_logits=True)
    encoder = transformers.AutoModel.from_config(tiny_config("bert", MASKED))
    for model, cause in ((experts, "auxiliary loss"), (encoder, "pooler_output")):
        with pytest.raises(NotImplementedError, match=cause):
            varattn.context_parallel(model, group)(**batch)
