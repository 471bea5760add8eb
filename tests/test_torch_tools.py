"""varattn under the rest of torch: its counter, its transforms, its exporters and odd tensors."""

import functools
import io
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import varattn
from tests.problem import boundaries
from tests.targets import one_process
from varattn import reference
from varattn.backends.launch import Launch

CU = boundaries([4, 5])


def layer(x, cu=CU, **options):
    return varattn.varlen_attention(x, x[:, :2] * 2, x[:, 2:] + 1, cu, causal=True, **options)


@pytest.fixture
def launches():
    with mock.patch.object(Launch, "forward", autospec=True, side_effect=Launch.forward) as spy:
        yield spy


def flops(job):
    with FlopCounterMode(display=False) as counter:
        job()
    return counter.get_total_flops()


class TestFlops:
    def test_both_passes(self, target):
        how = {"device": target.device, "dtype": target.dtype(), "requires_grad": True}
        size, value_size = target.size(32), target.size(16)
        shapes = [(9, 4, size), (12, 2, size), (12, 2, value_size)]
        q, k, v = (torch.randn(shape, **how) for shape in shapes)
        cu_q, cu_k, used = (x.to(target.device) for x in (CU, boundaries([6, 6]), CU.diff() + 1))
        plan = varattn.Plan(cu_q, cu_seqlens_k=cu_k, seqused_k=used, backend=target.backend)
        scores, out = 4 * (4 * 5 + 5 * 6), plan(q, k, v)
        assert flops(lambda: plan(q, k, v)) == 2 * scores * (size + value_size)
        assert flops(out.sum().backward) == 2 * scores * (3 * size + 2 * value_size)

    def test_they_are_those_of_sdpa_on_each_sequence(self):
        x, sdpa = torch.randn(9, 4, 8), torch.nn.functional.scaled_dot_product_attention
        alone = x.transpose(0, 1).split([4, 5], 1)
        with sdpa_kernel(SDPBackend.MATH):
            want = flops(lambda: [sdpa(y, y, y, is_causal=True) for y in alone])
        assert flops(lambda: layer(x)) == want > 0

    def test_with_no_values_the_hint_bounds_them(self):
        x, cu = torch.ones(9, 4, 8, device="meta"), CU.to("meta")
        counts = [flops(functools.partial(layer, x, cu, max_seqlen=n)) for n in (5, None)]
        assert counts == [4 * 4 * 8 * 9 * keys for keys in (5, 9)]


@pytest.mark.parametrize(("word", "runs"), [("attention", 1), ("nothing", 2)])
def test_selective_checkpointing_finds_the_op_by_name(word, runs, launches):
    def policy(ctx, op, *args, **kwargs):
        kinds = checkpoint.CheckpointPolicy
        return kinds.MUST_SAVE if word in str(op) else kinds.PREFER_RECOMPUTE

    x = torch.randn(9, 4, 8, requires_grad=True)
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    out = checkpoint.checkpoint(
        lambda x: layer(x).sin(), x, use_reentrant=False, context_fn=contexts
    )
    got = torch.autograd.grad(out.sum(), x)
    assert launches.call_count == runs
    assert torch.equal(got[0], torch.autograd.grad(layer(x).sin().sum(), x)[0])


