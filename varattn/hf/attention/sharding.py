"""Refuses other libraries' sequence parallelism, which exchanges no keys for our attention.

Each gives a layer one shard of a sequence, and nothing in the layer's arguments shows it.
"""

import sys

from varattn import internals

_STAND_IN = 'install varattn\'s stand-in for flash-attn and use "flash_attention_2"'
# A setting's name, the module that holds its state, and whether it is on.
_FRAMEWORKS = (
    (
        "verl's ulysses_sequence_parallel_size",
        "verl.utils.ulysses",
        lambda x: x.get_ulysses_sequence_parallel_world_size() > 1,
    ),
    (
        "OpenRLHF's ring_attn_size",
        "openrlhf.models.ring_attn_utils",
        lambda x: x.get_ring_attn_group() is not None,
    ),
    (
        "ms-swift's sequence_parallel_size",
        "swift.sequence_parallel",
        lambda x: (x.sequence_parallel.world_size or 1) > 1,
    ),
)


def refuse_sharded_sequences() -> None:
    if internals.context_parallel_is_active():
        raise NotImplementedError(
            "torch's context_parallel exchanges keys only for SDPA, so varattn would attend within "
            'each shard alone; use varattn.context_parallel, or attn_implementation="sdpa"'
        )
    if setting := _setting_that_shards():
        raise NotImplementedError(
            f'{setting} is above 1, and keys are not exchanged for the attention named "varattn", '
            f"so it would attend within each shard alone; set it to 1, or {_STAND_IN}"
        )


@internals.constant_when_traced
def _setting_that_shards() -> str:
    for setting, module, is_on in _FRAMEWORKS:
        if module in sys.modules and is_on(sys.modules[module]):
            return setting
    return ""
