"""Programs that were exported, and models that were pickled, in formats 1 and 2 still run."""

import contextlib
import copy
import enum
import functools
import pickle
import sys
from unittest import mock

import pytest
import torch
import transformers

import varattn
from tests import ROOT
from tests.models import assert_close, examples, flattened, pair, with_labels
from tests.problem import boundaries
from varattn import internals, migrations, reference

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def with_gradients(outputs, inputs):
    return *outputs, *torch.autograd.grad(sum(x.square().sum() for x in outputs), inputs)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_exported_program(compiled):
    """Exported at commit de6b544 with torch 2.11. It makes the call that the reference makes."""
    program = torch.export.load(ROOT / "tests" / "released" / "layer.pt2")
    assert "varattn.forward.default" in str(program.graph)
    layer = program.module()
    if compiled:
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    q, k, v, sinks = inputs = leaves((9, 4, 8), (9, 2, 8), (9, 2, 8), (4,))
    cu = boundaries([7, 2])
    want = reference.attention(q, k, v, cu, sinks, causal=True, window_size=(3, 0), softcap=4.0)
    got = layer(q, k, v, cu, sinks)
    torch.testing.assert_close(with_gradients(got, inputs), with_gradients(want, inputs))


@pytest.mark.parametrize("holes", [False, True])
def test_the_ops_as_an_exported_transformers_model_calls_them(holes):
    q, k, v = inputs = leaves((9, 2, 8), (9, 2, 8), (9, 2, 8))
    real = torch.arange(9) != 4 if holes else None
    rows = (None if real is None else real[None], *[None] * 5, torch.tensor(0), 1, 9, 9, 0, True)
    table, extent = torch.ops.varattn.cut(*rows, q.device)
    fields = (
        *table[:2],
        *table[2:, :-1],
        *[None] * 3,
        extent,
        real,
        0,
        0,
        2,
        0,
        0.3,
        0.0,
        0.0,
        None,
    )
    out, _, stats = torch.ops.varattn.forward(q, k, v, *fields)

    seen = torch.ones(9, 9, dtype=torch.bool).tril().triu(-2) & (real if holes else True)
    by_head = (x.transpose(0, 1) for x in inputs)
    want = torch.nn.functional.scaled_dot_product_attention(*by_head, seen, scale=0.3)
    want = with_gradients([want.transpose(0, 1)], inputs)
    torch.testing.assert_close(with_gradients([out], inputs), want)
    with torch.no_grad():
        grads = torch.ops.varattn.backward(2 * out, None, out, stats, q, k, v, *fields)
    torch.testing.assert_close(grads[:3], want[1:])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("attention", "varlen_attention"),
        ("attention", "VarlenAttention"),
        ("compat", "flash_attn_varlen_func"),
        ("packing", "pad_input"),
    ],
)
def test_a_pickled_reference_to_a_public_name(module, name):
    assert pickle.loads(f"cvarattn.{module}\n{name}\n.".encode()) is getattr(varattn, name)


@pytest.mark.parametrize("version", [1, 2])
def test_an_exported_llama(version):
    """Exported at de6b544 and 6065a08 with torch 2.11, from (ids, mask, position ids) to logits."""
    logits = torch.export.load(ROOT / "tests" / "released" / f"llama-{version}.pt2").module()
    ids, mask = torch.tensor([[5, 6, 7, 8, 9], [0, 3, 4, 2, 0]]), torch.ones(2, 5, dtype=torch.bool)
    config = transformers.AutoConfig.for_model("llama", **SIZES)
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    eager.load_state_dict({name[2:]: x for name, x in logits.named_parameters()})
    mask[1, [0, 4]] = False
    got = logits(ids, mask, torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 0]]))[mask]
    want = torch.cat([eager(torch.tensor([x])).logits[0] for x in ([5, 6, 7], [8, 9], [3, 4, 2])])
    weights = logits.m.model.embed_tokens.weight, eager.model.embed_tokens.weight
    grads = (torch.autograd.grad(x.mean(), w) for x, w in zip((got, want), weights, strict=True))
    torch.testing.assert_close(*zip((got, want), grads, strict=True))


def test_an_exported_warning_of_a_wrong_result_is_an_error():
    doubt = "varattn cannot vouch for this packed batch"
    assert torch.ops.varattn.warn_if(torch.tensor(False), doubt)
    assert torch.ops.varattn.warn_if(torch.tensor(True), "varattn ignores labels that make a")
    with pytest.raises(NotImplementedError, match=doubt):
        torch.ops.varattn.warn_if(torch.tensor(True), doubt)


def as_it_was_pickled(model, autopacked, cause):
    """A real pickle would hold the classes of one transformers release, so this lays one out."""

    def old(module, name, **state):
        owner = sys.modules[f"varattn.hf.{module}"]
        made = (
            type(name, (), {"__call__": print}) if name.istitle() and name[0] != "_" else lambda: 0
        )
        made.__module__, made.__qualname__ = owner.__name__, name
        made = vars(owner).setdefault(name, made)
        if state:
            vars(made := made()).update(state)
        return made

    with contextlib.ExitStack() as names:
        for module in migrations._OLD_NAMES:
            names.enter_context(mock.patch.dict(vars(sys.modules[f"varattn.hf.{module}"])))
        head = enum.Enum("Head", "PER_TOKEN PER_ROW", module="varattn.hf.model_table")
        sys.modules[head.__module__].Head = head
        warner = old("autopack.limits", "Warner", _given=set())
        for part in (model, model.model):
            vars(part).pop("_varattn", None)
            if cause:
                reminder = old("autopack.limits", "Reminder", _warner=warner, _cause=cause)
                part.register_forward_pre_hook(reminder)
                continue
            enter = functools.partial(old("batches", "_enter"), ("input_ids",), True)
            part.register_forward_pre_hook(enter, with_kwargs=True)
            part.register_forward_hook(old("batches", "_leave"), always_call=True)
            if autopacked:
                state = {"head": head.PER_TOKEN, "share_prefixes": True, "warner": warner}
                part._varattn_packer = old("autopack.packer", "Packer", **state)
        if autopacked:
            model._varattn_earlier_attention = {"": "sdpa"}
            model._loss_function = old("autopack.heads", "_loss")
            model.lm_head.register_forward_pre_hook(old("autopack.heads", "_pack"))
            model.lm_head.register_forward_hook(old("autopack.heads", "_unpack"))
        return pickle.dumps(model)


@pytest.mark.parametrize(
    ("autopacked", "cause"), [(False, None), (True, None), (False, "it is odd")]
)
def test_a_pickled_model(autopacked, cause):
    (eager, ours), rows = pair("stablelm"), examples([4, 9])  # it needs us for its boundaries
    pickled = as_it_was_pickled(copy.deepcopy(eager) if cause else ours, autopacked, cause)
    assert b"varattn.hf.autopack.limits" in pickled or b"varattn.hf.batches" in pickled
    model = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert (internals.hook_tables(model.modules()), b"varattn.hf" in pickle.dumps(model)) == (
        [],
        False,
    )
    want = eager(**with_labels(rows)).loss
    assert_close(model(**with_labels(rows)).loss, want)
    counts = varattn.stats(model)
    assert (counts.tokens, counts.padded) == ((18, {cause: 1}) if cause else (13 * autopacked, {}))
    if not cause:
        assert_close(model(**flattened(rows)).loss, want)
    if autopacked:
        assert varattn.autopack(model, enabled=False).config._attn_implementation == "sdpa"
