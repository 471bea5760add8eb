"""`context_parallel` and its batches. Importing this loads none of transformers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from varattn.api.parallel.ranks import process_group
from varattn.hf import NAME, RANKS, user_code
from varattn.hf.autopack.api import Model, models_in
from varattn.hf.parallel.slices import slice_of
from varattn.plan.checks import require_flag


def context_parallel(model: Model, group: Any, *, enabled: bool = True) -> Model:
    """Make a transformers model take its rank's slice of a packed row, and return it.

    It selects varattn's attention. Each rank gets the outputs of its own tokens, and the whole
    row's loss. The mean of the ranks' gradients, which DDP and FSDP2 take, is that loss's gradient.
    What cannot be cut exactly raises.

    You may cut a row yourself, into equal, contiguous slices. The model gathers the ids, the mask
    and the labels, which waits for the device and breaks a compiled graph. Dropout draws other bits
    than one process's.

    Args:
        model: A transformers model, or a module that holds one, as PEFT's wrapper does.
        group: A process group, or a one-dimensional `DeviceMesh`.
        enabled: False lets the model take whole rows again, as `generate` needs.
    """
    group, enabled = process_group(group), require_flag("enabled", enabled)
    from varattn.hf import models, register
    from varattn.hf.autopack import causes
    from varattn.hf.parallel.stage import refuse

    for found in models_in(model):
        if enabled:
            refuse("its head gives one result for each row" if models.pools(found) else None)
            refuse(causes.of_the_model(found, models.backbone_in(found)))
            in_rows = models.packs_by_layer_alone(found) or models.needs_rows(
                found.config.get_text_config()
            )
            refuse("some of its layers need all of a document on one rank" if in_rows else None)
            found.set_attn_implementation(NAME)
            register.choose(found)
        ranks = _Ranks(group, not user_code.passes_on(found.forward))
        for part in models.parts_of(found):
            vars(part).pop(RANKS, None)
            vars(part).update({RANKS: ranks} if enabled else {})
    return model


class _Ranks(NamedTuple):
    group: Any
    own_forward: bool  # a direct call of that reaches only the backbone's wrapper

    def __deepcopy__(self, memo: Any) -> "_Ranks":
        return self  # a process group cannot be copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a model under varattn.context_parallel cannot be pickled, as its process group "
            "cannot; use save_pretrained, or first call context_parallel with enabled=False"
        )


def context_parallel_batch(batch: Mapping[str, Any], group: Any) -> dict[str, Any]:
    """This rank's slice of a collator's batch. Every rank of the group gives the same batch.

    The rows are joined into one, which is padded to divide evenly. `shift_labels` are made before
    the cut, and `cu_seq_lens_q` and `cu_seq_lens_k` describe the whole row.
    """
    group = process_group(group)
    return slice_of(batch, group.rank(), group.size())
