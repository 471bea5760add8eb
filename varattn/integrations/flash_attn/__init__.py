"""varattn's stand-in for flash-attn. The distribution in stand_in/ imports this as `flash_attn`."""

from varattn.api.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from varattn.api.kvcache import flash_attn_with_kvcache

__version__ = "2.8.3+varattn"  # stand_in/ gives its metadata the same
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
