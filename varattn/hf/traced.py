"""How a mask and its plan reach every layer under torch.compile. `eager` has the same functions.

Traced code cannot build a MaskTensor, so the Mask travels as it is. A checkpointed layer may change
nothing outside itself, so the batch is cut into sequences before the first layer.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn.api.packing import longest
from varattn.hf import table_attention
from varattn.hf.closures import Pattern
from varattn.hf.documents import Documents
from varattn.hf.mask import Mask
from varattn.hf.mask_tensor import MaskTensor, described_by
from varattn.hf.plan import Dense, Planned, work_out
from varattn.hf.sequences import Rows, cut

# The op takes the fields of Rows, with a device among them where saved programs have it.
_PLACE = Rows._fields.index("seq_idx")

mask_in = described_by  # traced code makes no copies on the host to look among


def hand_over(mask: Mask) -> Mask:
    return mask


def plan_ahead(mask: Mask) -> None:
    mask.plans["ahead"] = work_out(mask, mask.documents, False, _cut_when_run)


def adopt(given: Any, documents: Documents) -> Any:
    """`generate` builds a static cache's masks outside the model, where nothing plans ahead."""
    if isinstance(given, dict):
        return {kind: adopt(one, documents) for kind, one in given.items()}
    if not isinstance(given, MaskTensor):
        return given
    documents = documents if given.mask.packable else Documents()
    mask = dataclasses.replace(given.mask, documents=documents, plans={})
    plan_ahead(mask)
    return mask


def plan(
    mask: Mask, keywords: dict[str, Any], device: torch.device, dense: bool
) -> Planned | Dense:
    documents = mask.documents_with(keywords)
    known = None if dense else mask.plans.get("ahead")
    if known is None:
        known = work_out(mask, documents, dense, _cut_when_run)
    return known.on(device)


class Table(NamedTuple):
    """Sequences whose number is known only when the graph runs. See `table_attention`."""

    keys: int
    window: tuple[int, int]
    table: Tensor
    extent: Tensor

    def on(self, device: torch.device) -> Planned:
        fixed = (self.table.to(device), self.extent, self.window)
        return Planned(functools.partial(table_attention.attend, *fixed), self.keys)


def _cut_when_run(mask: Mask, pattern: Pattern, rows: Rows) -> Table | None:
    if pattern.images is not None:  # whether chains can describe them is not known while tracing
        return None
    table, extent = _cut_op(*rows[:_PLACE], mask.device, *rows[_PLACE:])
    return Table(mask.keys, pattern.window, table, extent)


def _rows_in(fields: tuple[Any, ...]) -> Rows:
    return Rows(*fields[:_PLACE], *fields[_PLACE + 1 :])


def _cut_into_table(*fields: Any) -> tuple[Tensor, Tensor]:
    """The sequences at a size that the shapes alone decide, and their true extent on the host."""
    cu_q, cu_k, used_k, parents, _ = cut(_rows_in(fields).on_the_host())
    table, _ = _empty_table(*fields)
    for row, values in zip(table.zero_(), (cu_q, cu_k, parents, used_k), strict=True):
        if values is not None:
            row[: len(values)] = values
    hints = map(longest, (cu_q.diff(), cu_k.diff()))
    return table, torch.tensor([len(cu_q) - 1, *hints, parents is not None], device="cpu")


def _empty_table(*fields: Any) -> tuple[Tensor, Tensor]:
    rows, device = _rows_in(fields), fields[_PLACE]
    table = torch.empty(4, rows.batch * rows.keys + 1, dtype=torch.int32, device=device)
    return table, torch.empty(4, dtype=torch.int64, device="cpu")


_cut_op = torch.library.custom_op(
    "varattn::cut",
    _cut_into_table,
    mutates_args=(),
    schema="(Tensor? real, Tensor? cu_seq_lens, Tensor? position_ids, Tensor? groups, "
    "Tensor? chunk_origin, Tensor? has_images, Tensor first_query, SymInt batch, SymInt queries, "
    "SymInt keys, SymInt chunk, bool own_keys, Device place, Tensor? seq_idx=None, "
    "Tensor? mask_numbers=None) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_cut_op.register_fake(_empty_table)
