"""`flash_attn_with_kvcache` against a plain loop over its sequences, and `block_table`'s checks."""

import inspect
import random
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import varattn
from tests.problem import boundaries
from tests.targets import with_caches
from varattn import flash_attn_with_kvcache, reference
from varattn.api import cache_rows

SLOTS, PAGE = 300, 20


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def turned(x, positions, cos, sin, interleaved):
    """By complex multiplication."""
    x, pairs = x.double().clone(), cos.shape[1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    angle = torch.complex(cos.double(), sin.double())[positions, None]
    z = torch.complex(x[..., real], x[..., imaginary]) * angle
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


def plainly(q, k_cache, v_cache, k=None, v=None, **how):
    """The output, the LSE and both caches, in float64."""
    caches, results = [k_cache.double().clone(), v_cache.double().clone()], []
    mask = {name: how[name] for name in ("causal", "window_size", "softcap") if name in how}
    for b, query in enumerate(q.double()):
        start, new = int(how["cache_seqlens"][b]), 0 if k is None else k.shape[1]
        slot = torch.arange(int(how.get("cache_leftpad", [0] * len(q))[b]), start + new)
        if "block_table" in how:
            page, slot = how["block_table"][b, slot // PAGE], slot % PAGE
        else:
            page = torch.full_like(slot, int(how.get("cache_batch_idx", range(len(q)))[b]))
        if new:
            key = k[b].double()
            if "rotary_cos" in how:
                angles = (how["rotary_cos"], how["rotary_sin"], how["rotary_interleaved"])
                moves = how["causal"] or "window_size" in how
                query = turned(query, start + torch.arange(len(query)) * moves, *angles)
                key = turned(key, start + torch.arange(new), *angles)
            for cache, x in zip(caches, (key, v[b].double()), strict=True):
                cache[page[-new:], slot[-new:]] = x
        slopes = how["alibi_slopes"][b] if "alibi_slopes" in how else None
        cu_q, cu_k = boundaries([len(query)]), boundaries([len(slot)])
        kv = (cache[page, slot] for cache in caches)
        results.append(
            reference.attention(query, *kv, cu_q, cu_seqlens_k=cu_k, alibi_slopes=slopes, **mask)
        )
    return *map(torch.stack, zip(*results, strict=True)), *caches


def drawn(seed, dtype=torch.float32):
    rng, batch = random.Random(seed), 3
    torch.manual_seed(seed)
    queries, new = rng.choice([1, 1, 3, 20]), rng.choice([0, 1, 1, 5])
    lengths = integers(rng.choice([0, 7]), SLOTS - new, rng.randint(1, 99))
    how = {"cache_seqlens": lengths, "causal": rng.random() < 0.5}
    shape = (batch + 2, SLOTS)
    if seed % 3 == 0:
        shape = (batch * SLOTS // PAGE, PAGE)
        how["block_table"] = torch.randperm(shape[0]).int().view(batch, -1)
    elif seed % 3 == 1:
        how["cache_batch_idx"] = torch.randperm(batch + 2)[:batch].int()
    optional = {
        "cache_leftpad": (lengths * torch.rand(batch)).int(),
        "window_size": (rng.randint(0, 280), rng.choice([-1, 0, 2])),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(batch, 4) * 0.1,
        "num_splits": rng.choice([1, 2, 128]),
    }
    how |= {name: x for name, x in optional.items() if rng.random() < 0.35}
    how["q"] = torch.randn(batch, queries, 4, 32).to(dtype)
    how["k_cache"], how["v_cache"] = torch.randn(2, *shape, 2, 32).to(dtype)
    if new:
        how["k"], how["v"] = torch.randn(2, batch, new, 2, 32).to(dtype)
    if new and rng.random() < 0.7:
        angles = torch.rand(SLOTS + queries, rng.choice([4, 16])) * 6
        how |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        how["rotary_interleaved"] = rng.random() < 0.5
    return how


def check(how, device="cpu", function=flash_attn_with_kvcache):
    want = plainly(**how)
    how = {name: x.to(device) if torch.is_tensor(x) else x for name, x in how.items()}
    got = (*function(**how, return_softmax_lse=True), how["k_cache"], how["v_cache"])
    # A rotation rounds q and k to their dtype, as the kernel does the weights and the output.
    tolerance = 4 * torch.finfo(how["q"].dtype).eps + 5e-6
    torch.testing.assert_close([x.cpu().double() for x in got], list(want), rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_any_arguments(seed):
    check(drawn(seed))


@with_caches
@pytest.mark.parametrize("seed", [0, 4, 6])
def test_on_each_backend(target, seed, monkeypatch):
    monkeypatch.setenv("VARATTN_BACKEND", target.backend)
    how = drawn(seed, torch.float16)
    check({"cache_leftpad": how["cache_seqlens"] // 3, **how}, target.device)


@pytest.mark.parametrize("seed", [0, 4, 6])
def test_compiled(seed):
    torch.compiler.reset()
    check(drawn(seed), function=torch.compile(flash_attn_with_kvcache, fullgraph=True))


def test_the_signature_is_flash_attns():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert [(x.name, x.default) for x in parameters] == [
        *((name, inspect.Parameter.empty) for name in ("q", "k_cache", "v_cache")),
        *((name, None) for name in ("k", "v", "rotary_cos", "rotary_sin", "cache_seqlens")),
        *((name, None) for name in ("cache_batch_idx", "cache_leftpad", "block_table")),
        *(("softmax_scale", None), ("causal", False), ("window_size", (-1, -1)), ("softcap", 0.0)),
        *(("rotary_interleaved", True), ("alibi_slopes", None), ("num_splits", 0)),
        ("return_softmax_lse", False),
    ]


def small(**changes):
    caches = {name: torch.randn(2, 8, 2, 16) for name in ("k_cache", "v_cache")}
    new = {name: torch.randn(2, 2, 2, 16) for name in ("q", "k", "v")}
    return {**caches, **new, "cache_seqlens": integers(3, 6), **changes}


@pytest.mark.parametrize(("length", "keys"), [(None, 8), (5, 5)])
def test_one_length_for_all(length, keys):
    how = small(k=None, v=None, cache_seqlens=length, softmax_scale=0.1)
    want = varattn.flash_attn_func(
        how["q"], how["k_cache"][:, :keys], how["v_cache"][:, :keys], softmax_scale=0.1
    )
    torch.testing.assert_close(flash_attn_with_kvcache(**how), want)


def test_num_splits_changes_only_the_rounding():
    q, cache = torch.randn(1, 1, 4, 32), torch.randn(1, 1024, 2, 32)
    one, four, default = (flash_attn_with_kvcache(q, cache, cache, num_splits=n) for n in (1, 4, 0))
    assert (torch.equal(one, four), torch.equal(default, four)) == (False, True)
    torch.testing.assert_close(one, four)


ANGLES = {"rotary_cos": torch.ones(8, 4), "rotary_sin": torch.ones(8, 4)}
REFUSED = {
    r"cache_seqlens\[1\] is 7; .* 8 slots a sequence, less the 2": {
        "cache_seqlens": integers(0, 7)
    },
    "cache_seqlens is 7": {"cache_seqlens": 7},
    r"cache_seqlens\[0\] is -1": {"cache_seqlens": integers(-1, 0)},
    "cache_seqlens is None": {"cache_seqlens": None},
    "cache_seqlens is torch.float32": {"cache_seqlens": torch.ones(2)},
    r"cache_seqlens has shape \(3,\)": {"cache_seqlens": integers(1, 1, 1)},
    r"cache_batch_idx\[1\] is 2": {"cache_batch_idx": integers(0, 2)},
    r"both go to k_cache\[1, 4\]": {"cache_batch_idx": integers(1, 1), "cache_seqlens": 4},
    r"cache_leftpad\[0\] is 4": {"cache_leftpad": integers(4, 0)},
    r"block_table\[1, 0\] is -1": {"block_table": integers([0], [-1])},
    "does not combine with": {"block_table": integers([0], [1]), "cache_batch_idx": integers(0, 1)},
    "k_cache has 1 rows": {"k_cache": torch.zeros(1, 8, 2, 16)},
    "v is None": {"v": None},
    r"k_cache\[0, 0\]": {"cache_batch_idx": integers(0, 0), "cache_seqlens": 0},  # two prefills
    r"go to k_cache\[0, 3\]": {"block_table": integers([0, 0], [0, 0]), "cache_seqlens": 3},
    "k is torch.float16": {"k": torch.ones(2, 2, 2, 16).half()},
    r"v has shape \(2, 1, 2, 16\)": {"v": torch.ones(2, 1, 2, 16)},
    "softcap is -1": {"softcap": -1.0},
    "num_splits is 129": {"num_splits": 129},
    "pass k and v too": {**ANGLES, "k": None, "v": None},
    "rotary_sin is a NoneType": {**ANGLES, "rotary_sin": None},
    "has 7 positions; it must have 8": {name: x[:7] for name, x in ANGLES.items()},
    "at most 8 pairs": {name: torch.ones(8, 9) for name in ANGLES},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_call_names_its_cause_and_writes_nothing(message):
    how = small(**REFUSED[message])
    before = how["k_cache"].clone(), how["v_cache"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(**how)
    assert all(map(torch.equal, before, (how["k_cache"], how["v_cache"])))


@pytest.mark.parametrize("message", [x for x in REFUSED if "\\[" in x])
def test_a_compiled_call_refuses_the_same_values(message):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=message):
        compiled(**small(**REFUSED[message]))


def sharing(kind):
    buffer = torch.randn(3, 8, 2, 16)
    return {
        "expanded": {"v_cache": buffer[:1].expand(2, -1, -1, -1)},
        "sliding": {"k_cache": buffer.as_strided((2, 8, 2, 16), (32, 32, 16, 1))},
        "the same": dict.fromkeys(("k_cache", "v_cache"), buffer),
        "shifted": {"k_cache": buffer[:2], "v_cache": buffer[1:]},
    }[kind]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["expanded", "sliding", "the same", "shifted"])
def test_a_cache_that_shares_memory_is_read_but_not_written(kind, compiled):
    torch.compiler.reset()
    function = torch.compile(flash_attn_with_kvcache, backend="aot_eager", disable=not compiled)
    how = small(**sharing(kind))
    before = how["k_cache"].clone(), how["v_cache"].clone()
    with pytest.raises((ValueError, RuntimeError), match=r"share memory|single memory location"):
        function(**how)
    assert all(map(torch.equal, before, (how["k_cache"], how["v_cache"])))
    check({name: x for name, x in how.items() if name not in ("k", "v")})


@pytest.mark.parametrize("axis", range(5))
def test_caches_that_are_interleaved_in_one_buffer(axis):
    caches = torch.stack([torch.randn(2, 8, 2, 16) for _ in "kv"], axis).unbind(axis)
    check(small(k_cache=caches[0], v_cache=caches[1]))


@pytest.mark.parametrize("cause", ["backend", "k_cache", "v_cache", "alibi_slopes"])
def test_a_refusal_by_a_backend_or_of_an_inference_tensor_writes_nothing(cause, monkeypatch):
    how = small(alibi_slopes=torch.rand(2))
    how["q"].requires_grad_()
    if cause == "backend":
        monkeypatch.setenv("VARATTN_BACKEND", "hopper")
    else:
        with torch.inference_mode():
            how[cause] = how[cause].clone()
    before = how["k_cache"].clone(), how["v_cache"].clone()
    with pytest.raises((ValueError, RuntimeError), match=r"hopper|[iI]nference"):
        flash_attn_with_kvcache(**how)
    assert all(map(torch.equal, before, (how["k_cache"], how["v_cache"])))


@pytest.mark.parametrize(
    ("new", "spare_length", "rows"),
    [
        (1, 0, {"cache_batch_idx": integers(1, 2, 0, 0)}),
        (1, 1, {"block_table": integers([1], [2], [0], [0])}),
        (3, 9, {"block_table": integers([1, 3], [2, 4], [0, 0], [0, 0])}),
    ],
)
def test_spare_rows_may_share_a_reserved_page(new, spare_length, rows):
    how = {name: torch.randn(4, new, 2, 16) for name in "qkv"} | rows
    how["cache_seqlens"] = integers(7, 12, spare_length, spare_length)
    caches = dict(zip(("k_cache", "v_cache"), torch.randn(2, 5, PAGE, 2, 16), strict=True))
    out, _, keys, values = plainly(**{name: x[:2] for name, x in how.items()}, **caches)
    got = flash_attn_with_kvcache(**how, **caches)
    assert got.isfinite().all()
    torch.testing.assert_close(
        (got[:2], caches["k_cache"][1:], caches["v_cache"][1:]),
        (out.float(), keys[1:].float(), values[1:].float()),
    )


def test_where_nothing_is_read_a_query_past_the_rotary_table_is_nan():
    how = small(**ANGLES, q=torch.randn(2, 3, 2, 16), causal=True)
    with mock.patch.object(cache_rows, "may_read", return_value=False):
        out = flash_attn_with_kvcache(**how)
    assert out.isnan().any((2, 3)).tolist() == [[False] * 3, [False, False, True]]


@pytest.mark.parametrize(
    ("lengths", "table", "written"),
    [
        ([3, 6], [[0], [1]], {(0, 3): (0, 0), (0, 4): (0, 1), (1, 6): (1, 0), (1, 7): (1, 1)}),
        ([-1, 7], [[0], [1]], {(0, 0): (0, 1), (1, 7): (1, 0)}),
        ([0, 0], [[-1], [0]], {(0, 0): (1, 0), (0, 1): (1, 1)}),
        ([2**31 - 1, 0], [[0], [2]], {}),
    ],
)
def test_where_nothing_is_read_a_token_that_does_not_fit_is_dropped(lengths, table, written):
    how = small()
    k_cache, want = how["k_cache"], how["k_cache"].clone()
    for place, token in written.items():
        want[place] = how["k"][token]
    with mock.patch.object(cache_rows, "may_read", return_value=False):
        indices = (integers(*lengths), None, None, integers(*table))
        cache_rows.CacheRows(k_cache, how["v_cache"], 2, 2, *indices).append(how["k"], how["v"])
    assert torch.equal(k_cache, want)


def test_it_reads_nothing_from_the_device():
    """The meta device has no values, so a read raises."""
    how = drawn(21)
    assert {"rotary_cos", "cache_leftpad", "block_table"} < how.keys()
    how = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in how.items()}
    assert flash_attn_with_kvcache(**how).shape == how["q"].shape


@pytest.mark.parametrize("name", ["q", "k", "v", "k_cache"])
def test_a_gradient_raises(name):
    how = small()
    how[name].requires_grad_()
    out = flash_attn_with_kvcache(**how)
    with pytest.raises(RuntimeError, match="no gradient over a cache"):
        out.sum().backward()


def test_autocast_leaves_the_cache_in_place():
    how = {name: x.half() if x.ndim > 1 else x for name, x in small(**ANGLES).items()}
    want = flash_attn_with_kvcache(**how)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(flash_attn_with_kvcache(**how), want)


class TestBlockTable:
    q, pages = torch.randn(3, 4, 16), torch.randn(5, 4, 2, 16)
    cu_q, cu_k, table = boundaries([1, 2]), boundaries([6, 4]), integers([4, 0], [2, -1])

    def attend(self, q=q, k=pages, **changes):
        how = {"cu_seqlens_k": self.cu_k, "block_table": self.table, **changes}
        return varattn.varlen_attention(q, k, k, self.cu_q, **how)

    def test_the_drop_in_flops_and_vmap(self):
        k, cu = (
            self.pages[[4, 0, 2]].flatten(0, 1)[[*range(6), *range(8, 12)]],
            (self.cu_q, self.cu_k),
        )
        want = varattn.flash_attn_varlen_func(self.q, k, k, *cu, 2, 6)
        with FlopCounterMode(display=False) as counter:
            got = varattn.flash_attn_varlen_func(
                self.q, self.pages, self.pages, *cu, 2, 6, block_table=self.table
            )
        assert torch.equal(got, want)
        assert counter.get_total_flops() == 4 * (6 + 2 * 4) * 4 * 16
        mapped = torch.vmap(self.attend)(torch.stack([self.q * 2, self.q]))
        assert torch.equal(mapped[1], want)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"block_table": integers([4, 5], [2, 0])}, r"block_table\[0, 1\] is 5"),
            ({"cu_seqlens_k": boundaries([6, 5])}, r"block_table\[1, 1\] is -1"),
            ({"cu_seqlens_k": boundaries([9, 0])}, "sequence 0 has 9 keys"),
            ({"seqused_k": integers(7, 0)}, r"seqused_k\[0\] is 7"),
            ({"seqused_k": integers(-1, 0), "cu_seqlens_k": None}, r"seqused_k\[0\] is -1"),
            ({"block_table": table[:1]}, r"block_table has shape \(1, 2\)"),
            ({"block_table": table[0]}, r"block_table has shape \(2,\)"),
            ({"block_table": table.float()}, "block_table is torch.float32"),
            ({"k": pages[0]}, r"k has shape \(4, 2, 16\); it must be \(pages, page size"),
            ({"block_table": None}, r"k has shape \(5, 4, 2, 16\); it must be \(tokens"),
            ({"parents": integers(-1, 0), "cu_seqlens_k": None}, "does not combine with parents"),
        ],
    )
    def test_refusals(self, changes, message):
        with pytest.raises((ValueError, TypeError), match=message):
            self.attend(**changes)

    def test_an_edit_in_place_takes_effect_or_raises(self):
        table = self.table.clone()
        plan = varattn.Plan(self.cu_q, cu_seqlens_k=self.cu_k, block_table=table)
        plan(self.q, self.pages, self.pages)
        table[0, 0] = 3
        assert torch.equal(plan(self.q, self.pages, self.pages), self.attend(block_table=table))
        with pytest.raises(ValueError, match=r"block_table\[0, 0\] is 3"):
            plan(self.q, self.pages[:3], self.pages[:3])
        table[1, 0] = 9
        with pytest.raises(ValueError, match=r"block_table\[1, 0\] is 9"):
            plan(self.q, self.pages, self.pages)
