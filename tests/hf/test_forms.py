"""Every form in which a batch gives its boundaries is read alike, and forms that disagree raise."""

import itertools
import random

import pytest
import torch

import varattn
from tests.models import DEVICE, assert_close, examples, one_by_one, pair, tensor
from varattn.hf.attention import layer as integration
from varattn.hf.forward import arguments, batch, documents

ROWS = examples([2, 5, 1, 4])
IDS = [list(itertools.chain(*ROWS))]
FORMS = {
    "cu_seq_lens_q": [0, 2, 7, 8, 12],
    "position_ids": [[0, 1, 0, 1, 2, 3, 4, 0, 0, 1, 2, 3]],
    "seq_idx": [[0, 0, 1, 1, 1, 1, 1, 2, 3, 3, 3, 3]],
    "attention_mask": [[1, 1, 2, 2, 2, 2, 2, 3, 4, 4, 4, 4]],
}
OTHER_FORMS = {  # of three documents, with the first two as one
    "cu_seq_lens_q": [0, 7, 8, 12],
    "position_ids": [[0, 1, 2, 3, 4, 5, 6, 0, 0, 1, 2, 3]],
    "seq_idx": [[0] * 7 + [1] + [2] * 4],
    "attention_mask": [[1] * 7 + [2] + [3] * 4],
}
MIXES = [x for count in (1, 2, 4) for x in itertools.combinations(FORMS, count)]


@pytest.fixture(autouse=True)
def _errors_are_exceptions(monkeypatch):
    monkeypatch.setenv("VARATTN_CHECK", "1")  # on a GPU they would be assertions
    torch.compiler.reset()


def given(*names):
    return {name: tensor(FORMS[name]) for name in names}


def lengths(ids, **how):
    ids = torch.tensor([ids])
    starts = documents.read_documents({"position_ids": ids}, torch.ones_like(ids).bool(), **how)[0]
    return torch.bincount(starts[0].cumsum(0) - 1).tolist()


@pytest.mark.parametrize(
    ("ids", "want"),
    [
        ([0, 1, 2, 2, 2, 3], [6]),
        ([0, 1, 1.5, 2], [4]),
        ([0, 0, 0, 1], [1, 1, 2]),
        ([0, 1, 1, 4, 0, 0.5, 0.5, 1], [4, 4]),
        ([2, 3, 2, 2, 3, 3], [2, 1, 3]),  # RoBERTa counts from 2
        ([7, 8, 0, 1], [2, 2]),
    ],
)
def test_position_ids(ids, want):
    assert lengths(ids) == want


def test_after_a_cache_an_image_may_come_first():
    assert lengths([5, 5, 5, 6], prefix=6) == [4]


def test_the_public_function_keeps_its_rule():
    cu, _ = varattn.cu_seqlens_from_position_ids(torch.tensor([0, 1, 2, 2, 2, 3]))
    assert cu.tolist() == [0, 3, 4, 6]


def test_any_forms_of_random_documents_give_their_starts():
    rng = random.Random(0)
    for _ in range(200):
        want = torch.tensor([[slot == 0 or rng.random() < 0.3 for slot in range(9)] for _ in "ab"])
        # Pads may lie anywhere but at a document's start, and hold anything.
        real = want | torch.tensor([[rng.random() < 0.7 for _ in range(9)] for _ in "ab"])
        slot, number = torch.arange(9), want.cumsum(1)
        junk = torch.tensor(rng.choices(range(-1, 9), k=9))
        forms = (
            torch.cat([want.flatten().nonzero()[:, 0], torch.tensor([18])]),
            torch.where(real, slot - (slot * want).cummax(1).values, junk),
            torch.where(real, number - 1, junk),
            number * real,
        )
        chosen = rng.sample(list(zip(FORMS, forms, strict=True)), rng.randint(1, 4))
        assert torch.equal(documents.read_documents(dict(chosen), real).starts, want)


