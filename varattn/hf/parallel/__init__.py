"""`context_parallel`: a model of which each rank runs one slice of a packed row.

`slicer` does the work, from the hooks that note each batch. `batch` cuts a collator's batch.
"""

from collections.abc import Mapping
from typing import Any

from varattn.api.parallel.ranks import process_group
from varattn.hf.autopack import Model
from varattn.plan.checks import require_flag


def context_parallel(model: Model, group: Any, *, enabled: bool = True) -> Model:
    """Make a transformers model take its rank's slice of a packed row, and return it.

    It selects varattn's attention. Each rank gets the outputs of its own tokens, and the whole
    row's loss. The mean of the ranks' gradients, which DDP and FSDP2 take, is that loss's gradient.
    What cannot be cut exactly raises.

    Args:
        model: A transformers model, or a module that holds one, as PEFT's wrapper does.
        group: A process group, or a one-dimensional `DeviceMesh`.
        enabled: False lets the model take whole rows again, as `generate` needs.
    """
    group, enabled = process_group(group), require_flag("enabled", enabled)
    from varattn.hf.parallel import slicer  # it loads transformers' model classes

    slicer.switch(model, group if enabled else None)
    return model


def context_parallel_batch(batch: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """This rank's slice of a collator's batch. Every rank of the group gives the same batch.

    The rows are joined into one, which is padded to divide evenly. `shift_labels` are made before
    the cut, and `cu_seq_lens_q` and `cu_seq_lens_k` describe the whole row.
    """
    group = process_group(group)
    from varattn.hf.parallel.batch import slice_of

    return slice_of(batch, group.rank(), group.size())