class TestTorchFunc:
    NAMES = ("q", "k", "v", "sinks", "alibi_slopes", "cu_seqlens")

    @staticmethod
    def loss(attention, q, k, v, sinks, slopes, cu):
        out, lse = attention(q, k, v, cu, causal=True, sinks=sinks, alibi_slopes=slopes)
        return out.float().sin().sum() + lse.cos().sum()

    @staticmethod
    def three_examples():
        shapes = [(9, 4, 16), (9, 2, 16), (9, 2, 8), (4,), (2, 4)]
        cu = torch.stack([boundaries(x) for x in ([4, 5], [8, 1], [2, 7])])
        return [*(torch.randn(3, *shape) for shape in shapes), cu]

    @pytest.mark.parametrize(
        "mapped", [NAMES, NAMES[:5], NAMES[:3], *((name,) for name in NAMES)], ids="+".join
    )
    def test_per_example_gradients(self, mapped, launches):
        ours = functools.partial(varattn.varlen_attention, return_lse=True)
        examples = self.three_examples()
        dims = tuple(1 if name in mapped else None for name in self.NAMES)
        given = [
            x[0] if at is None else x.movedim(0, 1) for x, at in zip(examples, dims, strict=True)
        ]
        gradient = torch.func.grad(functools.partial(self.loss, ours), (0, 1, 2, 3))
        got = torch.vmap(gradient, dims)(*given)
        assert launches.call_count == (3 if "cu_seqlens" in mapped else 1)
        for i in range(3):
            one = [x[0 if at is None else i].clone() for x, at in zip(examples, dims, strict=True)]
            leaves = [x.requires_grad_() for x in one[:4]]
            want = torch.autograd.grad(self.loss(reference.attention, *one), leaves)
            torch.testing.assert_close([x[i] for x in got], list(want), rtol=1e-4, atol=1e-4)

    def test_on_each_backend(self, target):
        x = torch.randn(2, 9, 4, target.size(16)).to(target.device, target.dtype())
        cu = CU.to(target.device)

        def loss(x):
            return layer(x, cu, backend=target.backend).float().sin().sum()

        want = [torch.autograd.grad(loss(y.requires_grad_()), y)[0] for y in map(torch.clone, x)]
        torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x), torch.stack(want))

    def test_vmap_twice_and_then_backward(self):
        x = torch.randn(2, 3, 9, 4, 8, requires_grad=True)
        got = torch.vmap(torch.vmap(layer))(x)
        want = torch.stack([layer(y) for y in x.flatten(0, 1)]).view_as(got)
        torch.testing.assert_close(
            *([y, torch.autograd.grad(y.sin().sum(), x)] for y in (got, want))
        )

    def test_vmap_with_no_gradient_compiles_whole(self):
        x, each = torch.randn(2, 9, 4, 8), torch.vmap(layer)
        assert torch.equal(torch.compile(each, backend="aot_eager", fullgraph=True)(x), each(x))
        with pytest.raises(ValueError, match="no examples"):
            each(x[:0])

    def test_a_compiled_gradient_of_the_arguments_themselves(self):
        inputs = torch.randn(3, 9, 2, 8)
        gradient = torch.func.grad(
            lambda *x: varattn.varlen_attention(*x, CU).sin().sum(), (0, 1, 2)
        )
        compiled = torch.compile(gradient, backend="aot_eager")
        torch.testing.assert_close(compiled(*inputs), gradient(*inputs))

    def test_jacobians(self):
        x, jacobian = torch.randn(9, 4, 2), torch.autograd.functional.jacobian
        want = jacobian(layer, x)
        torch.testing.assert_close(torch.func.jacrev(layer)(x), want)
        torch.testing.assert_close(jacobian(layer, x, vectorize=True), want)

    def test_dropout_follows_vmaps_randomness(self):
        x, dropped = (
            torch.randn(9, 4, 8).expand(2, -1, -1, -1),
            functools.partial(layer, dropout_p=0.5),
        )
        assert torch.equal(*torch.vmap(dropped, randomness="same")(x))
        assert not torch.equal(*torch.vmap(dropped, randomness="different")(x))

    @pytest.mark.parametrize(
        "attention",
        [
            lambda x: varattn.VarlenAttention.apply(x, x, x, CU, 5, True, 0.3),
            lambda x: varattn.flash_attn_func(x[None], x[None], x[None]),
            lambda x: varattn.Plan(CU + 0)(x, x, x),
        ],
    )
    @pytest.mark.parametrize("compiled", [False, True])
    def test_the_other_ways_in(self, attention, compiled):
        def loss(x):
            return attention(x).sin().sum()

        torch.compiler.reset()
        x, each = torch.randn(2, 9, 2, 8, requires_grad=True), torch.vmap(torch.func.grad(loss))
        got = (torch.compile(each, backend="aot_eager") if compiled else each)(x.detach())
        torch.testing.assert_close(got, torch.autograd.grad(loss(x[0]) + loss(x[1]), x)[0])

    def test_what_has_no_derivative_raises(self):
        x, gradient = torch.randn(9, 4, 8), torch.func.grad(lambda x: layer(x).sin().sum())
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(layer, (x,), (x,))
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.func.grad(lambda x: gradient(x).sum())(x)

    def test_bad_boundaries_are_still_refused(self):
        with pytest.raises(ValueError, match="falls from 9 to 4"):
            torch.vmap(layer, (None, 0))(torch.ones(9, 4, 8), torch.stack([CU, CU.flip(0)]))


