"""`parents` and `bidirectional` as arguments, and under torch's tools."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import varattn
from tests.problem import boundaries
from varattn import reference

CU, PARENTS = boundaries([4, 3, 2, 1]), torch.tensor([-1, 0, 1, 0])
BOTH_WAYS = torch.tensor([True, False, False, False])
FOREST = {"causal": True, "parents": PARENTS, "bidirectional": BOTH_WAYS}


def with_gradient(attend, q):
    q = q.detach().requires_grad_()
    out = attend(q)
    return out, *torch.autograd.grad(out.square().sum(), q)


def expected(q, **changes):
    return with_gradient(lambda x: reference.attention(x, x, x, CU, **FOREST | changes)[0], q)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"parents": [-1, 0, 1, 0]}, TypeError, "parents is a list"),
        ({"parents": PARENTS.float()}, TypeError, "parents is torch.float32"),
        ({"parents": PARENTS[:3]}, ValueError, "parents has 3 entries"),
        ({"parents": PARENTS.to("meta")}, ValueError, "parents is on meta"),
        ({"parents": torch.tensor([-1, 1, 0, 0])}, ValueError, r"parents\[1\] is 1"),
        ({"parents": torch.tensor([-2, 0, 0, 0])}, ValueError, r"parents\[0\] is -2"),
        ({"parents": torch.tensor([-1, 0, 0, 1])}, ValueError, "in preorder"),
        ({"parents": torch.tensor([-1, -1, 0, 1])}, ValueError, "in preorder"),
        ({"bidirectional": BOTH_WAYS.int()}, TypeError, "it must be torch.bool"),
        ({"bidirectional": BOTH_WAYS[:1]}, ValueError, "bidirectional has 1 entries"),
        ({"cu_seqlens_k": boundaries([1, 2, 3, 4])}, ValueError, "leave out cu_seqlens_k"),
        ({"causal": False, "window_size": (3, 2)}, ValueError, "right side is 2"),
    ],
)
def test_bad_arguments(changes, kind, words):
    with pytest.raises(kind, match=words):
        varattn.Plan(CU, **FOREST | changes)


def test_an_edit_in_place_takes_effect_or_raises_and_spares_the_backward():
    q, parents = torch.randn(10, 2, 8, requires_grad=True), PARENTS.clone()
    plan = varattn.Plan(CU, **FOREST | {"parents": parents})
    out = plan(q, q, q)
    parents.numpy()[3] = 2
    torch.testing.assert_close((out, *torch.autograd.grad(out.square().sum(), q)), expected(q))
    torch.testing.assert_close(plan(q, q, q), expected(q, parents=parents)[0])
    parents[2] = 0
    parents[3] = 1
    with pytest.raises(ValueError, match="preorder"):
        plan(q, q, q)


def attend(x, parents=PARENTS):
    return varattn.varlen_attention(x, x, x, CU, **FOREST | {"parents": parents})


def test_compiled_and_mapped():
    q, others = torch.randn(10, 2, 8), torch.tensor([-1, -1, 1, 2])
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(with_gradient(compiled, q), expected(q))
    mapped = torch.vmap(attend, (None, 0))(q, torch.stack([PARENTS, others]))
    torch.testing.assert_close(tuple(mapped), (expected(q)[0], expected(q, parents=others)[0]))


def test_flops_count_the_ancestors_keys():
    with FlopCounterMode(display=False) as counter:
        attend(torch.randn(10, 2, 8))
    assert counter.get_total_flops() == 4 * 2 * 8 * (4 * 4 + 3 * 7 + 2 * 9 + 1 * 5)
