"""`check_packing`: the proof, on a user's own model, that packed documents stay apart.

The wrapper runs the same test, once, on a model whose code we have not checked.
"""

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from varattn import internals, tracing
from varattn.hf import LEAK, NAME, TRUSTED, user_code
from varattn.hf.activations import Record, recorded, tensors_in, undisturbed, without_own_hooks
from varattn.hf.forward.batch import CACHE_NAMES
from varattn.hf.forward.call import Call, Trial, apart

ADVICE = (
    "Call varattn.check_packing(model) first, outside torch.compile. If that passes, the model "
    "takes packed batches"
)
# These and their sum are prime, so that no other axis of a tensor is likely to be as long.
_LENGTHS = (7, 11, 5)
_TOKENS, _MIDDLE = sum(_LENGTHS), slice(_LENGTHS[0], sum(_LENGTHS[:2]))
_MOST_IDS = 1000  # special tokens tend to lie at a vocabulary's two ends
# What rounding may do to the outputs of a whole model, and to those of one module.
_TOLERANCES = {
    torch.bfloat16: (0.1, 4e-3),
    torch.float16: (0.02, 5e-4),
    torch.float32: (1e-4, 1e-6),
}


@dataclasses.dataclass(frozen=True)
class PackingReport:
    """What `check_packing` found. It is true if the documents stay apart, and prints as `why`."""

    apart: bool
    module: str | None  # the first that leaks, as `named_modules` has it; "" is the model itself
    difference: float  # between the outputs packed and alone, over their size; NaN if not run
    why: str

    def __bool__(self) -> bool:
        return self.apart

    def __str__(self) -> str:
        return self.why


class _Run(NamedTuple):
    outputs: dict[str, Tensor]
    record: Record


def check_packing(model: torch.nn.Module) -> PackingReport:
    """Run three tiny documents through the model, packed and alone, and see that they stay apart.

    The pack has `input_ids` and `position_ids`, as `DataCollatorWithFlattening` makes them. The
    model runs as it is, with its own attention, adapters and hooks, in evaluation mode and with no
    gradients. Each module's mode and buffers, and the random state, are restored.

    A model that passes takes packed batches with no further test, under `torch.compile` too, and
    `autopack` trusts the layers that you have written or replaced in it.

    Packed and alone may differ by 1e-4 of their norm in float32, 0.02 in float16 or TF32, and 0.1
    in bfloat16. Changing a document's neighbours may move it by 1e-6, 5e-4 and 4e-3. Trainable
    weights that are still zero, as LoRA's are at first, get random values meanwhile, unless they
    are sharded.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    report = _check(model, model)
    if report:
        trusted = frozenset(user_code.own_layers(model.modules()))
        for part in model.modules():
            if vars(part).get(LEAK) == "":
                setattr(part, TRUSTED, trusted)
    return report


def can_run_inside(call: Call) -> bool:
    """Whether the model can run on other tokens now, in the middle of this call."""
    tokens = call.batch.tokens
    if not tracing.is_plain_python() or hasattr(call.model, "_is_replica"):  # replicas share hooks
        return False
    is_captured = tokens.is_cuda and torch.cuda.is_current_stream_capturing()
    return internals.has_values(tokens) and not is_captured


def leak_in(call: Call, must_pass: bool) -> str:
    """Why the model of a running call cannot be packed, or "" if it can."""

    def run(**batch: Tensor) -> Any:  # a user's code may take another path when it has a mask
        mask = {"attention_mask": torch.ones_like(batch["input_ids"])}
        return call.again(**batch, **({} if call.batch.mask is None else mask))

    try:
        with without_own_hooks(call.model):
            report = _check(call.model, run)
    except Exception as error:  # its forward may need arguments that we cannot make up
        untested = f"its test on tiny documents raised {error!r}. {ADVICE}"
        return untested if must_pass else ""
    return "" if report else report.why.removesuffix(f". {_cure(call.model)}")


def sides_read_by(call: Call) -> list[str]:
    """The sides on which pads change a result of a user's forward, when autopack drops them."""

    def reads_pads(side: str) -> bool:
        rows, width = call.batch.tokens.shape[:2]
        ids = torch.nn.utils.rnn.pad_sequence(_documents(call.model)[0], True, -1, side)
        real, results = ids >= 0, []
        left_out = ("inputs_embeds", "position_ids", *CACHE_NAMES)
        batch = {name: x for name, x in call.given.items() if name not in left_out}
        for name, x in batch.items():  # each gets its first entry for every row, or every slot
            if isinstance(x, Tensor) and x.shape[:2] == (rows, width):
                like = x[:1, :1].expand(*ids.shape, *x.shape[2:])
                batch[name] = ids.where(real, call.ignored_label) if "label" in name else like
            elif isinstance(x, Tensor) and x.shape[:1] == (rows,):
                batch[name] = x[[0] * len(ids)]
        pad_id = getattr(call.model.config.get_text_config(), "pad_token_id", None) or 0
        batch |= {"input_ids": ids.where(real, pad_id), "attention_mask": real.long()}
        for autopacks in (False, True):
            with apart(Trial({}, autopacks)):
                outputs = [x.cpu() for _, x in tensors_in(call.again(**batch))]
            # An output may have a value for each slot, or for each but the first.
            seen = {x.shape: x.cpu() for x in (real, real[:, 1:])}
            results.append([x[seen[x.shape[:2]]] if x.shape[:2] in seen else x for x in outputs])
        tolerance = _tolerances(call.model, {x.dtype for x in call.model.parameters()})[0]
        return any(_gap(*pair) > tolerance for pair in zip(*results, strict=True))

    try:
        with without_own_hooks(call.model), undisturbed(call.model):
            return list(filter(reads_pads, ("left", "right")))
    except Exception:  # as in `leak_in`
        return ["left", "right"]


