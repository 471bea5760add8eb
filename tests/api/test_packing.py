"""Between padded batches and packs."""

import pytest
import torch

import varattn


def test_unpad_and_pad():
    x = torch.randn(3, 4, 2, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    packed, indices, cu, longest, used = varattn.unpad_input(x, mask)
    assert (indices.tolist(), cu.tolist(), used.tolist()) == (
        [0, 1, 9, 10, 11],
        [0, 2, 2, 5],
        [2, 0, 3],
    )
    assert (longest, cu.dtype, used.dtype) == (3, torch.int32, torch.int32)
    padded = varattn.pad_input(packed, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(
        torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float()
    )

    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, _, cu, _, used = varattn.unpad_input(x, mask, unused)
    assert (cu.tolist(), used.tolist()) == ([0, 3, 4, 7], [2, 0, 3])


def test_bad_packing_arguments():
    x, mask = torch.ones(1, 3, 2), torch.tensor([[0, 1, 1]])
    with pytest.raises(ValueError, match="attention_mask has shape"):
        varattn.unpad_input(x, mask.T)
    with pytest.raises(ValueError, match="values other than 0 and 1"):
        varattn.unpad_input(x, mask * 2)
    with pytest.raises(ValueError, match="unused_mask marks a slot at or before"):
        varattn.unpad_input(x, mask, 1 - mask)
    with pytest.raises(ValueError, match="indices run from 0 to 3"):
        varattn.pad_input(x[0], torch.tensor([0, 1, 3]), 1, 3)
    with pytest.raises(ValueError, match=r"position_ids has shape \(3, 1, 256\)"):
        varattn.cu_seqlens_from_position_ids(torch.arange(256).expand(3, 1, 256))


@pytest.mark.parametrize(
    ("ids", "cu", "longest"),
    [
        ([0, 1, 2, 0, 1], [0, 3, 5], 3),
        ([5, 6, 7], [0, 3], 3),
        ([2, 3, 4, 2, 3], [0, 3, 5], 3),
        ([0, 1, 2, 10, 11], [0, 5], 5),
        ([0, 0, 0], [0, 1, 2, 3], 1),
        ([[0, 1, 2], [3, 4, 0]], [0, 3, 5, 6], 3),
        ([], [0], 0),
    ],
)
def test_boundaries_from_position_ids(ids, cu, longest):
    got, got_longest = varattn.cu_seqlens_from_position_ids(torch.tensor(ids, dtype=torch.int64))
    assert (got.tolist(), got.dtype, got_longest, type(got_longest)) == (
        cu,
        torch.int32,
        longest,
        int,
    )
