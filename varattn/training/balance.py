"""`balance`. Importing this loads none of transformers."""

from typing import Any, TypeVar

from varattn.training.partition import at_least

Trainer = TypeVar("Trainer")


def balance(trainer: Trainer, *, max_tokens: int | None = None) -> Trainer:
    """Make a trainer deal each step's examples evenly to its ranks and passes, and return it.

    Each optimizer step keeps its examples, its gradient and its logged loss. Where it could not,
    this raises, here or before the first step. It turns `autopack` on if the batches are padded.

    - Under TRL's trainers the default limit also covers a pass's labels, which take memory there.
      Pads count towards it in models other than ordinary causal ones, and under label smoothing.
    - In GRPO a completion stays on the device that generated it. `loss_type="bnpo"` weighs each
      micro-batch differently, so its micro-batches are not mixed, and it warns.
    - A micro-batch with no label adds 0 to the logged loss, where Trainer would log an earlier
      mean.

    Args:
        trainer: transformers' `Trainer`, or TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`.
        max_tokens: The most tokens in a pass. By default it is the size of the largest
            micro-batch that the step would have run, so that memory does not rise.
    """
    from varattn.training.steps import Steps

    limit = None if max_tokens is None else at_least(1, "max_tokens", max_tokens)
    theirs: Any = trainer
    steps = getattr(getattr(theirs, "training_step", None), "__self__", None)
    steps = steps if isinstance(steps, Steps) else Steps(theirs)
    steps.max_tokens, theirs.training_step = limit, steps.training_step
    return trainer
