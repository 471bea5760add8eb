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
from tools.model_matrix.media import batch_of
from tools.model_matrix.tiny import (
    AUDIO_TEXT,
    CAUSAL,
    IMAGE_TEXT,
    MASKED,
    SEQ2SEQ,
    tiny_config,
    tiny_model,
)
from varattn import ops
from varattn.cli.console import first_line
from varattn.hf import models
from varattn.hf.attention import layer
from varattn.hf.autopack.cache import ARGUMENT
from varattn.hf.forward.batch import cache_in
from varattn.hf.mixers import groups

OK, DENSE, REFUSED = "ok", "dense", "refused"
UNUSED, AS_SDPA, LEFT_PADDED = "unused", "as sdpa", "padded"
NO_REFERENCE, ERROR, WRONG = "-", "error", "WRONG"
CHECKS = ("plain", "padded", "packed", "autopack", "generating", "prefill")

_LENGTHS = (13, 4, 9)
_ROWS, _WIDTH = 4, 30  # of the batch for autopack
_TOLERANCE = 2e-4  # of the largest logit
Run = Callable[[Any, bool], Tensor]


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


@mock.patch.object(groups, "cost_of_a_call", mock.Mock(return_value=3))  # so that there are several
def check_type(kind: str, family: str = CAUSAL) -> Result:
    runs = _RUNS[family]
    try:
        config = tiny_config(kind, family)
        eager = tiny_model(config, "eager", family)
        next(iter(runs.values()))(copy.deepcopy(eager), False)
    except Exception as error:  # transformers' own, in any of a hundred ways
        return Result(kind, family, dict.fromkeys(runs, NO_REFERENCE), _told(error))
    try:
        ours, refusal = tiny_model(config, "varattn", family), None
    except Exception as error:
        ours, refusal = None, _failure(error)

    found = {
        name: _compare(run, eager, eager)
        if run in _AUTOPACKED
        else refusal or _compare(run, eager, ours)
        for name, run in runs.items()
    }
    verdicts = {name: verdict for name, (verdict, _) in found.items()}
    notes = sorted(
        found.values(), key=lambda pair: (pair[0] not in (ERROR, LEFT_PADDED), not pair[1])
    )
    return Result(kind, family, verdicts, notes[0][1], config.get_text_config().model_type)


def _failure(error: Exception) -> tuple[str, str]:
    is_ours = isinstance(error, NotImplementedError) and "varattn" in str(error)
    return (REFUSED, first_line(error)) if is_ours else (ERROR, _told(error))


def _compare(run: Run, eager: Any, ours: Any) -> tuple[str, str]:
    """The verdict, and a note."""
    ours = copy.deepcopy(ours) if run in _AUTOPACKED else ours
    try:
        torch.manual_seed(0)  # a diffusion model draws its noise
        want = run(copy.deepcopy(eager), False)  # some models keep state in their layers
    except Exception as error:
        return NO_REFERENCE, _told(error)
    with _watched() as (caught, kernel, dense):
        try:
            ours = varattn.autopack(ours) if run in _AUTOPACKED else ours
            torch.manual_seed(0)
            got = run(ours, True)
        except Exception as error:
            return _failure(error)
    verdict, note = OK if kernel.called or run is _packed else DENSE if dense.called else UNUSED, ""
    if run in _AUTOPACKED:
        causes = [str(x.message) for x in caught if "runs no faster than before" in str(x.message)]
        verdict, note = (LEFT_PADDED, causes[0].partition("before: ")[2]) if causes else (OK, "")
        # A decoder that starts from one token has no prefill.
        if not causes and 0 < varattn.stats(ours).slots <= varattn.stats(ours).tokens:
            return ERROR, "autopack left it padded, and did not say so"
    if agree(got, want):
        return verdict, note
    return AS_SDPA if run is not _packed and agree(got, _with_sdpa(run, eager)) else WRONG, ""


def _with_sdpa(run: Callable[[Any, bool], Tensor], eager: Any) -> Tensor:
    model = copy.deepcopy(eager)
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    torch.manual_seed(0)
    return run(model, False)


def agree(got: Any, want: Tensor) -> bool:
    gap = (_finite(got) - _finite(want)).abs().max() if got.shape == want.shape else torch.inf
    return bool(gap <= _TOLERANCE * _finite(want).abs().max())


