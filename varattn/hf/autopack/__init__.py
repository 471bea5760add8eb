"""`autopack`: a model that takes padded batches and runs them packed.

`packer` does the work, from the hooks that note each batch. `limits` says what it cannot pack,
`layout` places the tokens, and `heads` runs the output head on them.
"""

from typing import TypeVar

import torch

from varattn.plan.checks import require_flag

Model = TypeVar("Model", bound=torch.nn.Module)


def autopack(model: Model, *, share_prefixes: bool = True, enabled: bool = True) -> Model:
    """Make a transformers model skip its batches' padding and repeated prompts, and return it.

    It selects varattn's attention. A forward pass that keeps no cache then runs every layer on one
    packed row, and gives its results back padded: those of the padded model at each token that is
    unmasked or predicts a label, and zeros elsewhere. What cannot be packed exactly runs padded,
    with one warning.

    Args:
        model: A transformers model, or a module that holds one, as PEFT's wrapper does.
        share_prefixes: Compute only once the tokens with which several rows begin.
        enabled: False undoes an earlier call.
    """
    share_prefixes = require_flag("share_prefixes", share_prefixes)
    enabled = require_flag("enabled", enabled)
    from varattn.hf.autopack import switch  # it loads transformers' model classes

    for found in switch.models_in(model):
        if enabled:
            switch.turn_on(found, share_prefixes)
        else:
            switch.turn_off(found)
    return model
