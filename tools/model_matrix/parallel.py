"""Checks `context_parallel` on every model type that autopack packs, on two processes.

Run it with `torchrun --standalone --nproc-per-node 2 -m tools.model_matrix.parallel [TYPE ...]`. It
exits with 1 if any type neither matches one process nor is refused.
"""

import collections
import copy
import sys
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor, distributed

import varattn
from tools.model_matrix import tiny
from tools.model_matrix.checks import ERROR, NO_REFERENCE, OK, REFUSED, WRONG, agree
from varattn.cli.console import first_line
from varattn.hf import models


def _results(model: Any, batch: dict[str, Any]) -> list[Tensor]:
    output, weights = model(**batch), [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(output.loss, weights, materialize_grads=True)
    return [
        output.loss.detach(),
        output.logits.detach(),
        torch.cat([x.flatten() for x in gradients]),
    ]


def _check(kind: str, family: str, group: Any) -> tuple[str, str]:
    rng = torch.Generator().manual_seed(0)
    rows = [{"input_ids": torch.randint(5, 120, (n,), generator=rng).tolist()} for n in (5, 16, 3)]
    batch = transformers.DataCollatorWithFlattening()(rows)
    try:
        config = tiny.tiny_config(kind, family)
        if not models.is_checked(config.get_text_config()):
            return NO_REFERENCE, ""
        alone = tiny.tiny_model(config, "varattn", family)
        loss, logits, gradients = _results(alone, batch)
    except Exception:  # the model matrix reports these
        return NO_REFERENCE, ""
    try:
        ours = varattn.context_parallel(copy.deepcopy(alone), group)
        got = _results(ours, varattn.context_parallel_batch(batch, group))
    except Exception as error:
        refused = isinstance(error, NotImplementedError) and "varattn" in str(error)
        return REFUSED if refused else ERROR, first_line(error)
    distributed.all_reduce(got[2], group=group)
    want = loss, logits.chunk(group.size(), 1)[group.rank()], gradients * group.size()
    right = torch.tensor(list(map(agree, got, want))).int()
    distributed.all_reduce(right, distributed.ReduceOp.MIN, group)
    names = [name for name, x in zip(("loss", "logits", "gradients"), right, strict=True) if not x]
    return WRONG if names else OK, ", ".join(names)


def main() -> int:
    distributed.init_process_group("gloo")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts, speaks = collections.Counter[str](), distributed.get_rank() == 0
    for family in tiny.FAMILIES:
        for kind in tiny.types_of(family):
            if kind in sys.argv[1:] or not sys.argv[1:]:
                verdict, note = _check(kind, family, distributed.group.WORLD)
                counts[verdict] += verdict != NO_REFERENCE
                if speaks and verdict not in (OK, NO_REFERENCE):
                    print(f"{kind} ({family}): {verdict}: {note}", flush=True)
    if speaks:
        print(", ".join(f"{count} {verdict}" for verdict, count in (+counts).items()))
    distributed.destroy_process_group()
    return int(counts[WRONG] + counts[ERROR] > 0)


if __name__ == "__main__":
    sys.exit(main())