def _finite(logits: Tensor) -> Tensor:
    """Some models ban a token by a huge negative logit, beside which any error would be small."""
    return logits.masked_fill(logits < -1e30, 0)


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
    output = model(**batch)
    hidden = (output.get("hidden_states") or [output.logits])[-1]
    results = [
        output.logits[real],
        hidden[..., real, :] if hidden.shape[1] != _WIDTH else hidden[real],
    ]
    results += [output.last_hidden_state[real]] if "last_hidden_state" in output else []
    if (cache := cache_in(output)) is not None:
        step = {"attention_mask": torch.cat([real, real[:, :1] | True], 1), ARGUMENT: cache}
        with torch.no_grad():
            results.append(model(input_ids=ids[:, 11:12], **step).logits)
    return _with_gradients(model, output.loss, results)


def _with_gradients(model: Any, loss: Tensor, results: list[Tensor]) -> Tensor:
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    results = [*results, torch.cat([x.flatten() for x in gradients])]
    return torch.cat(
        [x.flatten() / x.abs().max() for x in map(_finite, results)] + [loss[None] / 10]
    ).detach()


def _generate(model: Any, batch: dict[str, Any]) -> Tensor:
    """Each step's logits, which the tokens follow from."""
    how = {"max_new_tokens": 5, "eos_token_id": None, "do_sample": False, "pad_token_id": 0}
    steps = model.generate(**batch, **how, output_logits=True, return_dict_in_generate=True)
    return torch.stack(steps.logits)


def _generating(model: Any, ours: bool) -> Tensor:
    return _generate(model, _padded_batch("left"))


def _texts() -> list[list[int]]:
    """Of which the first three begin alike, and the first two are equal."""
    rng = torch.Generator().manual_seed(0)
    prompt, *ends = (torch.randint(5, 120, (n,), generator=rng).tolist() for n in (18, 5, 2, 4))
    return [prompt + ends[0], prompt + ends[0], prompt + ends[1], ends[2]]


def _prefill(model: Any, ours: bool) -> Tensor:
    ids = pad_sequence(list(map(torch.tensor, _texts())), batch_first=True, padding_side="left")
    return _generate(model, {"input_ids": ids, "attention_mask": (ids > 0).long()})


def _with_media(model: Any, side: str) -> dict[str, Any]:
    """Three rows share a picture and a prompt. Another has that prompt after another picture."""
    return batch_of(model, _texts() + _texts()[:1], [0, 1, 0, 2, 0], side)


def _real_logits(model: Any, side: str) -> Tensor:
    batch: Any = _with_media(model, side)
    real = batch.get("decoder_attention_mask", batch.get("attention_mask")).bool()
    return model(**batch).logits[:, -real.shape[1] :][real]


@torch.no_grad()
def _padded_with_media(model: Any, ours: bool) -> Tensor:
    sides = ["right"] if model.config.is_encoder_decoder else ["left", "right"]
    return torch.cat([_real_logits(model, side) for side in sides])


def _autopack_with_media(model: Any, ours: bool) -> Tensor:
    logits = _finite(_real_logits(model, "right"))
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 100)
    return _with_gradients(model, loss, [logits, _padded_with_media(model, ours)])


def _generating_with_media(model: Any, ours: bool) -> Tensor:
    batch = _with_media(model, "left")
    return _generate(
        model, {name: x for name, x in batch.items() if not name.startswith("decoder_")}
    )


def _prefill_with_media(model: Any, ours: bool) -> Tensor:
    return _generating_with_media(model, ours)


_AUTOPACKED = (_autopack, _prefill, _autopack_with_media, _prefill_with_media)
_OF_TEXT: dict[str, Run] = dict(
    zip(CHECKS, (_plain, _padded, _packed, _autopack, _generating, _prefill), strict=True)
)
_WITH_MEDIA: dict[str, Run] = {
    "padded": _padded_with_media,
    "autopack": _autopack_with_media,
    "generating": _generating_with_media,
    "prefill": _prefill_with_media,
}
_RUNS: dict[str, dict[str, Run]] = {
    CAUSAL: _OF_TEXT,
    MASKED: {name: _OF_TEXT[name] for name in CHECKS[:4]},
    IMAGE_TEXT: _WITH_MEDIA | {"text, packed": _packed, "text, autopack": _autopack},
    AUDIO_TEXT: _WITH_MEDIA | {"text, autopack": _autopack},
    SEQ2SEQ: {name: _WITH_MEDIA[name] for name in ("padded", "autopack", "generating")},
}
