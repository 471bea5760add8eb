"""A tuning record decides the backend and its tiles, and a bad one decides nothing."""

import json
from unittest import mock

import pytest
import torch

import varattn
from tests.h100 import CARD, HOPPER, h100, store
from tests.models import examples, flattened, gradients, pair, with_labels
from tests.problem import boundaries
from tools.call_counts import python_calls, unread_boundaries
from tools.gpusim.cuda_driver import CudaDriver, attached
from varattn.backends import cuda, triton, tuning
from varattn.backends.hopper.variants import DKV, DQ, FORWARD
from varattn.backends.triton import compiler
from varattn.backends.tuning import Choice

pytestmark = [pytest.mark.usefixtures("no_records"), pytest.mark.filterwarnings("error:varattn")]
SHORT, LONG = "float16, D=64, short", "float16, D=64, long"
TRITON = Choice("triton", (triton.Tile(32, 16, 4, 2),) * 3)


@pytest.fixture
def launched():
    with h100() as names:
        yield names


def attend(heads=(2, 1), size=64, dtype=torch.float16, keys=9, value_size=None, **how):
    q, k = torch.ones(9, heads[0], size, dtype=dtype), torch.ones(keys, heads[1], size, dtype=dtype)
    if keys != 9:
        how["cu_seqlens_k"] = boundaries([keys])
    return varattn.varlen_attention(q, k, k[..., :value_size], boundaries([9]), **how)


def takes_hopper(launched, **how):
    attend(**how)
    return FORWARD in launched()


@pytest.mark.parametrize(
    "how",
    [
        *({"dtype": torch.bfloat16}, {"size": 128}, {"value_size": 32}, {"keys": 12}),
        *({"softcap": 5.0}, {"window_size": (3, 0)}, {"dropout_p": 0.1}, {"sinks": torch.ones(2)}),
        *({"alibi_slopes": torch.ones(2)}, {"parents": torch.tensor([-1])}),
        {"heads": (65, 1)},  # in the class, but past what the backend can do
    ],
)
def test_outside_its_classes_the_table_stands(launched, how):
    store({SHORT: HOPPER})
    assert (takes_hopper(launched), takes_hopper(launched, **how)) == (True, False)


def test_head_counts_are_no_part_of_a_class(launched):
    store({SHORT: HOPPER})
    assert takes_hopper(launched, heads=(9, 3), causal=True)


def test_a_name_comes_first_then_the_users_record_then_ours(launched, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path)
    store({SHORT: HOPPER, f"{SHORT}, window": HOPPER}, tmp_path)
    store({f"{SHORT}, window": TRITON, f"{LONG}, window": TRITON})
    assert takes_hopper(launched)
    assert not takes_hopper(launched, backend="cuda")
    with mock.patch.object(compiler, "forward_kernel", wraps=compiler.forward_kernel) as spy:
        assert not takes_hopper(launched, window_size=(3, 0))
        assert not takes_hopper(launched, window_size=(3, 0), backend="triton")
    assert {call.args[2] for call in spy.call_args_list} == {TRITON.tiles[0]}
    monkeypatch.setenv("VARATTN_BACKEND", "triton")
    assert not takes_hopper(launched)


def test_a_process_never_changes_its_choice(launched):
    assert not takes_hopper(launched)
    store({SHORT: HOPPER})
    assert not takes_hopper(launched, heads=(4, 1))


def test_the_first_step_compiles_for_short_and_for_long():
    store({SHORT: HOPPER, LONG: Choice("cuda", (cuda.Tile(4, 16, 32),) * 3)})
    with attached(CudaDriver("sm_90"), runs=False) as driver:
        loaded = []
        for lengths in ([300, 200], [3000] * 2, [2]):
            q = torch.empty(sum(lengths), 2, 64, dtype=torch.float16, requires_grad=True)
            varattn.varlen_attention(q, q, q, boundaries(lengths)).backward(q)
            loaded.append((len(driver.kernels), driver.launches[-1].name))
    assert loaded == [(8, DKV), (8, "varattn_bwd_dkv"), (8, DKV)]


