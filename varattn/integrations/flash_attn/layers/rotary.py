"""Rotary position embeddings, with flash-attn 2.8's arguments."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.api.rotary import rotated
from varattn.backends.boundaries import may_read


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is (B, S, H, D), or with `cu_seqlens` (T, H, D). cos and sin are (positions, pairs).

    Each sequence's positions start at its offset. `max_seqlen` is only a hint, and is not needed.
    """
    if x.ndim != (dims := 4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have {dims} dimensions")
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; they must both be "
            f"(positions, pairs), with at most {x.shape[-1] // 2} pairs"
        )
    offsets: Any = seqlen_offsets
    token = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        wanted = token + (offsets[:, None] if torch.is_tensor(offsets) else offsets)
    else:
        b = torch.searchsorted(cu_seqlens[1:-1].long(), token, right=True)
        wanted = token - cu_seqlens[b] + (offsets[b] if torch.is_tensor(offsets) else offsets)
        wanted = wanted.masked_fill((token < cu_seqlens[0]) | (token >= cu_seqlens[-1]), 0)
    positions = wanted.clamp(0, len(cos) - 1)
    outside = positions != wanted
    if tracing.values_are_known(outside) and may_read(outside) and outside.any():
        raise ValueError(f"cos has {len(cos)} positions, and a token's is {wanted[outside][0]}")
    # Where nobody looks, a position that the table lacks must not look right.
    cos = cos[positions].masked_fill(outside[..., None], torch.nan)
    saved = cos.requires_grad or sin.requires_grad  # their gradients need x as it is now
    out = rotated(x.clone() if saved else x, cos, sin[positions], interleaved)
    return _overwrite(x, out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. qkv is (B, S, 3, H, D), or (B, S, H + 2 Hkv, D) with H given."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        sizes = [qkv.shape[3]] * 3
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        sizes = [num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2]
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)}, and num_heads_q is {num_heads_q}; it must be "
            "(batch, tokens, 3, heads, size), or (batch, tokens, num_heads_q + 2 x key heads, size)"
        )
    q, k, _ = qkv.flatten(2, -2).split(sizes, 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    out, how = qkv.flatten(2, -2).clone(), (interleaved, False, seqlen_offsets)
    out[:, :, : sizes[0]] = apply_rotary_emb(q, cos, sin, *how)
    out[:, :, sizes[0] : sum(sizes[:2])] = apply_rotary_emb(k, cos_k, sin_k, *how)
    return _overwrite(qkv, out.reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of kv, which is (B, S, 2, Hkv, D), in place."""
    out = kv.clone()
    out[:, :, 0] = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _overwrite(kv, out)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x is (B, S, H, D). cos and sin are each token's own: (S, pairs) or (B, S, pairs)."""
    return rotated(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def _overwrite(x: Tensor, out: Tensor) -> Tensor:
    """Write `out` to x, and give a tensor with its values and its gradient.

    flash-attn's kernel does not tell autograd of its write, so it takes tensors that torch refuses
    to change in place. Eager code takes them here too. Where it can, it still counts the write, so
    that a backward which needed the old values raises. It cannot on a view from `unbind` or
    `split`, as torch would then refuse to use the other views.
    """
    if not (x.requires_grad and tracing.is_plain_python()):
        return x.copy_(out)
    if torch.is_grad_enabled():
        with contextlib.suppress(RuntimeError):
            return x.copy_(out)
    (x.data if internals.is_one_of_several_views(x) else x.detach()).copy_(out.detach())
    return out if out.requires_grad else x


class RotaryEmbedding(torch.nn.Module):
    """Model code subclasses it, so its private names are flash-attn's too."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise NotImplementedError("varattn's stand-in for flash-attn has no xPos (scale_base)")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale = self.scale_base = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim
        return 1 / self.base**exponents

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        cos = self._cos_cached
        fits = cos is not None and (cos.device, cos.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached and not (self.training and cos.is_inference()):
            return
        frequencies = self.inv_freq
        if frequencies.dtype != torch.float32:  # a cast of the model has rounded them
            frequencies = self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)
        angles = positions[:, None] * frequencies.to(positions.device)
        self._seq_len_cached = seqlen
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates the queries and the keys in place.

        qkv is (B, S, 3, H, D), or (B, S, H + 2 Hkv, D) with `num_heads_q`. With kv, which is
        (B, S, 2, Hkv, D), it is the queries alone, and both are returned.
        """
        if max_seqlen is None:
            offset = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = int(offset) + max(qkv.shape[1], 0 if kv is None else kv.shape[1])
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, how = self._cos_cached, self._sin_cached, (self.interleaved, seqlen_offset)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, None, None, *how, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, *how)
