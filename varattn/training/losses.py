"""What a trainer's loss is a mean over, which says what each example weighs in the step."""

import contextlib
import copy
import enum
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from varattn import diagnostics
from varattn.hf import models
from varattn.hf.activations import without_own_hooks
from varattn.hf.forward.call import Trial, apart
from varattn.training import trainers
from varattn.training.examples import IGNORED, Batch, Size, targets
from varattn.training.trainers import CannotBalance

_MANY = 2**16  # a power of two, so that dividing by it rounds nothing


class Over(enum.Enum):
    STEP = enum.auto()  # the labels of the whole step, which the trainer has counted
    LABELS = enum.auto()  # those of the micro-batch
    EXAMPLES = enum.auto()  # likewise


class Loss(NamedTuple):
    over: Over
    # Where micro-batches weigh their labels differently, we sum the labels' losses ourselves, each
    # with its own weight. This is then the factor on that sum: 1, or the number of ranks.
    by_label: int | None = None

    def count(self, sizes: list[Size]) -> int:
        """What the trainer divides the sum over these examples by, if not by the step's count."""
        if self.over is Over.LABELS:
            return sum(x.labels for x in sizes)
        return len(sizes) if self.over is Over.EXAMPLES else 1


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    try:
        own.update(attributes)
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def divisor(trainer: Any, counted: Any) -> int:
    """By which `training_step` divides a micro-batch's loss, given its `num_items_in_batch`."""
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled is None:
        has_a_count = trainer.model_accepts_loss_kwargs and counted is not None
        is_scaled = has_a_count or trainer.compute_loss_func is not None
    return 1 if is_scaled else trainer.current_gradient_accumulation_steps


def of_the_settings(trainer: Any, name: str) -> Loss | None:
    """For DPO and GRPO. The others' loss depends on the model, and is found by trial."""
    if name not in (trainers.DPO, trainers.GRPO):
        return None
    if name == trainers.DPO or trainer.loss_type in trainers.GRPO_OVER_ROWS:
        return Loss(Over.EXAMPLES)
    if trainer.loss_type in trainers.GRPO_OVER_THE_STEP:
        return Loss(Over.STEP)
    diagnostics.warn(
        f"GRPO's loss_type {trainer.loss_type!r} weighs each micro-batch differently, so "
        "varattn.balance cannot mix them, and gains little. It can with 'dapo' and 'grpo'."
    )
    return Loss(Over.LABELS)


def found_by_trial(
    trainer: Any, compute: Callable[[Batch, Any], Tensor], batch: Batch, counts: bool
) -> Loss:
    """Run one example with two counts. Many models take `num_items_in_batch` and ignore it.

    `counts` says that the trainer gives one.
    """
    model, device = trainers.model_of(trainer), trainer.args.device
    # So that some label is scored, whatever the example has.
    batch = batch | {x: batch[x].clamp(min=0) for x in ("labels", "shift_labels") if x in batch}
    losses = []
    for count in (_MANY, 1):
        with _without_a_trace(trainer), outputs_of(trainer) as outputs:
            given = torch.tensor(count, device=device) if counts else None
            losses.append(compute(batch, given).item())
    if math.isclose(losses[0], losses[1], rel_tol=1e-2):
        over = Over.LABELS
    elif math.isclose(losses[0] * _MANY, losses[1], rel_tol=1e-2):
        over = Over.STEP
    else:
        raise CannotBalance("the model adds a term to its loss for each micro-batch")
    ranks = trainer.accelerator.num_processes
    is_alike = over is Over.STEP and (ranks == 1 or trainer.args.average_tokens_across_devices)
    if is_alike or models.pools(model):
        return Loss(over)

    each = of_labels(trainer, outputs[0], batch)
    ours = (each.mean() if over is Over.LABELS else each.sum()).item()
    tolerance = 1e-4 if model.dtype == torch.float32 else 2e-2
    for factor in (1, ranks):
        if math.isclose(ours * factor, losses[1], rel_tol=tolerance):
            return Loss(over, factor)
    raise CannotBalance("the model's loss is not the mean cross-entropy of its labels")


@contextlib.contextmanager
def _without_a_trace(trainer: Any) -> Iterator[None]:
    """In the random state, the user's hooks, the compiled graphs, TRL's metrics or our counts."""
    device, names = trainer.args.device, ("_metrics", "_total_train_tokens")
    metrics = {name: copy.deepcopy(x) for name, x in vars(trainer).items() if name in names}
    cards = [] if device.type == "cpu" else [device]
    with (
        torch.no_grad(),
        torch.random.fork_rng(cards, device_type=device.type if cards else "cuda"),
        torch.compiler.set_stance("force_eager"),
        without_own_hooks(trainer.model),
        replaced(trainer, **metrics),
        apart(Trial({})),
    ):
        yield


@contextlib.contextmanager
def outputs_of(trainer: Any) -> Iterator[list[Any]]:
    """A list that gets the output of each call of its model."""
    outputs: list[Any] = []
    with trainer.model_wrapped.register_forward_hook(lambda *call: outputs.append(call[2])):
        yield outputs


def of_labels(trainer: Any, output: Any, batch: Batch) -> Tensor:
    """The loss of each label that is scored, in order."""
    if getattr(output, "log_probs", None) is not None:  # from TRL's fused head
        scores = output.log_probs[output.label_mask]
        return -scores * (scores.exp().detach() if trainer.args.loss_type == "dft" else 1)
    logits, smoothing = output.logits, getattr(trainer.label_smoother, "epsilon", 0.0)
    wanted = targets(batch, trainers.model_of(trainer)).to(logits.device)
    logits, wanted = logits[wanted != IGNORED].float(), wanted[wanted != IGNORED]
    return cross_entropy(logits, wanted, reduction="none", label_smoothing=smoothing)