@pytest.mark.parametrize("choice", [HOPPER, Choice("cuda", (cuda.Tile(4, 16, 32),) * 3)])
def test_a_record_adds_no_python_call_to_a_layer(choice):
    def calls(backend):
        q = torch.empty(9, 2, 64, dtype=torch.float16, requires_grad=True)
        with attached(CudaDriver("sm_90"), runs=False) as driver, unread_boundaries():
            plan, driver.thread.contexts = varattn.Plan(boundaries([9]), backend=backend), [1]
            plan(q, q, q).backward(q)
            return python_calls(lambda: plan(q, q, q).backward(q)), driver.launches[-1].name

    by_name = calls(choice.backend)
    store({SHORT: choice})
    assert calls(None) == by_name
    assert by_name[0].total() <= 45  # as for Triton with its own launcher


def edited(**changes):
    def edit(path):
        record = {**json.loads(path.read_text()), **changes}
        del record["checksum"]
        path.write_text(json.dumps({**record, "checksum": tuning._digest(record)}))

    return edit


def of_another_version(path):
    edited(compilers={"triton": "3.5.0", "nvrtc": "12.8"})(path)
    path.rename(path.with_suffix("").with_suffix(".0badf00d.json"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda x: x.write_bytes(x.read_bytes()[:200]), "damaged"),
        (lambda x: x.write_bytes(b""), "damaged"),
        (lambda x: x.write_bytes(bytes(range(256))), "damaged"),
        (lambda x: x.write_text("[" * 10**5), "damaged"),
        (lambda x: x.write_text("[1]"), "damaged"),
        (lambda x: x.write_text(x.read_text().replace("128", "64")), "checksum is wrong"),
        (lambda x: x.unlink() or x.mkdir(), "damaged"),
        (edited(classes={SHORT: {"backend": "fast"}}), "damaged"),
        (edited(format=2), "made for the format 2"),
        (edited(card="NVIDIA H200"), "made for the card 'NVIDIA H200'"),
        (edited(kernels="0"), "made for the kernels '0'"),
        (of_another_version, "made for the compilers .*3.5.0"),
    ],
)
def test_a_bad_record_costs_one_warning(launched, damage, words):
    damage(store({SHORT: HOPPER}))
    with pytest.warns(RuntimeWarning, match=f"{words}.*varattn tune") as caught:
        assert [takes_hopper(launched, heads=(n, 1)) for n in (1, 2)] == [False, False]
    assert len(caught) == 1


def test_other_cards_records_and_our_own_for_other_versions_cost_none(
    launched, monkeypatch, tmp_path
):
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path)
    of_another_version(store({SHORT: HOPPER}, tmp_path))
    store({SHORT: HOPPER}, card=f"{CARD} PCIe")
    assert not takes_hopper(launched)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_windows_has_saved_again(launched, encoding):
    path = store({SHORT: HOPPER})
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert takes_hopper(launched)


def test_training_needs_no_cache_folder(launched, monkeypatch, tmp_path):
    (tmp_path / "home").touch()
    monkeypatch.setenv("VARATTN_CACHE_DIR", str(tmp_path / "home" / "cache"))
    assert attend().eq(1).all()


def test_the_records_that_we_ship_are_of_these_kernels(monkeypatch):
    """After a change to a kernel, tune that card again or delete its record."""
    for path in tuning.SHIPPED.glob("*.json"):
        record = json.loads(path.read_text())
        monkeypatch.setattr(tuning, "_compilers", lambda record=record: record["compilers"])
        assert tuning.Records.of(record["card"]).shipped == record["classes"], path
        assert tuning.file_name(record["card"]) == path.name


def test_a_llamas_packed_step_on_the_kernels_that_a_record_chose(launched):
    store({SHORT: HOPPER})
    eager, ours = (x.cpu() for x in pair("llama", head_dim=64))
    rows = examples([9, 40, 3])

    def step(model, batch):
        batch = {name: x.cpu() if torch.is_tensor(x) else x for name, x in batch.items()}
        with torch.autocast("cpu", torch.float16):
            return model(**batch).loss, gradients(model, batch)

    want = step(eager, with_labels(rows))
    got = step(ours, flattened(rows, return_flash_attn_kwargs=True))
    assert [x for x in launched() if "work_lists" not in x] == [FORWARD] * 4 + [DQ, DKV] * 2
    torch.testing.assert_close(got, want, rtol=0, atol=2e-3)
    assert min(x.abs().max() for x in want[1].values()) > 2e-2
