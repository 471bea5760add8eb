"""A script gives the same results with `autopack` as without, whatever it does to the model."""

import contextlib
import copy
import functools
import types
import warnings

import accelerate
import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.neftune import activate_neftune

import varattn
from tests import models as batches
from tests.models import assert_close, examples, gradients, padded, tiny, with_labels

pytestmark = pytest.mark.filterwarnings("error:varattn")

PROMPT, *ENDS = examples([20, 9, 2, 5])
ROWS = [PROMPT + end for end in ENDS]
SLOTS, REAL, DISTINCT = 3 * 29, 76, 36
REAL_SLOTS = padded(ROWS)["attention_mask"].bool().cpu()


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")


def compare(script, tokens=None, cause=None, family="llama", **changes):
    """`script(model)` with and without autopack, which computes so many tokens or says why not."""
    eager = tiny(family, "sdpa", **changes)
    ours = varattn.autopack(copy.deepcopy(eager))
    torch.manual_seed(0)
    want = script(eager)
    warning = pytest.warns(varattn.PerformanceWarning, match=cause)
    with warning if cause else contextlib.nullcontext():
        torch.manual_seed(0)
        assert_close(script(ours), want)
    assert varattn.stats(ours).tokens == (SLOTS if cause else tokens)


def training(model):
    return gradients(model, with_labels(ROWS))


def steer(hidden):
    return torch.cat([hidden[:, :-1], hidden[:, -1:] + 3], 1)


class Steered(torch.nn.Module):
    def forward(self, hidden):
        return steer(hidden)


class TestHooksAndLayers:
    @pytest.mark.parametrize(
        "kind", ["forward_pre", "forward", "full_backward", "full_backward_pre"]
    )
    @pytest.mark.parametrize("everywhere", [False, True])
    @pytest.mark.filterwarnings("ignore:.*backward hook")
    def test_a_hook_sees_the_padded_rows(self, kind, everywhere):
        def script(model):
            mlp, shapes = model.model.layers[1].mlp, []

            def note(module, given, *_):
                shapes.extend([given[0].shape] if module is mlp else [])

            on = (torch.nn.modules.module, "register_module_") if everywhere else (mlp, "register_")
            with getattr(on[0], f"{on[1]}{kind}_hook")(note):
                return training(model), torch.tensor(shapes)

        compare(script, cause="the hook .*note .line")

    def test_it_packs_again_once_the_hook_is_gone(self):
        model = varattn.autopack(tiny("llama"))
        warning = pytest.warns(varattn.PerformanceWarning, match="remove it")
        with model.model.norm.register_forward_hook(lambda *_: None), warning:
            model(**padded(ROWS))
        model(**padded(ROWS))
        assert varattn.stats(model).tokens == SLOTS + DISTINCT

    @pytest.mark.parametrize("name", ["", "model", "lm_head"])
    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
    def test_a_hook_outside_the_layers_costs_no_packing(self, name, mode):
        def script(model):
            seen = []

            def note(module, args, output):
                x = output if torch.is_tensor(output) else output.get("logits", output[0])
                seen.append(x[REAL_SLOTS])

            model.get_submodule(name).register_forward_hook(note)
            with mode():
                return model(**with_labels(ROWS)).loss, seen

        compare(script, DISTINCT)

    def test_a_hook_that_changes_the_backbones_batch(self):
        def script(model):
            def flip(module, args, given):
                return args, given | {name: given[name].flip(0) for name in padded(ROWS)}

            model.model.register_forward_pre_hook(flip, with_kwargs=True)
            return model(**padded(ROWS)).logits[REAL_SLOTS.flip(0)]

        compare(script, DISTINCT)

    @pytest.mark.parametrize("how", ["module", "torch's", "forward", "disguised forward"])
    def test_a_layer_of_ones_own(self, how):
        def script(model):
            norm = model.model.norm
            forward = lambda x, usual=norm.forward: steer(usual(x))  # noqa: E731
            if "forward" not in how:
                mixer = torch.nn.TransformerEncoderLayer(48, 2, 8, 0, batch_first=True)
                model.model.norm = torch.nn.Sequential(
                    norm, Steered() if how == "module" else mixer
                )
            else:
                norm.forward = (
                    forward if how == "forward" else functools.wraps(norm.forward)(forward)
                )
            return model(**padded(ROWS, "left")).logits[:, -1]

        compare(script, cause="would see one packed row")

    def test_check_packing_clears_one_that_treats_each_token_by_itself(self):
        def script(model):
            model.model.norm.forward = lambda x: x * 2
            varattn.check_packing(model)
            return training(model)

        compare(script, DISTINCT)

    def test_it_clears_no_other(self):
        def script(model):
            model.model.norm.forward = lambda x: x * 2
            varattn.check_packing(model)
            model.model.layers[0].mlp.forward = lambda x: steer(x)
            return training(model)

        compare(script, cause="would see one packed row")

    @pytest.mark.parametrize("tool", ["flops", "accelerate", "checkpoints", "recorders"])
    def test_the_hooks_of_known_libraries(self, tool):
        def script(model):
            batch = with_labels(ROWS) | {"use_cache": False}
            if tool == "accelerate":
                accelerate.hooks.attach_execution_device_hook(model, "cpu")
            if tool == "checkpoints":
                model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
                model.lm_head = checkpoint_wrapper(model.lm_head)
                model.enable_input_require_grads()
            with FlopCounterMode(display=False) if tool == "flops" else contextlib.nullcontext():
                return gradients(model, batch | {"output_hidden_states": tool == "recorders"})

        compare(script, DISTINCT)


