"""`varattn doctor`: what is installed, which backends run here, and whether they are right."""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import textwrap
import warnings
from typing import Any

import torch
from torch import Tensor

from varattn import backends, reference
from varattn.api.attention import varlen_attention
from varattn.backends import tuning
from varattn.cli.bench.problem import allowed_error
from varattn.cli.console import (
    default_device,
    first_line,
    hardware,
    note,
    printable,
    table,
    versions,
)
from varattn.plan.describe import describe_batch, describe_call

_FORMAT = 1  # of the JSON
_PACKAGES = "varattn torch triton cuda-bindings transformers trl peft datasets numpy flash-attn"
_ENDS = (0, 150, 151, 151, 188)  # then three rows that no sequence uses
_PROBES: tuple[dict[str, Any], ...] = (
    {"causal": True},
    {"window_size": (40, 9), "softcap": 5.0},
)


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check that this machine is ready",
        description="Prints versions and devices, says which backends run here and why the others "
        "do not, and checks each that runs against a float64 reference. Exits with 1 if one is "
        "wrong or fails. Put its output in a bug report.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    report: dict[str, Any] = {
        "format": _FORMAT,
        "system": f"Python {platform.python_version()} on {platform.platform()}",
        "versions": versions(*_PACKAGES.split()),
        "torch_build": {"cuda": torch.version.cuda, "hip": torch.version.hip},
        "devices": {str(x): _described(x) for x in (torch.device("cpu"), *gpus)},
        "variables": {k: v for k, v in os.environ.items() if k.startswith("VARATTN_")},
        "backends": [_examine(name) for name in backends.BACKENDS],
        "tuning": _tuning(),
        "transformers": _integration(),
        "flash_attn": _flash_attn(),
    }
    report["default_backend"], problem = _default()
    report["ok"] = not problem and all(
        x["status"] in ("ok", "unavailable", "not checked") for x in report["backends"]
    )
    print(json.dumps(report, indent=2) if options.json else _text(report))
    return int(not report["ok"])


def _described(device: torch.device) -> str:
    if device.type == "cpu":
        return hardware(device)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return f"{card.name}, {arch}, {card.total_memory / 2**30:.0f} GiB"


def _call(device: torch.device, dtype: torch.dtype) -> Any:
    x, cu = torch.zeros(1, 1, 64, device=device, dtype=dtype), torch.tensor([0, 1], device=device)
    return describe_call(describe_batch(cu, causal=True), x, x, x)


def _examine(name: str) -> dict[str, Any]:
    device = torch.device("cpu") if name == "cpu" else default_device()
    found: dict[str, Any] = {"name": name, "device": str(device), "errors": {}}
    try:
        dtypes = (torch.float16, torch.bfloat16, torch.float32)
        reasons = {x: backends.BACKENDS[name].why_not(_call(device, x)) for x in dtypes}
        if all(reasons.values()):
            no_gpu = device.type == "cpu" and name in ("triton", "cuda", "hopper")
            return found | {
                "status": "unavailable",
                "detail": _no_gpu() if no_gpu else reasons[dtypes[0]],
            }
        if name == "hopper":  # its warps wait for each other, so a fault could hang this process
            return found | {"status": "not checked", "detail": "`varattn tune` checks it"}
        note(f"Checking {name} ...")
        errors = {x: _error(name, device, x) for x in dtypes if reasons[x] is None}
    except Exception as error:  # whatever it is, it belongs in the report
        return found | {
            "status": "failed",
            "detail": f"{type(error).__name__}: {first_line(error)}",
        }
    found["errors"] = {str(x).removeprefix("torch."): error for x, error in errors.items()}
    detail = "largest errors: " + ", ".join(f"{x} {e:.0e}" for x, e in found["errors"].items())
    if name == "cpu":
        detail = f"{backends.cpu.instruction_set()}; {detail}"
    right = all(error <= allowed_error(x) for x, error in errors.items())
    return found | {"status": "ok" if right else "wrong", "detail": detail}


def _no_gpu() -> str:
    if torch.version.cuda or torch.version.hip:
        return "torch finds no GPU; if there is one, check its driver and CUDA_VISIBLE_DEVICES"
    return "this torch is built for the CPU alone; if there is a GPU, install a build for it"


