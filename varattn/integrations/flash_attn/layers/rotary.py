"""Rotary position embeddings, with flash-attn 2.8's arguments."""

from typing import Any

import torch
from torch import Tensor

from varattn import tracing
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
    out = rotated(x, cos, sin[positions], interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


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

        def rotate(x: Tensor) -> None:
            table = (self._cos_cached, self._sin_cached)
            apply_rotary_emb(x, *table, self.interleaved, True, seqlen_offset)

        if kv is not None:
            rotate(qkv)
            rotate(kv[:, :, 0])
            return qkv, kv
        if qkv.ndim == 5:
            rotate(qkv[:, :, 0])
            rotate(qkv[:, :, 1])
        elif num_heads_q is None:
            raise ValueError("qkv has four dimensions; pass num_heads_q, or kv")
        else:
            rotate(qkv[:, :, : (qkv.shape[2] + num_heads_q) // 2])
        return qkv
