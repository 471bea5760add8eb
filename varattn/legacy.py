"""The names that files saved with varattn 0.1.0 may hold.

A pickled model names the module of each function that it refers to.
"""

import sys

from varattn.api import attention, flash_attn, packing

sys.modules["varattn.attention"] = attention
sys.modules["varattn.compat"] = flash_attn
sys.modules["varattn.packing"] = packing