class TestEmbeddings:
    @pytest.mark.parametrize("how", ["hook", "forward", "neftune", "frequency"])
    def test_one_that_is_no_plain_lookup_runs_on_the_padded_ids(self, how):
        def script(model):
            embedding, features = model.model.embed_tokens, torch.randn(3, 29, 48)
            if how == "hook":
                embedding.register_forward_hook(lambda _, __, x: x + features)
            if how == "forward":
                embedding.forward = lambda ids, usual=embedding.forward: usual(ids) + features
            if how == "neftune":
                activate_neftune(model, 5)
            embedding.scale_grad_by_freq = how == "frequency"
            return training(model)

        compare(script, REAL)

    @pytest.mark.filterwarnings("ignore:.*backward hook")
    def test_a_hook_on_its_backward(self):
        def script(model):
            seen = []
            model.model.embed_tokens.register_full_backward_hook(lambda *x: seen.append(x[2]))
            return training(model), seen

        compare(script, cause="the hook")

    def test_one_that_calls_another_model(self):
        def script(model):
            other = tiny("llama", model.config._attn_implementation)
            batch = padded(examples([5, 29, 7], 1))
            real = batch["attention_mask"][..., None]
            add = lambda _, __, x: x + other.model(**batch)[0] * real  # noqa: E731
            model.model.embed_tokens.register_forward_hook(add)
            return training(model)

        compare(script, REAL)


class TestDropout:
    @pytest.mark.parametrize(
        ("family", "changes"),
        [
            ("gpt2", {"resid_pdrop": 0.1, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
            ("llama", {"attention_dropout": 0.1}),
            ("persimmon", {"attention_dropout": 0.1}),
            ("opt", {"dropout": 0.1, "word_embed_proj_dim": 48}),
            ("mixtral", {"router_jitter_noise": 0.1}),
            ("llama", None),
        ],
    )
    def test_each_row_gets_its_own_draw(self, family, changes):
        model = tiny(family, **changes or {})
        if changes is None:
            settings = peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False)
            model = peft.get_peft_model(model, settings)
        for training, tokens in ((True, REAL), (False, DISTINCT)):
            logits = varattn.autopack(model).train(training)(**padded(ROWS)).logits[:, 19]
            assert (varattn.stats(model).tokens, torch.equal(*logits[:2])) == (tokens, not training)

    def test_dropout_that_a_trainer_has_turned_off(self):
        def script(model):
            for module in model.modules():
                module.p = 0
            return training(model)

        compare(script, DISTINCT, family="gpt2")


class TestPads:
    @pytest.mark.parametrize("rows", [ROWS, examples([40, 39, 40])], ids=["many", "few"])
    def test_their_slots_are_finite_and_vary_and_pass_no_gradient(self, rows):
        model, batch = varattn.autopack(tiny("llama")), padded(rows)
        pads, output = batch["attention_mask"] == 0, model(**batch, output_hidden_states=True)
        with torch.no_grad():
            inferred = model(**batch).logits
        for x in (output.logits, inferred, *output.hidden_states):
            assert (x[pads] / x[pads].std(-1, keepdim=True)).isfinite().all()
        sum(x[pads].sum() for x in (output.logits, *output.hidden_states)).backward()
        assert not any(x.grad.any() for x in model.parameters())

    def test_a_loss_outside_the_model_reads_the_slot_before_a_token(self):
        def script(model):
            batch = padded(ROWS, "left")
            batch["attention_mask"][0, 4:7] = 0
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = cross_entropy(
                model(**batch).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
            )
            return loss, torch.autograd.grad(loss, [*model.parameters()])

        compare(script, REAL)

    @pytest.mark.parametrize(
        ("pool", "side", "packs"),
        [
            (lambda x: x[:, -1], "left", True),
            (lambda x: x[:, -1], "right", False),
            (lambda x: x.mean(1), "right", False),
        ],
    )
    def test_a_head_of_ones_own_that_reads_them(self, pool, side, packs):
        class Own(transformers.LlamaForCausalLM):
            def forward(self, **batch):
                return pool(self.model(**batch)[0])

        def script(model):
            model.__class__ = Own
            return model(**padded(ROWS, side))

        compare(script, REAL + 2, None if packs else "reads the hidden states of pads")

    def test_one_whose_weights_are_still_zero_and_that_needs_a_label_a_row(self):
        class Own(transformers.LlamaForCausalLM):
            def forward(self, labels, **batch):
                return (self.lm_head(self.model(**batch)[0].mean(1))[:, 0] - labels).square().sum()

        def script(model):
            model.__class__ = Own
            model.lm_head.weight.data.zero_()
            loss = model(torch.ones(3), **padded(ROWS))
            return torch.autograd.grad(loss, model.lm_head.weight)[0] / 100

        compare(script, cause="reads the hidden states of pads")

    @pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda x: x.register_hook(abs)])
    @pytest.mark.parametrize("pick", [lambda x: x.logits, lambda x: x.hidden_states[1]])
    def test_a_gradient_that_would_skip_a_padded_copy_raises(self, watch, pick):
        output = varattn.autopack(tiny("llama"))(**with_labels(ROWS), output_hidden_states=True)
        watch(pick(output))
        with pytest.raises(NotImplementedError, match="enabled=False"):
            output.loss.backward()


