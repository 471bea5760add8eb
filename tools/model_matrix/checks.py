"""One model type's logits and tokens under varattn, against eager attention's."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import varattn
from tools.model_matrix.tiny import CAUSAL, MASKED, tiny_config, tiny_model
from varattn import ops
from varattn.cli.console import first_line
from varattn.hf import models
from varattn.hf.attention import layer
from varattn.hf.autopack.cache import ARGUMENT
from varattn.hf.forward.batch import cache_in

OK, DENSE, REFUSED = "ok", "dense", "refused"
UNUSED, AS_SDPA, LEFT_PADDED = "unused", "as sdpa", "padded"
NO_REFERENCE, ERROR, WRONG = "-", "error", "WRONG"
CHECKS = ("plain", "padded", "packed", "autopack", "generating")

_LENGTHS = (13, 4, 9)
_ROWS, _WIDTH = 4, 30  # of the batch for autopack
_SLOTS = _ROWS * _WIDTH
_TOLERANCE = 2e-4  # of the largest logit


class Result(NamedTuple):
    kind: str
    family: str
    verdicts: dict[str, str]
    note: str = ""
    text_kind: str = ""  # the type of its text tower


def check_quietly(job: tuple[str, str], trusted: frozenset[str]) -> Result:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings(), mock.patch.object(models, "PACKING_TYPES", trusted):
        warnings.simplefilter("ignore")
        return check_type(*job)


def check_type(kind: str, family: str = CAUSAL) -> Result:
    names = CHECKS[:4] if family == MASKED else CHECKS
    try:
        config = tiny_config(kind, family)
        eager = tiny_model(config, "eager", family)
        _plain(eager, False)
    except Exception as error:  # transformers' own, in any of a hundred ways
        return Result(kind, family, dict.fromkeys(names, NO_REFERENCE), _told(error))
    try:
        ours = tiny_model(config, "varattn", family)
    except NotImplementedError as error:
        return Result(kind, family, dict.fromkeys(names, REFUSED), first_line(error))
    except Exception as error:
        return Result(kind, family, dict.fromkeys(names, ERROR), _told(error))

    found = {name: _compare(_RUNS[name], eager, ours) for name in names}
    verdicts = {name: verdict for name, (verdict, _) in found.items()}
    note = next((note for _, note in found.values() if note), "")
    return Result(kind, family, verdicts, note, config.get_text_config().model_type)


def _compare(run: Callable[[Any, bool], Tensor], eager: Any, ours: Any) -> tuple[str, str]:
    """The verdict, and a note."""
    try:
        want = run(eager, False)
    except Exception as error:
        return NO_REFERENCE, _told(error)
    with _watched() as (caught, kernel, dense):
        try:
            got, failure = run(ours, True), None
        except Exception as error:
            got, failure = None, error
    if run is _autopack and any("at the padded speed" in str(x.message) for x in caught):
        return LEFT_PADDED, ""  # and so it fares as in the padded check
    if isinstance(failure, NotImplementedError) and "varattn" in str(failure):
        return REFUSED, first_line(failure)
    if failure is not None:
        return ERROR, _told(failure)
    if run is _autopack and any(len(x.args[0].q) >= _SLOTS for x in kernel.call_args_list):
        return ERROR, "autopack left it padded, and did not say so"
    if agree(got, want):
        return OK if kernel.called else DENSE if dense.called else UNUSED, ""
    return AS_SDPA if run is not _packed and agree(got, _with_sdpa(run, eager)) else WRONG, ""


def _with_sdpa(run: Callable[[Any, bool], Tensor], eager: Any) -> Tensor:
    model = copy.deepcopy(eager)
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    return run(model, False)


def agree(got: Any, want: Tensor) -> bool:
    return got.shape == want.shape and bool(
        (got - want).abs().max() <= _TOLERANCE * want.abs().max()
    )


@contextlib.contextmanager
def _watched() -> Iterator[tuple[list[Any], Any, Any]]:
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(ops, "attend", wraps=ops.attend) as kernel,
        mock.patch.object(layer, "dense_attention", wraps=layer.dense_attention) as dense,
    ):
        warnings.simplefilter("always")
        yield caught, kernel, dense


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _examples() -> list[Tensor]:
    rng = torch.Generator().manual_seed(0)
    return [torch.randint(5, 120, (length,), generator=rng) for length in _LENGTHS]


def _padded_batch(side: str) -> dict[str, Tensor]:
    ids = pad_sequence(_examples(), batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@torch.no_grad()
def _plain(model: Any, ours: bool) -> Tensor:
    return model(input_ids=torch.stack([x[:9] for x in _examples()[::2]])).logits


@torch.no_grad()
def _padded(model: Any, ours: bool) -> Tensor:
    batches = map(_padded_batch, ("left", "right"))
    return torch.cat([model(**batch).logits[batch["input_ids"] > 0] for batch in batches])


@torch.no_grad()
def _packed(model: Any, ours: bool) -> Tensor:
    """With a cache and without: with position ids, with boundaries too, and with other forms."""
    if not ours:
        alone = torch.cat([model(input_ids=x[None]).logits[0] for x in _examples()])
        if agree(model(input_ids=torch.cat(_examples())[None]).logits[0], alone):
            raise ValueError("a leak would not show")
        return alone.repeat(8, 1)
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    whole = collate([{"input_ids": x.tolist()} for x in _examples()])
    del whole["labels"]
    ids, numbers = whole.pop("input_ids"), whole.pop("seq_idx")
    forms = [
        {"position_ids": whole["position_ids"]},
        whole,
        {"seq_idx": numbers},
        {"attention_mask": numbers + 1},
    ]
    return torch.cat(
        [
            model(input_ids=ids, **x, use_cache=cache).logits[0]
            for x in forms
            for cache in (False, True)
        ]
    )


def _autopack(model: Any, ours: bool) -> Tensor:
    """Rows that begin alike, padded on both sides and with a hole. Each result is scaled to 1."""
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(5, 120, (_ROWS, _WIDTH), generator=rng)
    real = torch.ones_like(ids, dtype=torch.bool)
    ids[1, :20] = ids[0, :20]
    real[0, 25:] = real[2, :7] = real[3, 4:7] = real[3, 15:] = False
    batch = {"input_ids": ids * real, "attention_mask": real.long(), "output_hidden_states": True}
    batch["labels"] = ids.masked_fill(~(real & real.roll(1, 1)), -100)
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        batch["output_router_logits"] = True
    model = varattn.autopack(copy.deepcopy(model)) if ours else model
    output = model(**batch)
    hidden = (output.get("hidden_states") or [output.logits])[-1]
    results = [output.logits[real], hidden[..., real, :]]
    if (cache := cache_in(output)) is not None:
        step = {"attention_mask": torch.cat([real, real[:, :1] | True], 1), ARGUMENT: cache}
        with torch.no_grad():
            results.append(model(input_ids=ids[:, 11:12], **step).logits)
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(output.loss, weights, materialize_grads=True)
    results.append(torch.cat([x.flatten() for x in gradients]))
    return torch.cat(
        [x.flatten() / x.abs().max() for x in results] + [output.loss[None] / 10]
    ).detach()


def _generating(model: Any, ours: bool) -> Tensor:
    """Each step's logits, which the tokens follow from."""
    how = {"max_new_tokens": 5, "eos_token_id": None, "do_sample": False, "pad_token_id": 0}
    steps = model.generate(
        **_padded_batch("left"), **how, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(steps.logits)


_RUNS = dict(zip(CHECKS, (_plain, _padded, _packed, _autopack, _generating), strict=True))
