"""Block-diagonal variable-length attention for PyTorch.

The names in `__all__` are the public API. Every submodule is private.
"""

import _varattn_hook
from varattn import migrations  # noqa: F401  (registers the names that saved files hold)
from varattn.api.attention import VarlenAttention, varlen_attention
from varattn.api.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from varattn.api.kvcache import flash_attn_with_kvcache
from varattn.api.merge import merge
from varattn.api.packing import cu_seqlens_from_position_ids, pad_input, unpad_input
from varattn.api.parallel import context_parallel_attention
from varattn.diagnostics import PerformanceWarning
from varattn.hf.autopack.api import autopack, stats
from varattn.hf.check_packing import check_packing
from varattn.hf.parallel.api import context_parallel, context_parallel_batch
from varattn.plan import Plan
from varattn.training.balance import balance
from varattn.training.partition import partition

__all__ = [
    "PerformanceWarning",
    "Plan",
    "VarlenAttention",
    "autopack",
    "balance",
    "check_packing",
    "context_parallel",
    "context_parallel_attention",
    "context_parallel_batch",
    "cu_seqlens_from_position_ids",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge",
    "pad_input",
    "partition",
    "stats",
    "unpad_input",
    "varlen_attention",
]

_varattn_hook.install()