def _check(model: Any, run: Callable[..., Any]) -> PackingReport:
    """If it passes, this clears each transformers model that got the packed row."""
    (documents, others), trial = _documents(model), Trial({})
    with undisturbed(model), apart(trial):
        try:
            packed = _run(model, run, documents)
        except NotImplementedError as error:
            if NAME not in str(error):
                raise
            return PackingReport(False, None, math.nan, str(error))
        alone = [_run(model, run, [document]) for document in documents]
        among_others = _run(model, run, [others[0], documents[1], others[2]])
    report = _judge(model, packed, alone, among_others)
    # Such as a threshold that tiny documents do not reach.
    if report and (fault := next(filter(None, trial.faults.values()), None)):
        why = f"Packed documents may not stay apart: {fault}. {_cure(model)}"
        return dataclasses.replace(report, apart=False, why=why)
    for part in trial.faults if report else ():
        setattr(part, LEAK, "")
    return report


def _tolerances(model: Any, dtypes: set[torch.dtype]) -> tuple[float, float]:
    device = next(model.parameters()).device.type
    dtypes = dtypes | {torch.float32}
    if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has as many digits
    if device != "meta" and torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    return next(_TOLERANCES[dtype] for dtype in _TOLERANCES if dtype in dtypes)


def _judge(model: Any, packed: _Run, alone: list[_Run], among_others: _Run) -> PackingReport:
    if not packed.outputs:
        raise TypeError("the model returned no floating-point tensor, so there is none to compare")
    if any(x.isnan().any() for run in alone for x in run.outputs.values()):
        raise ValueError(
            "the model gives NaN for a document run alone, so there is nothing to compare with"
        )
    whole, single = _tolerances(model, {x.dtype for _, x in packed.record.values()})
    gaps = {
        name: _gap_from_alone(x, [run.outputs[name] for run in alone])
        for name, x in packed.outputs.items()
    }
    difference = max((gap for gap in gaps.values() if gap is not None), default=math.nan)

    def failure(module: str, what: str) -> PackingReport:
        kind = type(model.get_submodule(module)).__name__
        where = f"{module} ({kind})" if module else f"the forward of {kind}"
        why = f"Packed documents do not stay apart: {where} {what}. {_cure(model)}"
        return PackingReport(False, module, difference, why)

    # The first test is sharp in any dtype. Until a leak, other neighbours change not one bit.
    if any(_gap_in_the_middle(x, among_others.outputs[name]) for name, x in packed.outputs.items()):
        for key, (module, x) in packed.record.items():
            other = among_others.record.get(key)
            gap = other and _gap_in_the_middle(x, other[1])
            if gap and gap > single:
                return failure(module, "carries one document's tokens into another")
            if gap:  # only rounding, as where an expert gets another number of tokens
                break

    unlike = "gives a packed document another result than the same document alone"
    for key, (module, x) in packed.record.items():
        gap = _gap_from_alone(x, [run.record[key][1] for run in alone if key in run.record])
        if gap and gap > whole:
            return failure(module, unlike)
        if gap and gap > single and not difference > whole:  # from here on, rounding may add up
            break
    if difference > whole:
        return failure("", unlike)

    for name, x in packed.outputs.items():
        first, second = (run.outputs[name] for run in alone[:2])
        varies = first.shape == second.shape == x.shape and not torch.equal(first, second)
        if varies and "loss" not in name:
            return failure("", f"gives one result for the whole row, as {name!r}")
    if math.isnan(difference):
        raise TypeError(f"none of the model's outputs {list(gaps)} has a value for each token")
    why = (
        f"Packed documents stay apart: their outputs differ from those alone by {difference:.1e}, "
        f"where rounding may explain {whole:.0e}."
    )
    return PackingReport(True, None, difference, why)