@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "dout"])
def test_a_view_that_is_negated_lazily(target, which):
    def results(q, k, v, dout):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = varattn.varlen_attention(*leaves, CU.to(target.device), backend=target.backend)
        return out, *torch.autograd.grad(out, leaves, dout)

    given = list(torch.randn(4, 9, 2, target.size(16)).to(target.device, target.dtype()))
    want = results(*given)  # first, so that a ready launch is there to be misused
    given[which] = torch._neg_view(-given[which])
    assert all(map(torch.equal, results(*given), want))


def test_a_gradient_of_zeros_that_has_no_memory():
    x = torch.randn(9, 4, 8, requires_grad=True)
    assert not torch.autograd.grad(layer(x).sgn().sum(), x)[0].any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (torch.Tensor.to_sparse, "has the layout torch.sparse_coo"),
        (lambda x: torch.nested.as_nested_tensor(list(x)), "is a nested tensor"),
        (
            lambda x: torch.nested.as_nested_tensor([x, x], layout=torch.jagged),
            "is a nested tensor",
        ),
    ],
)
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "cu_seqlens"])
def test_sparse_and_nested_tensors_are_refused(convert, words, name):
    x = torch.randn(9, 2, 8)
    given = {"q": x, "k": x, "v": x, "sinks": torch.ones(2), "cu_seqlens": CU}
    varattn.varlen_attention(**given)
    with pytest.raises(TypeError, match=f"{name} {words}"):
        varattn.varlen_attention(**given | {name: convert(given[name])})
    with pytest.raises(TypeError, match=f"q {words}"):
        varattn.flash_attn_func(convert(x[None]), x[None], x[None])


def test_sharded_heads_are_refused_with_a_cure_that_works():
    x = torch.randn(9, 2, 8)
    with one_process() as mesh:
        q = DTensor.from_local(x, mesh, [Shard(1)])
        with pytest.raises(TypeError, match=r"q is a DTensor.*to_local"):
            varattn.varlen_attention(q, q, q, CU)
        out = varattn.varlen_attention(*[q.to_local()] * 3, CU)
        whole = DTensor.from_local(out, mesh, [Shard(1)]).full_tensor()
    assert torch.equal(whole, varattn.varlen_attention(x, x, x, CU))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_is_refused(dynamo):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return layer(x)

    with pytest.raises(RuntimeError, match="cannot be exported to ONNX"):
        torch.onnx.export(Layer(), (torch.randn(9, 4, 8),), io.BytesIO(), dynamo=dynamo)


@pytest.mark.parametrize(
    "window", [torch.tensor([2, 1]), tuple(torch.tensor([2, 1])), np.array([2, 1])], ids=type
)
def test_the_drop_ins_take_tensors_for_numbers(window):
    x = torch.randn(1, 9, 2, 8)
    want = varattn.flash_attn_func(x, x, x, 0.0, 0.5, False, (2, 1), 2.0)
    dropout_p, scale, causal, softcap = map(torch.tensor, (0.0, 0.5, False, 2.0))
    assert torch.equal(
        varattn.flash_attn_func(x, x, x, dropout_p, scale, causal, window, softcap), want
    )
    with pytest.raises(ValueError, match="softmax_scale requires a gradient"):
        varattn.flash_attn_func(x, x, x, softmax_scale=scale.requires_grad_())
    with pytest.raises(TypeError, match=r"window_size\[0\] is 2.0"):
        varattn.flash_attn_func(x, x, x, window_size=torch.tensor([2.0, 1.0]))