def _error(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """The worst of the output's and the gradients', each relative to its largest value."""
    rng, cu = torch.Generator().manual_seed(0), torch.tensor(_ENDS, dtype=torch.int32)
    tensors = [torch.randn(191, heads, 64, generator=rng).to(dtype) for heads in (4, 2, 2, 4)]

    def results(attend: Any, q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> list[Tensor]:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attend(*inputs)
        return [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, inputs, dout))]

    worst = 0.0
    for probe in _PROBES:
        ours = functools.partial(
            varlen_attention, cu_seqlens=cu.to(device), backend=backend, **probe
        )
        oracle = functools.partial(reference.attention, cu_seqlens=cu, **probe)
        got = results(ours, *(x.to(device) for x in tensors))
        want = results(lambda *x, oracle=oracle: oracle(*x)[0], *(x.double() for x in tensors))
        errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(got, want, strict=True)]
        worst = max(worst, float(torch.stack(errors).nan_to_num(1e9, 1e9).max()))
    return worst


def _default() -> tuple[str, bool]:
    """The backend that a float16 call gets, and whether asking raised."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the table gives the same reasons
            return backends.chosen_name(_call(default_device(), torch.float16)), False
    except Exception as error:
        return f"none: {first_line(error)}", True


def _tuning() -> str:
    card = tuning.card_of(torch.empty(0, device=default_device()))
    if card is None:
        return "there is no GPU, and a CPU needs none"
    shipped, own, complaint = tuning.Records.of(card)
    sources = {"your record": own, "the record that comes with varattn": shipped.keys() - own}
    found = [f"{len(x)} classes of calls by {name}" for name, x in sources.items() if x]
    if not found:
        return f"this card is not tuned; {complaint or 'run `varattn tune`'}"
    more = (
        complaint or "`varattn tune --show` lists them, and `varattn tune --model NAME` adds more"
    )
    return f"this card is tuned, for {' and '.join(found)}; {more}"


def _integration() -> str:
    if importlib.util.find_spec("transformers") is None:
        return "not installed; pip install 'transformers>=5.6'"
    try:
        importlib.import_module("varattn.hf.register")
    except Exception as error:
        return f"varattn cannot register ({first_line(error)}); pip install 'transformers>=5.6'"
    hooked = any(
        x.name == "varattn" for x in importlib.metadata.entry_points(group="torch.backends")
    )
    off = "0" in (os.environ.get(x) for x in ("VARATTN_AUTOLOAD", "TORCH_DEVICE_BACKEND_AUTOLOAD"))
    return 'attn_implementation="varattn" works' + " after `import varattn`" * (off or not hooked)


def _flash_attn() -> str:
    """What `import flash_attn` would give."""
    found = versions("flash-attn", "varattn-flash-attn")
    if found.get("flash-attn", "").endswith("+varattn"):
        return "varattn's stand-in, from varattn-flash-attn, and not the real flash-attn"
    if importlib.util.find_spec("flash_attn") is None:
        return "not installed"
    return "installed" + ", so varattn's stand-in is not used" * ("varattn-flash-attn" in found)


def _text(report: dict[str, Any]) -> str:
    built = [f"for {name} {version}" for name, version in report["torch_build"].items() if version]
    facts = {
        "System": report["system"],
        "Packages": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "torch": f"built {' '.join(built) or 'for the CPU alone'}",
        **report["devices"],
        "Variables": ", ".join(f"{k}={v}" for k, v in report["variables"].items()) or "none set",
        "transformers": report["transformers"],
        "flash_attn": report["flash_attn"],
        "Default": report["default_backend"],
        "Tuning": printable(report["tuning"]),
    }
    lines = [
        textwrap.fill(f"{k + ':':14}{v}", 100, subsequent_indent=" " * 14) for k, v in facts.items()
    ]
    rows = [[x["name"], x["device"], x["status"], x["detail"]] for x in report["backends"]]
    verdict = (
        "Every backend that was checked is right."
        if report["ok"]
        else "Something is wrong: see above."
    )
    return "\n\n".join(
        ["\n".join(lines), table([["backend", "device", "status", "detail"], *rows], 4), verdict]
    )
