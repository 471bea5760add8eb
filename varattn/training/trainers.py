"""Which trainers and settings give a loss that is a sum over examples, and so can be balanced."""

from typing import Any

import torch
import transformers

from varattn.hf import RANKS, models, user_code
from varattn.hf.autopack import causes
from varattn.hf.autopack.api import models_in
from varattn.hf.models import Head
from varattn.internals import modules_in

PLAIN, SFT, DPO, GRPO = "Trainer", "SFTTrainer", "DPOTrainer", "GRPOTrainer"
_MAKE_THE_LOSS = (
    "training_step",
    "compute_loss",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
)
# TRL's losses, by what each is a mean over.
DPO_OVER_PAIRS = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "sigmoid_norm", "udpo"),
)
GRPO_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
GRPO_OVER_THE_STEP = ("dapo", "cispo", "vespo")
GRPO_OVER_TOKENS = ("bnpo",)


class CannotBalance(NotImplementedError):
    def __str__(self) -> str:
        return f"varattn.balance cannot keep this run's gradient exact: {self.args[0]}"


def base_of(trainer: Any) -> Any:
    """The class that it builds on, among the four that we know."""
    if not isinstance(trainer, transformers.Trainer):
        kind = type(trainer).__name__
        raise TypeError(f"trainer is a {kind}; it must be a Trainer of transformers or TRL")
    homes = ("transformers.trainer", "trl.trainer.")
    known = (x for x in type(trainer).__mro__ if x.__name__ in (PLAIN, SFT, DPO, GRPO))
    return next(x for x in known if x.__module__.startswith(homes))


def model_of(trainer: Any) -> Any:
    """The transformers model inside its wrappers."""
    return models_in(trainer.model)[0]


def adapters_of(trainer: Any) -> tuple[Any, ...]:
    return tuple(getattr(trainer.model, "peft_config", {}).values())


def require_exact(trainer: Any) -> None:
    """Every rank has the same settings, so all of them raise or none does."""
    name = base_of(trainer).__name__
    cause = _in_the_code(trainer) or _in_the_ranks(trainer) or _in_the_loss(trainer, name)
    if cause := cause or _in_the_model(trainer, name):
        raise CannotBalance(cause)


def _in_the_code(trainer: Any) -> str | None:
    base, kind = base_of(trainer), type(trainer)
    for name in (x for x in _MAKE_THE_LOSS if hasattr(base, x)):
        is_overridden = getattr(kind, name) is not getattr(base, name)
        if is_overridden or user_code.unknown(getattr(trainer, name)):
            return f"this {kind.__name__} has a {name} of its own, which may mix its examples"
    if callable(trainer.compute_loss_func):  # TRL sets a string on older transformers
        return "compute_loss_func may mix the examples of a micro-batch"
    smoother = trainer.label_smoother
    if smoother is not None and type(smoother) is not transformers.trainer_pt_utils.LabelSmoother:
        return "a label_smoother of your own may mix the examples of a micro-batch"
    return None


def _in_the_ranks(trainer: Any) -> str | None:
    args, accelerator = trainer.args, trainer.accelerator
    kind, config = accelerator.distributed_type.value, accelerator.parallelism_config
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        return f"it supports DDP and FSDP, and not {kind}"
    if args.n_gpu > 1:
        return "DataParallel splits each pass by rows; start one process a GPU, with torchrun"
    splits = max(getattr(config, f"{x}_size", 1) for x in ("tp", "cp", "sp")) > 1
    if splits or any(hasattr(x, RANKS) for x in trainer.model.modules()):
        return "under tensor or context parallelism, several ranks work on each example"
    uneven = not (accelerator.even_batches or args.dataloader_drop_last)
    if uneven and accelerator.num_processes > 1 and hasattr(trainer.train_dataset, "__len__"):
        rows = args.train_batch_size * accelerator.num_processes
        whole, rest = divmod(len(trainer.train_dataset), rows)
        ends_a_step = whole % args.gradient_accumulation_steps == 0
        if ends_a_step and 0 < rest <= rows - args.train_batch_size:
            return "with even_batches=False, some ranks would miss an epoch's last step"
    return None