@pytest.mark.parametrize("kind", ["mistral", "gpt2"])  # a window, and absolute positions
@pytest.mark.parametrize("use_cache", [False, True])
def test_each_form_alone_and_with_others(kind, use_cache, kernel_calls):
    eager, ours = pair(kind)
    want = one_by_one(eager, ROWS)
    for names in MIXES:
        assert_close(ours(tensor(IDS), **given(*names), use_cache=use_cache).logits[0], want)
    assert kernel_calls.call_count == 2 * len(MIXES)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "mixtral"])
@pytest.mark.parametrize("may_look", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
def test_a_numbered_mask_with_padding(kind, may_look, dtype, monkeypatch):
    eager, ours = pair(kind, word_embed_proj_dim=48)
    if not may_look:
        for module in (documents, arguments):
            monkeypatch.setattr(module, "peek", lambda flag: None)
    a, b, c, d = ROWS
    ids = tensor([[*a, *b, 0, 0], [0, *c, *d, 0, 0, 0]])
    mask = tensor([[1, 1, 2, 2, 2, 2, 2, 0, 0], [0, 1, 2, 2, 2, 2, 0, 0, 0]]).to(dtype)
    got = ours(ids, attention_mask=mask).logits[ids > 0]
    assert_close(got, one_by_one(eager, ROWS))

    holes = (mask == 2).to(dtype).index_fill(1, tensor([3]), 0)  # a plain mask is left as it was
    assert_close(*(x(ids, attention_mask=holes).logits[holes > 0] for x in (ours, eager)))


def test_a_numbered_mask_given_by_position_does_not_weigh_a_routers_loss():
    ours = pair("mixtral", output_router_logits=True)[1]
    got = ours(tensor(IDS), tensor(FORMS["attention_mask"]))
    want = ours(tensor(IDS), **given("position_ids"))
    assert_close((got.logits, got.aux_loss), (want.logits, want.aux_loss))


@pytest.mark.parametrize("ids", [[0, 1, 2, 2, 2, 3], [0, 1, 1.5, 2, 5, 6], [0, 1, 1, 1, 4, 5]])
@pytest.mark.parametrize("use_cache", [False, True])
def test_ties_and_fractions_are_one_document(models, ids, use_cache):
    eager, ours = models
    tokens, ids = tensor(examples([6])), tensor([ids])
    want = eager(tokens, attention_mask=torch.ones_like(tokens), position_ids=ids).logits
    assert_close(ours(tokens, position_ids=ids, use_cache=use_cache).logits, want)
    got = ours(tokens.repeat(1, 2), position_ids=ids.repeat(1, 2), use_cache=use_cache).logits
    assert_close(got, want.repeat(1, 2, 1))


def test_another_form_settles_a_tie_at_the_start():
    eager, ours = pair("llama")
    tokens, ids = tensor(examples([4])), tensor([[0, 0, 0, 1]])
    want = eager(tokens, attention_mask=torch.ones_like(tokens), position_ids=ids).logits
    assert_close(ours(tokens, position_ids=ids, cu_seq_lens_q=tensor([0, 4])).logits, want)


def test_a_dense_mask_that_transformers_cut_at_a_tie_is_refused():
    eager, ours = pair("llama")
    tokens, ids = tensor(examples([4])), tensor([[0, 1, 1, 2]])
    how = {"position_ids": ids, "use_cache": False}
    bias, ones = torch.zeros(1, 1, 4, 4, device=DEVICE), torch.ones_like(tokens)
    with pytest.raises(NotImplementedError, match="attention_mask of ones"):
        ours(tokens, position_bias=bias, **how)
    got = ours(tokens, attention_mask=ones, position_bias=bias, **how).logits
    assert_close(got, eager(tokens, attention_mask=ones, **how).logits)


@pytest.mark.parametrize(("one", "other"), list(itertools.permutations(FORMS, 2)))
def test_forms_that_disagree_raise(one, other):
    with pytest.raises(ValueError, match="disagree") as caught:
        pair("llama")[1](tensor(IDS), **given(one), **{other: tensor(OTHER_FORMS[other])})
    assert one in str(caught.value)
    assert other in str(caught.value)


def test_ids_that_never_restart_and_a_mask_of_ones_say_nothing():
    eager, ours = pair("llama")
    how = {"position_ids": tensor([range(12)]), "attention_mask": tensor([[1] * 12])}
    for name in ("cu_seq_lens_q", "seq_idx"):
        assert_close(ours(tensor(IDS), **given(name), **how).logits[0], one_by_one(eager, ROWS))


@pytest.mark.parametrize(
    ("cu", "tail"),
    [([12], [4, 5]), ([12], [0, 0]), ([14], [0, 0]), ([12, 14], [0, 0]), ([13], [0])],
)
def test_pads_after_the_last_document_disagree_with_nothing(cu, tail):
    eager, ours = pair("llama")
    forms = {
        "cu_seq_lens_q": tensor([0, 2, 7, 8, *cu]),
        "position_ids": tensor([FORMS["position_ids"][0] + tail]),
    }
    got = ours(tensor([IDS[0] + [0] * len(tail)]), **forms).logits
    assert_close(got[0, :12], one_by_one(eager, ROWS))


def test_a_mask_of_one_number_is_only_padding():
    eager, ours = pair("gpt2")
    ids, mask = tensor(examples([4, 4])), tensor([[0, 0, 255, 255], [255] * 4])
    assert_close(*(x(ids, attention_mask=mask).logits[mask > 0] for x in (ours, eager)))


@pytest.mark.parametrize("kind", ["mistral", "gpt2"])
def test_seq_idx_where_it_may_not_be_read(kind, kernel_calls, monkeypatch):
    monkeypatch.setattr(batch, "_would_wait", lambda x: True)
    eager, ours = pair(kind)
    assert_close(ours(tensor(IDS), **given("seq_idx")).logits[0], one_by_one(eager, ROWS))
    assert kernel_calls.call_args.args[0].cu_q.tolist() == [0, 2, 7, 8] + [12] * 9


def test_a_layer_that_is_called_directly_reads_them_too():
    q = torch.randn(1, 2, 12, 8, device=DEVICE)

    def attend(mask=None, **forms):
        return integration.attention(torch.nn.Module(), q, q, q, mask, **forms)[0]

    want, causal = attend(**given("cu_seq_lens_q")), q.new_ones(1, 1, 12, 12).tril().bool()
    assert_close(attend(**given("seq_idx")), want)
    assert_close(attend(causal, **given("seq_idx")), want)
    with pytest.raises(ValueError, match="disagree"):
        attend(**given("cu_seq_lens_q"), seq_idx=tensor(OTHER_FORMS["seq_idx"]))


@pytest.mark.parametrize(
    ("forms", "kind", "words"),
    [
        ({"seq_idx": [[0, 1]]}, TypeError, "seq_idx is a list"),
        ({"seq_idx": torch.zeros(1, 5)}, ValueError, r"seq_idx has shape \(1, 5\)"),
        ({"attention_mask": torch.arange(15)[None]}, NotImplementedError, "cache is not empty"),
    ],
)
def test_a_form_of_the_wrong_shape(forms, kind, words):
    with pytest.raises(kind, match=words):
        pair("llama")[1](tensor(IDS), **forms)


@pytest.mark.parametrize("name", ["seq_idx", "attention_mask"])
def test_compiled(name):
    eager, ours = pair("llama", num_hidden_layers=1)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(compiled(tensor(IDS), **given(name)).logits[0], one_by_one(eager, ROWS))


def test_compiled_what_cannot_be_right_fails_an_assertion(monkeypatch):
    monkeypatch.setattr("tests.models.DEVICE", "cpu")
    eager, ours = pair("gpt2", num_hidden_layers=1)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="Give the batch position_ids too"):
        compiled(tensor(IDS), **given("attention_mask"))
    both = given("attention_mask", "position_ids")
    assert_close(compiled(tensor(IDS), **both).logits[0], one_by_one(eager, ROWS))
    with pytest.raises(RuntimeError, match="disagree"):
        compiled(tensor(IDS), **both | {"position_ids": tensor(OTHER_FORMS["position_ids"])})
