"""The oracle: attention written plainly, one dense sequence at a time, differentiated by autograd.

It computes in the dtype of its inputs. Pass float64 for the truth, or a kernel's own dtype for the
error that plain PyTorch makes. It imports nothing from the code that it judges.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Block(NamedTuple):
    """One sequence's queries, and its keys after those of its ancestors."""

    queries: slice
    keys: Tensor  # rows of the pack
    scores: Tensor  # (H, Lq, Lk), -inf where a key is not seen
    kept: Tensor  # broadcasts to scores: 0 where dropped, else 1 / (1 - p)


def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sinks: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output (Tq, H, Dv) and the LSE (H, Tq). `options` are those of `blocks`."""
    tokens, heads, _ = q.shape
    out = q.new_zeros(tokens, heads, v.shape[2])
    lse = q.new_full((heads, tokens), -torch.inf)
    for block in blocks(q, k, cu_seqlens, **options):
        weights, lse[:, block.queries] = softmax(block.scores, sinks)
        values = by_query_head(v[block.keys], heads)
        out[block.queries] = ((weights * block.kept) @ values).transpose(0, 1)
    return out, lse


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Probabilities and LSE. The sink is one more column; a row with no terms gives 0 and -inf."""
    heads, queries, _ = scores.shape
    column = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    logits = torch.cat([scores, column[:, None, None].expand(heads, queries, 1)], dim=2)
    empty = (logits == -torch.inf).all(dim=2, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(dim=2).masked_fill(empty, 0)[..., :-1]
    return weights, logits.logsumexp(dim=2).masked_fill(empty[..., 0], -torch.inf)


def by_query_head(rows: Tensor, heads: int) -> Tensor:
    """(L, Hkv, D) as (H, L, D), each key head repeated for its group."""
    return rows.repeat_interleave(heads // rows.shape[1], dim=1).transpose(0, 1)


def blocks(
    q: Tensor,
    k: Tensor,
    cu_seqlens: Tensor,
    *,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    parents: Tensor | None = None,
    bidirectional: Tensor | None = None,
) -> Iterator[Block]:
    """Every sequence's scores. The arguments mean what they do in `varlen_attention`."""
    heads = q.shape[1]
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    left, right = window_size[0], 0 if causal else window_size[1]
    cu_k = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    all_keys, key_slots = _slices(cu_k, seqused_k), cu_k.diff().tolist()
    parent_of = [-1] * len(all_keys) if parents is None else parents.tolist()

    for b, queries in enumerate(_slices(cu_seqlens, seqused_q)):
        keys, j = (x.to(q.device) for x in _keys_on_path(b, all_keys, key_slots, parent_of))
        i = torch.arange(queries.stop - queries.start, device=q.device)[:, None]
        if parents is None and bidirectional is None:
            position = i + len(j) - len(i)
        else:
            position = i + key_slots[b] - int(cu_seqlens[b + 1] - cu_seqlens[b])

        scores = scale * (q[queries].transpose(0, 1) @ by_query_head(k[keys], heads).mT)
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[b]
            bias = slopes.detach().double()[:, None, None] * (position - j).abs()
            scores = scores - bias.to(scores.dtype)
        if left >= 0:
            scores = scores.masked_fill(j < position - left, -torch.inf)
        if right >= 0 and (bidirectional is None or not bidirectional[b]):
            scores = scores.masked_fill(j > position + right, -torch.inf)

        kept = scores.new_ones(())
        if dropout_p > 0:
            if seed is None:
                raise ValueError(f"seed is None; dropout_p={dropout_p} needs one")
            survivors = dropout_mask(int(seed), heads, queries, j.tolist(), dropout_p)
            kept = kept * survivors.to(q.device) / (1 - dropout_p)
        yield Block(queries, keys, scores, kept)


def _keys_on_path(
    b: int, keys: list[slice], slots: list[int], parents: list[int]
) -> tuple[Tensor, Tensor]:
    """The keys from the root to sequence b, and their positions, which are negative before b."""
    rows, positions, start = list[int](), list[int](), 0
    while b >= 0:
        rows[:0] = range(keys[b].start, keys[b].stop)
        positions[:0] = range(start, start + keys[b].stop - keys[b].start)
        b = parents[b]
        start -= slots[b]
    return torch.tensor(rows, dtype=torch.int64), torch.tensor(positions, dtype=torch.int64)


def dropout_mask(
    seed: int, heads: int, queries: slice, keys: Sequence[int], dropout_p: float
) -> Tensor:
    """True where dropout keeps a probability, (H, Lq, Lk), by the formula in backends/dropout.py.

    It relies on NumPy's unsigned words to wrap around, and shares nothing with the backends.
    """
    (head, row, _), key = np.ogrid[:heads, queries, :1], np.array(keys, dtype=np.int64)
    golden, (high, low) = 2654435769, divmod(seed, 2**32)
    row_word = murmur_finaliser(murmur_finaliser(low + row) + head * golden)
    bits = murmur_finaliser(row_word ^ murmur_finaliser(high + key * golden))
    return torch.from_numpy(bits // 2 >= np.floor(dropout_p * 2**31))


def murmur_finaliser(words: Any) -> Any:
    """MurmurHash3's last step, on the low 32 bits of each integer in an array."""
    words = words.astype(np.uint32)
    for shift, multiplier in ((16, 2246822507), (13, 3266489909), (16, 1)):
        words = (words ^ (words >> np.uint32(shift))) * np.uint32(multiplier)
    return words


def _slices(cu_seqlens: Tensor, seqused: Tensor | None) -> list[slice]:
    starts = cu_seqlens[:-1].tolist()
    lengths = (cu_seqlens.diff() if seqused is None else seqused).tolist()
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
