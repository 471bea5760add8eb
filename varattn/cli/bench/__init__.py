"""`varattn bench`: the attention kernel beside every installed peer, on this machine's device."""

import argparse
import importlib.util
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from varattn import backends
from varattn.cli import workloads
from varattn.cli.bench import report as reporting
from varattn.cli.bench.decoding import Step, race_step
from varattn.cli.bench.measure import ceilings
from varattn.cli.bench.peers import OURS, PEERS
from varattn.cli.bench.problem import Problem, Shape
from varattn.cli.bench.race import race
from varattn.cli.console import (
    UsageError,
    cause_of,
    default_device,
    hardware,
    memory_of,
    positive_float,
    positive_int,
    printable,
    usual_half_type,
    versions,
)
from varattn.cli.files import image_of, lines_of, write_all

_FORMAT = 1  # of bench.json
_WORKLOADS = (*workloads.NAMES, *workloads.DECODING)
_PACKAGES = (
    "varattn",
    "torch",
    "triton",
    "cuda-bindings",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
)


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time the attention kernel beside its peers",
        description="Times causal attention, forward and backward, and measures its peak memory, "
        "beside every installed peer; and a step of decoding. Each result is checked first. Writes "
        "bench.json and bench.png. Exits with 1 if varattn itself fails or is wrong.",
    )
    add, names = parser.add_argument, _WORKLOADS
    add(
        "--workloads", nargs="+", choices=names, metavar="NAME", help=f"of {', '.join(names)} (all)"
    )
    add("--lengths", help="your own pack: numbers with commas between, or a file of them")
    peers = list(PEERS)[1:]
    add("--peers", nargs="*", choices=peers, metavar="NAME", help=f"of {', '.join(peers)} (all)")
    add("--heads", type=positive_int, metavar="N", help="query heads (GPU: 32, CPU: 9)")
    add("--kv-heads", type=positive_int, metavar="N", help="key heads (8, 3; or as --heads)")
    add("--head-size", type=positive_int, metavar="N", help="(GPU: 128, CPU: 64)")
    add("--value-size", type=positive_int, metavar="N", help="(the head size)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="(GPU: 16 bits, CPU: float32)")
    add("--seconds", type=positive_float, default=0.3, help="to spend on each figure (0.3)")
    add("--out", type=Path, metavar="DIR", help="where to write (a new varattn-bench-DATE-TIME)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    shape = _shape(options, default_device())
    on_gpu = shape.device.type == "cuda"
    chosen = options.workloads or (() if options.lengths is not None else _WORKLOADS)
    packs = {x: workloads.lengths_of(x, on_gpu) for x in chosen if x in workloads.NAMES}
    caches = {x: workloads.cached_lengths_of(x, on_gpu) for x in chosen if x in workloads.DECODING}
    if options.lengths is not None:
        packs["yours"] = _read_lengths(options.lengths)
    for lengths in packs.values():
        _require_memory(sum(lengths), shape)
    names = list(PEERS) if options.peers is None else list(dict.fromkeys([OURS, *options.peers]))
    backend, folder = _backend_name(shape), _new_folder(options.out)

    report: dict[str, Any] = {
        "format": _FORMAT,
        "hardware": hardware(shape.device),
        "versions": versions(*_PACKAGES),
        "backend": backend,
        "shape": {
            **dict(zip(Shape._fields[:3], shape, strict=False)),
            **({"value_size": shape.value_size} if shape.value_size else {}),
            "dtype": str(shape.dtype).removeprefix("torch."),
        },
        "ceilings": ceilings(shape.device, shape.dtype, options.seconds),
        "workloads": [],
        "decoding": [],
    }
    print(reporting.heading(report), flush=True)
    told: set[tuple[str, str]] = set()
    for number, (name, lengths) in enumerate((packs | caches).items(), start=1):
        print(f"[{number}/{len(packs | caches)}] timing {name}", file=sys.stderr, flush=True)
        timed = _time_step if name in caches else _time_pack
        workload = {
            "name": name,
            "lengths": lengths,
            **timed(lengths, shape, names, options.seconds),
        }
        report["decoding" if name in caches else "workloads"].append(workload)
        # After each workload, so that an early stop loses nothing.
        write_all({folder / "bench.json": f"{json.dumps(report)}\n".encode()})
        if name in caches:
            copy = report["ceilings"]["copy_bytes_a_second"]
            print(reporting.decoding_section(workload, told, copy), flush=True)
        else:
            print(reporting.section(workload, told), flush=True)

    print(printable(f"Wrote {folder / 'bench.json'}"))
    if not packs:
        print("No plot: it does not show decoding")
    elif importlib.util.find_spec("matplotlib") is None:
        print("No plot: it needs matplotlib (pip install matplotlib)")
    else:
        write_all({folder / "bench.png": image_of(reporting.plot(report))})
        print(printable(f"Wrote {folder / 'bench.png'}"))
    results = (
        x for one in report["workloads"] + report["decoding"] for x in one["results"].items()
    )
    return int(any(name.startswith(OURS) and result.get("failed") for name, result in results))


def _time_pack(
    lengths: list[int], shape: Shape, names: list[str], seconds: float
) -> dict[str, Any]:
    problem = Problem(lengths, shape)
    return {
        "forward_flops": problem.forward_flops,
        "backward_flops": problem.backward_flops,
        "results": race(problem, names, seconds),
    }


def _time_step(
    lengths: list[int], shape: Shape, names: list[str], seconds: float
) -> dict[str, Any]:
    step = Step(lengths, shape)
    return {"cache_bytes": step.cache_bytes, "results": race_step(step, names, seconds)}


def _shape(options: argparse.Namespace, device: torch.device) -> Shape:
    heads, kv_heads, size, dtype = 9, 3, 64, "float32"
    if device.type == "cuda":
        heads, kv_heads, size, dtype = 32, 8, 128, usual_half_type()
    heads, kv_heads = options.heads or heads, options.kv_heads or options.heads or kv_heads
    if heads % kv_heads:
        raise UsageError(f"--heads is {heads}; it must be a multiple of --kv-heads, {kv_heads}")
    size, dtype = options.head_size or size, options.dtype or dtype
    return Shape(heads, kv_heads, size, getattr(torch, dtype), device, options.value_size)


def _read_lengths(given: str) -> list[int]:
    """Whole numbers between commas or white space, in brackets or not."""
    text, source = given, "--lengths"
    if not re.fullmatch(r"[-+\d\s,.\[\]]*", given):
        try:
            text, source = "".join(lines_of(Path(given))), given
        except UsageError:
            raise
        except Exception as error:  # each kind of compression has errors of its own
            cause = f"{cause_of(error)}: {given}"
            raise UsageError(f"--lengths is neither numbers nor a text file: {cause}") from error
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    for number, word in enumerate(words, start=1):
        if not re.fullmatch(r"[1-9]\d{0,17}", word):
            raise UsageError(
                f"{source}: entry {number} is {word[:20]!r}; each must be a whole number of at "
                "least 1, with no separator of thousands"
            )
    if not words:
        raise UsageError(f"{source} holds no lengths")
    return [int(word) for word in words]


def _require_memory(tokens: int, shape: Shape) -> None:
    """For q, k, v, the output and their gradients. The check of the results takes more still."""
    needed = tokens * 4 * (shape.heads + shape.kv_heads) * shape.head_size * shape.dtype.itemsize
    there_is = memory_of(shape.device)
    if needed > there_is:
        raise UsageError(
            f"a pack of {tokens:,} tokens needs over {needed // 10**9:,} GB at these heads, and "
            f"the device has {there_is / 1e9:,.0f}; give shorter --lengths or fewer heads"
        )


def _backend_name(shape: Shape) -> str:
    try:
        return backends.chosen_name(Problem([1], shape).call())
    except ValueError as error:
        raise UsageError(str(error)) from error


def _new_folder(wanted: Path | None) -> Path:
    folder = wanted or Path(time.strftime("varattn-bench-%Y%m%d-%H%M%S"))
    for name in ("bench.json", "bench.png"):
        if (folder / name).exists():
            raise UsageError(f"{folder / name} exists already; give --out another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    return folder
