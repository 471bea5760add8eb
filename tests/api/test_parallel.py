"""`context_parallel_attention` on up to four real processes, against one."""

import itertools
import os
from unittest import mock

import pytest
import torch
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import varattn
from tests import ranks
from varattn.api.parallel import heads
from varattn.api.parallel.ranks import require_agreement

TOKENS = 48
CU = torch.tensor([0, 5, 5, 33, 34, 46], dtype=torch.int32)  # the last two rows are unused


def test_on_four_processes():
    ranks.assert_passes(__name__, 4)


def test_every_head_goes_to_one_rank_with_its_own_key_head():
    for kv_heads, group_size, size in itertools.product(range(1, 7), range(1, 7), range(1, 12)):
        shares = heads.shares(kv_heads * group_size, kv_heads, size)
        counts = [len(share.queries) for share in shares]
        assert max(counts) - min(counts) <= 1
        pairs = []
        for share in shares:
            calls = heads.calls(share, group_size)
            assert [key for call in calls for key in call.keys] == list(share.keys)
            for queries, keys in calls:
                assert len(queries) % len(keys) == 0
                pairs += [(q, keys[n * len(keys) // len(queries)]) for n, q in enumerate(queries)]
        assert pairs == [(q, q // group_size) for q in range(kv_heads * group_size)]


def test_a_group_must_be_one():
    q = torch.ones(4, 1, 8)
    with pytest.raises(TypeError, match=r"group is None.*init_process_group"):
        varattn.context_parallel_attention(q, q, q, CU, group=distributed.group.WORLD)


def inputs(query_heads=4, kv_heads=2, keys=(TOKENS,), dtype=torch.float32):
    torch.manual_seed(1)
    shapes = [(TOKENS, query_heads, 16), (*keys, kv_heads, 16), (*keys, kv_heads, 8)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def own(x, group, dim=0):
    return x.chunk(group.size(), dim)[group.rank()]


def compare(group, qkv, attend=varattn.context_parallel_attention, atol=1e-5, **options):
    """The output, the LSE and every gradient."""
    torch.manual_seed(2)
    tokens, query_heads, _ = qkv[0].shape
    dout, dlse = torch.randn(tokens, query_heads, 8), torch.randn(query_heads, tokens)
    sinks = options.pop("sinks", None)

    def results(attend, qkv, dout, dlse, **more):
        leaves = [x.clone().requires_grad_() for x in (*qkv, sinks) if x is not None]
        more |= {} if sinks is None else {"sinks": leaves[3]}
        out, lse = attend(*leaves[:3], CU, return_lse=True, **options, **more)
        return out, lse, *torch.autograd.grad([out, lse], leaves, [dout.to(out), dlse.to(lse)])

    out, lse, *grads = results(varattn.varlen_attention, qkv, dout, dlse)
    slices = [own(x, group) for x in qkv]
    got = results(attend, slices, own(dout, group), own(dlse, group, 1), group=group)
    if sinks is not None:
        distributed.all_reduce(got[-1], group=group)
    want = own(out, group), own(lse, group, 1), *(own(x, group) for x in grads[:3]), *grads[3:]
    torch.testing.assert_close(got, want, rtol=0, atol=atol)


def check_any_heads_on_any_ranks():
    for size in (1, 2, 3, 4):
        for group in ranks.groups_of(size):
            for query_heads, kv_heads in ((1, 1), (2, 1), (3, 3), (8, 4), (9, 3), (15, 5), (7, 1)):
                qkv = inputs(query_heads, kv_heads)  # it also seeds the ranks alike
                slopes, sinks = torch.rand(len(CU) - 1, query_heads), torch.randn(query_heads)
                compare(group, qkv, causal=True, alibi_slopes=slopes, sinks=sinks)


def check_every_option():
    group, used = distributed.group.WORLD, torch.tensor([3, 0, 20, 1, 12])
    forest = {"parents": torch.tensor([-1, 0, 0, 2, -1]), "bidirectional": used > 5}
    for options in (
        {"max_seqlen": 28},
        {"window_size": (3, 7), "softmax_scale": 0.6, "softcap": 2.0},
        {"seqused_q": used, "seqused_k": used // 2, "alibi_slopes": torch.rand(4)},
        {"causal": True, **forest},
        {"causal": True, "backend": "torch"},
    ):
        compare(group, inputs(), **options)
    compare(group, inputs(keys=(96,)), cu_seqlens_k=CU * 2, max_seqlen_k=56, causal=True)
    compare(group, inputs(dtype=torch.float64), atol=1e-12, backend="torch")
    for dtype in (torch.float16, torch.bfloat16):  # with no shared key head, the same bits
        compare(group, inputs(8, 4, dtype=dtype), atol=0, causal=True)
    with torch.autocast("cpu", torch.bfloat16):
        compare(group, inputs(8, 4), atol=0)


def check_pages_are_sliced_as_tokens_are():
    group, qkv = distributed.group.WORLD, inputs(keys=(20, 8))
    options = {"block_table": torch.randperm(20).view(5, 4), "seqused_k": torch.arange(5) * 8}
    got = varattn.context_parallel_attention(
        *(own(x, group) for x in qkv), CU, group=group, **options
    )
    torch.testing.assert_close(got, own(varattn.varlen_attention(*qkv, CU, **options), group))


def check_a_mesh():
    mesh = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    for name in mesh.mesh_dim_names:

        def attend(*given, group, name=name, **options):
            return varattn.context_parallel_attention(*given, group=mesh[name], **options)

        compare(mesh[name].get_group(), inputs(), attend)
    with pytest.raises(ValueError, match="2 dimensions"):
        varattn.context_parallel_attention(*inputs(), CU, group=mesh)


def check_checkpointing_with_idle_ranks():
    def attend(*given, **options):
        return checkpoint(
            varattn.context_parallel_attention, *given, use_reentrant=False, **options
        )

    compare(distributed.group.WORLD, inputs(2, 1), attend)


def check_compiled():
    attend = torch.compile(varattn.context_parallel_attention, backend="aot_eager", fullgraph=True)
    compare(distributed.group.WORLD, inputs(6, 2), attend, causal=True)


def check_dropout_differs_between_heads_and_follows_the_seed():
    group = distributed.group.WORLD
    q, k, v = (own(x, group).expand(-1, 4, -1) for x in inputs(1, 1))
    v = v.clone().requires_grad_()

    def attend():
        torch.manual_seed(3)
        return varattn.context_parallel_attention(q, k, v, CU, group=group, dropout_p=0.5)

    out = attend()
    assert len(out.unique(dim=1)[0]) == 4
    assert out.equal(attend())
    # The output is linear in v, so this holds only if the backward drops the same scores.
    difference = (v * torch.autograd.grad(out.sum(), v)[0]).sum() - out.sum()
    distributed.all_reduce(difference := difference.detach())
    assert abs(difference) < 1e-3
    draws = [None] * 4
    distributed.all_gather_object(draws, torch.rand(1).item())
    assert len(set(draws)) == 1


def check_bad_input_raises_on_every_rank():
    group = distributed.group.WORLD
    qkv = [own(x, group) for x in inputs(2, 1)]  # two ranks have no heads
    for cu, options, cause in (
        (CU * 2, {}, "ends at 92; it must not pass the 48 rows"),
        (CU, {"sinks": torch.zeros(1)}, r"sinks has shape \(1,\); it must be \(2,\)"),
        (CU, {"backend": "fast"}, "backend is 'fast'"),
    ):
        with pytest.raises(ValueError, match=cause):
            varattn.context_parallel_attention(*qkv, cu, group=group, **options)


def test_the_ranks_compare_notes_through_their_tensors_own_card():
    with FakeTensorMode():
        q = torch.empty(3, device="cuda:1")
    events, group = mock.MagicMock(), mock.Mock(size=lambda: 1)
    events.gather.side_effect = lambda everyone, own, _: everyone.__setitem__(0, own)
    with (
        mock.patch.object(torch.cuda, "device", events.device),
        mock.patch.object(distributed, "all_gather_object", events.gather),
    ):
        require_agreement(group, {"q": q}, {})
    names = [name for name, *_ in events.mock_calls]
    assert names == ["device", "device().__enter__", "gather", "device().__exit__"]
    events.device.assert_called_once_with(1)


def check_ranks_that_disagree():
    group = distributed.group.WORLD
    q, k, v = (own(x, group) for x in inputs())
    agreed = {"q": q, "k": k, "v": v, "cu_seqlens": CU, "group": group}
    with mock.patch.dict(os.environ, VARATTN_CHECK="1"):
        for name, value in (
            ("q", q[1:]),
            ("k", k.double()),
            ("v", v.clone().requires_grad_()),
            ("cu_seqlens", CU.clamp(max=40)),
            ("cu_seqlens", CU.flip(0)),
            ("parents", torch.full((5,), -1)),
            ("causal", True),
        ):
            given = agreed | ({name: value} if group.rank() == 2 else {})
            with pytest.raises(ValueError, match=f"disagree on {name}: .* rank 2 has"):
                varattn.context_parallel_attention(**given)
        compare(group, inputs())


def check_the_work_is_even_and_the_bytes_match_the_manual():
    """One document has nine tenths of the tokens."""
    cu = torch.tensor([0, 2, 45, 48])
    for size, (query_heads, kv_heads) in itertools.product((2, 4), ((8, 4), (8, 2), (4, 1))):
        for group in ranks.groups_of(size):
            whole = [x.requires_grad_() for x in inputs(query_heads, kv_heads)]
            with FlopCounterMode(display=False) as alone:
                varattn.varlen_attention(*whole, cu, causal=True).sum().backward()
            with (
                FlopCounterMode(display=False) as flops,
                mock.patch.object(
                    distributed, "all_to_all_single", wraps=distributed.all_to_all_single
                ) as spy,
            ):
                slices = [own(x, group) for x in whole]
                out = varattn.context_parallel_attention(*slices, cu, group=group, causal=True)
                out.sum().backward()
            assert flops.get_total_flops() * size == alone.get_total_flops() > 0
            sent = sum(sum(x.args[3]) - x.args[3][group.rank()] for x in spy.call_args_list)
            widths = (query_heads + max(kv_heads, size)) * (16 + 8)
            assert sent == 2 * TOKENS * widths * (size - 1) / size**2