def _gap_from_alone(packed: Tensor, alone: list[Tensor]) -> float | None:
    """For the worst document. None unless `packed` is their results, joined or as rows."""
    if len(alone) != len(_LENGTHS) or any(x.ndim != packed.ndim for x in alone):
        return None
    sizes = [[x.shape[axis] for x in alone] for axis in range(packed.ndim)]
    ways = [packed.split(n, axis) for axis, n in enumerate(sizes) if sum(n) == packed.shape[axis]]
    if packed.shape[:2] == (len(alone), max(_LENGTHS)):  # a head may have got them as padded rows
        ways.append(tuple(row[None, :n] for row, n in zip(packed, _LENGTHS, strict=True)))
    fitting = (way for way in ways if [x.shape for x in way] == [x.shape for x in alone])
    return next((max(map(_gap, way, alone)) for way in fitting), None)


def _gap_in_the_middle(one: Tensor, other: Tensor) -> float | None:
    """Between two packs, at the document that they share. None unless one axis is the tokens'."""
    if one.shape != other.shape or one.shape.count(_TOKENS) != 1:
        return None
    return _gap(*(x.movedim(one.shape.index(_TOKENS), 0)[_MIDDLE] for x in (one, other)))


def _gap(got: Tensor, want: Tensor) -> float:
    """The norm of the difference over that of `want`. Logits may hold equal infinities."""
    got, want = got.double(), want.double()
    difference = torch.where(got == want, 0, got - want).norm()
    size = torch.where(want.abs() < 1e30, want, 0).norm().clamp(min=1e-30)
    return float((difference / size).nan_to_num(math.inf))


def _cure(model: Any) -> str:
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None) or NAME
    if attention == NAME:
        return "Pad instead of packing."
    return f'Its attention is "{attention}"; try model.set_attn_implementation("{NAME}").'


def _documents(model: Any) -> list[list[Tensor]]:
    """Two sets of documents with the same lengths and no token in the same slot."""
    embedding = next((x for x in model.modules() if isinstance(x, torch.nn.Embedding)), None)
    with contextlib.suppress(AttributeError, NotImplementedError):
        own = model.get_input_embeddings()
        embedding = own if hasattr(own, "num_embeddings") else embedding
    if embedding is None:
        raise TypeError(f"{type(model).__name__} has no token embeddings; it must be a text model")
    size = min(embedding.weight.shape[0], _MOST_IDS)
    config = vars(getattr(model, "config", None) or model)
    special = {x for name, x in config.items() if "token_i" in name and isinstance(x, int)}
    usable = [x for x in range(size // 8, size - size // 8) if x not in special]
    if len(usable) < 2:
        raise ValueError(f"the model has only {size} tokens, too few to tell documents apart")
    picks = random.Random(0).choices(range(len(usable)), k=_TOKENS)
    device = "cpu" if embedding.weight.is_meta else embedding.weight.device  # it may be offloaded
    sets = [[usable[(pick + shift) % len(usable)] for pick in picks] for shift in (0, 1)]
    return [list(torch.tensor(x, device=device).split(_LENGTHS)) for x in sets]


def _run(model: Any, run: Callable[..., Any], documents: list[Tensor]) -> _Run:
    ids = torch.cat(documents)[None]
    positions = torch.cat([torch.arange(len(x), device=ids.device) for x in documents])[None]
    with recorded(model, ids.shape[1]) as record:
        output = run(input_ids=ids, **({"position_ids": positions} if documents[1:] else {}))
    return _Run({name: x.cpu() for name, x in tensors_in(output)}, record)
