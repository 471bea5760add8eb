"""The names that files saved with varattn 0.1.0 may hold.

An exported program names the ops `varattn::forward` and `varattn::backward`. Here they only
reorder their arguments for today's ops, which supply the kernels, the fakes and the gradients.
A pickled model names the module of each function that it refers to.
"""

import sys
from typing import Any

import torch

from varattn import ops
from varattn.api import attention, flash_attn, packing
from varattn.hf import table_attention

_MODULES = {"attention": attention, "compat": flash_attn, "packing": packing}
for _name, _module in _MODULES.items():
    sys.modules[f"varattn.{_name}"] = _module
    setattr(sys.modules["varattn"], _name, _module)

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? used_q, Tensor? used_k, "
    "Tensor? slopes, Tensor? sinks, Tensor? seed, Tensor? extent, Tensor? real_k, "
    "SymInt longest_q, SymInt longest_k, SymInt left, SymInt right, float scale, float softcap, "
    "float dropout_p, str? backend"
)
_UPSTREAM = "Tensor dout, Tensor? dlse, Tensor out, Tensor stats"
_SCALARS = 8  # they end both schemas


def _define(name: str, schema: str, plain_op: Any, table_op: Any) -> None:
    def redirect(*fields: Any) -> Any:
        (*before, slopes, sinks, seed, extent, real_k) = fields[:-_SCALARS]
        no_forest, no_cache, default_splits = (None, None), (None, None), 0
        scalars = (*fields[-_SCALARS:], default_splits)
        tensors = (*before, *no_forest, *no_cache, slopes, sinks, seed)
        if extent is None:
            return plain_op(*tensors, *scalars)
        return table_op(*tensors, *scalars, extent, real_k)

    torch.library.define(f"varattn::{name}", schema)
    torch.library.impl(f"varattn::{name}", "CompositeImplicitAutograd", redirect)


_define("forward", f"({_CALL}) -> (Tensor, Tensor, Tensor)", ops.forward, table_attention.forward)
_define(
    "backward",
    f"({_UPSTREAM}, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    ops.backward,
    table_attention.backward,
)
