"""The dropout generator in PyTorch. The C++, CUDA and Triton kernels compute the same bits.

It hashes the seed, the head, the query's row in the pack, and the key's index in its sequence,
which is negative for an ancestor's key. With MurmurHash3's finaliser as `mix`, modulo 2^32:

    row_word = mix(mix(seed_low + row) + head * 0x9E3779B9)
    key_word = mix(seed_high + key * 0x9E3779B9)
    kept     = mix(row_word ^ key_word) >> 1 >= floor(p * 2^31)

Only the last mix is done for each score; a tile shares the rest. The backward computes them again.
"""

from torch import Tensor

_WORD = 0xFFFFFFFF
_STEP = 0x9E3779B9  # 2^32 over the golden ratio


def threshold(dropout_p: float) -> int:
    """A score element is dropped when its 31 random bits are below this."""
    return int(dropout_p * 2**31)


def kept(seed: Tensor, head: Tensor, row: Tensor, key: Tensor, dropout_p: float) -> Tensor:
    """Which score elements survive. `head`, `row` and `key` are int64 and broadcast together."""
    row_word = _mix(_mix(seed + row) + head * _STEP)
    key_word = _mix((seed >> 32) + key * _STEP)
    return _mix(row_word ^ key_word) >> 1 >= threshold(dropout_p)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16