def _in_the_loss(trainer: Any, name: str) -> str | None:
    if "lomo" in trainer.args.optim or trainer.args.optim.endswith("_layerwise"):
        return f"the optimizer {trainer.args.optim.value} changes the weights in each backward pass"
    if trainer.neftune_noise_alpha:
        return "NEFTune's noise depends on each micro-batch's width; unset neftune_noise_alpha"
    config = model_of(trainer).config.get_text_config()
    if getattr(trainer, "aux_loss_enabled", getattr(config, "output_router_logits", False)):
        cure = "output_router_logits=False" if name == PLAIN else "router_aux_loss_coef=0"
        return (
            f"the routers' auxiliary loss depends on which examples share a micro-batch; set {cure}"
        )
    if name == DPO and (others := [x for x in trainer.loss_types if x not in DPO_OVER_PAIRS]):
        return f"DPO's loss_type {others[0]!r} is not a mean over separate pairs"
    if name != GRPO:
        return None
    if trainer.loss_type not in GRPO_OVER_ROWS + GRPO_OVER_THE_STEP + GRPO_OVER_TOKENS:
        return f"it does not know GRPO's loss_type {trainer.loss_type!r}"
    if trainer.top_entropy_quantile < 1:
        return "top_entropy_quantile ranks the tokens of each micro-batch"
    args = trainer.args
    if getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False):
        return "the entropy bonus is a mean over each micro-batch; unset entropy_coef"
    return None


def _in_the_model(trainer: Any, name: str) -> str | None:
    model = model_of(trainer)
    backbone, kind = models.backbone_in(model), type(model).__name__
    if models.head_of(model) not in (Head.PER_TOKEN, Head.PER_ROW):
        return f"{kind} is not a language model, a classifier of tokens or one of texts"
    if cause := causes.of_the_model(model, backbone) or models.fault_in(adapters_of(trainer)):
        return f"{kind} cannot be packed, as {cause}"
    if models.pools(model) and models.pad_id(model) is None:
        return f"{kind} takes one example at a time until you set its config.pad_token_id"
    others = models_in(trainer.ref_model) if getattr(trainer, "ref_model", None) else [model]
    if _rope_threshold(others[0]) not in (None, _rope_threshold(model)):
        return "the reference model's RoPE depends on each micro-batch's longest row"
    if name == PLAIN and (own := user_code.unknown(model.loss_function)):
        return f"the model's loss_function, {own}, may mix its examples"
    # A forward that only wraps the model may do anything with the loss.
    around = [x for x in trainer.model.modules() if x is model or models.holds(x, model)]
    if own := next(iter(user_code.own_layers(around)), None):
        return f"the forward {own} may mix its examples"
    if any(isinstance(x, torch.nn.BatchNorm1d) for x in model.modules()):
        return "batch normalization mixes the examples of a micro-batch"
    if layers := user_code.own_layers(_text_modules(model), models.trusted_layers(model)):
        return f"{layers[0]} may mix examples; if it does not, call varattn.check_packing(model)"
    return None


def _rope_threshold(model: Any) -> int | None:
    return models.rope_threshold(model.config.get_text_config())


def own_hook(trainer: Any) -> str | None:
    """One that may mix examples, or count slots from a row's end. Embeddings are often hooked."""
    embedding = model_of(trainer).get_input_embeddings()
    return user_code.own_hook(modules_in(trainer.model, but=embedding))


def _text_modules(model: Any) -> list[Any]:
    """Those of a tower for images or sound get no text."""
    stacks = [x for x in models.parts_of(model) if models.is_stack(x)]
    stacks = [x for x in stacks if models.is_text(x.config)] or [model.base_model]
    return [x for stack in stacks for x in stack.modules()]