class TestCalls:
    @pytest.mark.parametrize("how", ["checkpointed", "compiled", "compiled in place"])
    def test_a_backbone_that_is_wrapped(self, how):
        eager, ours = tiny("llama"), varattn.autopack(tiny("llama", use_cache=False))
        torch.compiler.reset()
        warnings.filterwarnings("ignore", "varattn leaves .* only an inner module is compiled")
        if how == "compiled in place":
            ours.model.compile(backend="eager")
        else:
            compiled = functools.partial(torch.compile, backend="eager")
            ours.model = (compiled if how == "compiled" else checkpoint_wrapper)(ours.model)
        assert_close(*(list(training(x).values()) for x in (ours, eager)))
        assert (varattn.stats(ours).tokens == varattn.stats(ours).slots) == ("compiled" in how)

    @pytest.mark.parametrize("name", ["", "model"])
    def test_forward_itself_with_arguments_by_position(self, name):
        compare(
            lambda x: x.get_submodule(name).forward(*padded(ROWS).values())[0][REAL_SLOTS], DISTINCT
        )

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_a_forward_of_ones_own_that_checkpoints_the_head(self, reentrant):
        def forward(self, input_ids, attention_mask, labels):
            hidden = self.model(input_ids, attention_mask)[0]
            logits = checkpoint(self.lm_head, hidden, use_reentrant=reentrant)
            return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

        def script(model):
            model.forward = types.MethodType(forward, model)
            model(*with_labels(ROWS).values()).backward()
            return [x.grad for x in model.parameters()]

        compare(script, DISTINCT)

    @pytest.mark.parametrize("owner", ["model", "class"])
    def test_a_loss_function_of_ones_own_gets_padded_logits(self, owner):
        def loss(logits, labels, **_):
            return logits[:, :20].square().mean()

        class Own(transformers.LlamaForCausalLM):
            loss_function = staticmethod(loss)

        def script(model):
            setattr(model, *(("loss_function", loss) if owner == "model" else ("__class__", Own)))
            return training(model)

        compare(script, DISTINCT)

    @pytest.mark.parametrize("first", ["autopack", "accelerate"])
    def test_a_forward_that_accelerate_has_wrapped(self, first):
        model = tiny("llama")
        steps = [
            varattn.autopack,
            lambda x: accelerate.hooks.attach_execution_device_hook(x, "cpu"),
        ]
        for step in steps if first == "autopack" else reversed(steps):
            step(model)
        assert_close(training(model), training(tiny("llama")))
        assert varattn.stats(model).tokens == DISTINCT

    def test_the_replicas_of_data_parallel(self):
        """DataParallel needs several cards. These are its steps: copy, run, and gather."""
        model, batch = varattn.autopack(tiny("llama")), with_labels(ROWS)
        replica, other = model._replicate_for_data_parallel(), tiny("llama", initializer_range=0.3)
        replica._modules = varattn.autopack(copy.deepcopy(other))._modules
        got, want = replica(**batch), other(**batch)
        assert_close(got.loss, want.loss)
        cache = got.past_key_values
        gathered = type(cache)((keys, values) for keys, values, *_ in cache)
        real = lambda x: x.layers[1].keys.transpose(1, 2)[REAL_SLOTS]  # noqa: E731
        assert_close(real(gathered), real(want.past_key_values))

    def test_attention_that_was_changed_afterwards(self):
        def script(model):
            model.set_attn_implementation("sdpa")
            return training(model)

        compare(script, cause="attention was changed")
