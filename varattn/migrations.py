"""Loads what earlier releases stored: exported programs and pickled models.

Format 1 is that of commit de6b544, and format 2 that of 6065a08. A model that is pickled today has
format 3, and names only `varattn.migrations.restore`.
"""

import contextlib
import enum
import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from varattn import diagnostics, internals, ops
from varattn.api import attention, flash_attn, packing
from varattn.hf import AUTOPACK
from varattn.hf.autopack import settings
from varattn.hf.forward.documents import CU, IDS, NUMBERS, SEQ_IDX, read_documents
from varattn.hf.masks import plan, sequences
from varattn.plan import table


def __getattr__(name: str) -> Any:
    """`restore` loads transformers, so it is imported only when a pickle asks for it."""
    if name != "restore":
        raise AttributeError(name)
    from varattn.hf.register import restore

    return restore


# Exported programs. Each old op only hands its arguments to today's, which has the gradient.

_SCALARS_1 = (
    "SymInt longest_q, SymInt longest_k, SymInt left, SymInt right, float scale, float softcap, "
    "float dropout_p, str? backend"
)
_CALL_1 = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? used_q, Tensor? used_k, "
    f"Tensor? slopes, Tensor? sinks, Tensor? seed, Tensor? extent, Tensor? real_k, {_SCALARS_1}"
)
_TABLE_CALL_2 = f"{ops.CALL_SCHEMA}, Tensor extent, Tensor? real_k"


def _from_format_1(name: str, *fields: Any) -> Any:
    (*before, slopes, sinks, seed, extent, real_k), scalars = fields[:-8], fields[-8:]
    no_forest_or_cache, default_splits = (None,) * 4, 0
    call = (*before, *no_forest_or_cache, slopes, sinks, seed, *scalars, default_splits)
    if extent is None:
        return getattr(ops, name)(*call)
    return _from_format_2(name, *call, extent, real_k)


def _from_format_2(name: str, *fields: Any) -> Any:
    """A table's parents stood in the place of used_q, and real_k was never read."""
    *upstream, extent, _ = fields
    count = len(ops.Call._fields)
    call = ops.Call(*upstream[-count:])
    call = call._replace(used_q=None, parents=call.used_q)
    return getattr(table, name)(*upstream[:-count], *call, extent)


def _cut(real: Any, cu: Any, ids: Any, groups: Any, *others: Any) -> tuple[Tensor, Tensor]:
    """This op read a batch's documents too. Only format 2 has the last two of their forms."""
    origin, images, first, batch, queries, keys, chunk, packable, device, *later = others
    forms = dict(zip((CU, IDS, SEQ_IDX, NUMBERS), (cu, ids, *later), strict=False))
    forms = {name: x for name, x in forms.items() if x is not None and packable}
    seen = torch.ones(batch, queries, dtype=torch.bool, device=device)
    if forms and real is not None:
        seen = real[:, torch.arange(queries, device=device) + first]
    starts = plan.with_their_cuts(read_documents(forms, seen, first), groups)
    sizes = (batch, queries, keys, chunk, packable)
    return sequences.cut_when_run(real, starts, origin, images, first, *sizes, device)


def _warn_if(flag: Tensor, message: str) -> Tensor:
    """Most of these warnings said that the result might be wrong. They are errors now."""
    if flag.any() and "leaves this batch padded" in message:
        diagnostics.warn_once(message)
    elif flag.any() and not message.startswith("varattn ignores labels"):
        raise NotImplementedError(message)
    return torch.ones_like(flag)


def _define(name: str, schema: str, function: Any) -> None:
    torch.library.define(f"varattn::{name}", schema)
    torch.library.impl(f"varattn::{name}", "CompositeImplicitAutograd", function)


for _name, _inputs, _outputs in (
    ("forward", "", "Tensor, Tensor, Tensor"),
    ("backward", f"{ops.UPSTREAM_SCHEMA}, ", "Tensor, Tensor, Tensor, Tensor"),
):
    _define(
        _name, f"({_inputs}{_CALL_1}) -> ({_outputs})", functools.partial(_from_format_1, _name)
    )
    _define(
        f"table_attention_{_name}",
        f"({_inputs}{_TABLE_CALL_2}) -> ({_outputs})",
        functools.partial(_from_format_2, _name),
    )
_define(
    "cut",
    "(Tensor? real, Tensor? cu_seq_lens, Tensor? position_ids, Tensor? groups, "
    "Tensor? chunk_origin, Tensor? has_images, Tensor first_query, SymInt batch, SymInt queries, "
    "SymInt keys, SymInt chunk, bool own_keys, Device place, Tensor? seq_idx=None, "
    "Tensor? mask_numbers=None) -> (Tensor, Tensor)",
    _cut,
)
torch.library.custom_op("varattn::warn_if", _warn_if, mutates_args=()).register_fake(
    lambda flag, message: torch.ones_like(flag)
)


# Pickled models. They hold hooks and objects of ours, which load as stand-ins and are then dropped.


class _Old:
    """Any object of ours. As a hook, it does nothing."""

    def __call__(self, *_: Any) -> None:
        return None


def _old_hook(*_: Any) -> None:
    return None


_OLD_NAMES: dict[str, dict[str, Any]] = {
    "batches": {"_enter": _old_hook, "_leave": _old_hook},
    "model_table": {"Head": enum.Enum("Head", "PER_TOKEN PER_ROW OVER_POSITIONS UNKNOWN")},
    "autopack.packer": {"Packer": _Old},
    "autopack.limits": {"Warner": _Old, "Reminder": _Old},
    "autopack.heads": {"_pack": _old_hook, "_unpack": _old_hook, "_loss": _old_hook},
}


def _look_up(names: dict[str, Any], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    _upgrade_models_as_they_load()
    return names[name]


@functools.cache
def _upgrade_models_as_they_load() -> None:
    """Pickle looks up what a model holds before it gives the model its state."""
    from transformers import PreTrainedModel

    theirs = PreTrainedModel.__setstate__

    def set_state(model: Any, state: Any) -> None:
        theirs(model, state)
        _upgrade(model)

    PreTrainedModel.__setstate__ = set_state


def _upgrade(model: Any) -> None:
    from varattn.hf import register

    dropped = []
    for hooks in internals.hook_tables(model.modules()):
        for key, hook in list(hooks.items()):
            if isinstance(hook, _Old) or getattr(hook, "func", hook) is _old_hook:
                dropped.append(hooks.pop(key))
    if vars(model).get("_loss_function") is _old_hook:
        del model._loss_function
    if dropped:
        register.choose(model)
    # The parts of a model shared one Warner, and now share the settings that are kept on it.
    if (packer := vars(model).pop("_varattn_packer", None)) is not None:
        warner, new = packer.warner, settings.new(packer.share_prefixes, packer.head.name, None)
        setattr(model, AUTOPACK, vars(warner).setdefault("settings", new))
    for hook in dropped:
        with contextlib.suppress(AttributeError):  # only a Reminder has a cause
            new = settings.new(False, "UNKNOWN", hook._cause)
            setattr(model, AUTOPACK, vars(hook._warner).setdefault("settings", new))


for _name, _names in _OLD_NAMES.items():
    _module = sys.modules[f"varattn.hf.{_name}"] = ModuleType(f"varattn.hf.{_name}")
    vars(_module)["__getattr__"] = functools.partial(_look_up, _names)
for _name, _module in {"attention": attention, "compat": flash_attn, "packing": packing}.items():
    sys.modules[f"varattn.{_name}"] = _module
