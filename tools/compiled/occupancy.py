"""How many blocks of a compiled Triton kernel a multiprocessor holds at once."""

from typing import Any

from tools.gpusim.driver import CARDS

_SCHEDULERS = 4  # a multiprocessor's, or a compute unit's; each has its own registers
_REGISTERS = 512  # for each lane of a scheduler, on NVIDIA and on AMD's gfx9; RDNA has more
_RESERVED_SHARED = 1024  # bytes that NVIDIA's driver adds to each block
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100


def resident_blocks(arch: str, metadata: Any, registers: int) -> int:
    """The least that the registers, the shared memory and the tensor memory allow."""
    warps = _SCHEDULERS * (_REGISTERS // (-(-registers // 8) * 8))  # they come in eights
    reserved = _RESERVED_SHARED if arch.startswith("sm_") else 0
    limits = [
        warps // metadata.num_warps,
        (CARDS[arch][0] + reserved) // max(metadata.shared + reserved, 1),
    ]
    if columns := getattr(metadata, "tmem_size", None):
        limits.append(_TENSOR_MEMORY_COLUMNS // columns)
    return min(limits)
