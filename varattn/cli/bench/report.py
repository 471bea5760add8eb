"""A benchmark's report as text and as a plot. The report itself is the dict saved as JSON."""

import math
from typing import Any

from varattn.cli.bench.decoding import READ
from varattn.cli.bench.peers import OURS
from varattn.cli.console import table


def heading(report: dict[str, Any]) -> str:
    shape, ceilings = report["shape"], report["ceilings"]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return (
        f"Device:   {report['hardware']}\n"
        f"Software: {versions}\n"
        f"Problem:  causal, {shape['heads']} heads on {shape['kv_heads']}, head size "
        f"{_sizes(shape)}, {shape['dtype']}; varattn's backend is {report['backend']}\n"
        f"Ceilings: matmul {ceilings['matmul_flops_a_second'] / 1e9:,.0f} GFLOP/s, "
        f"copy {ceilings['copy_bytes_a_second'] / 1e9:,.0f} GB/s\n"
        "A ratio is the peer's figure over varattn's: above 1, varattn is better.\n"
    )


def section(workload: dict[str, Any], told: set[tuple[str, str]]) -> str:
    """One workload's table. A reason in `told` is not given again; new ones are added to it."""
    results = workload["results"]
    header = [
        "forward ms",
        "ratio",
        "backward ms",
        "both ms",
        "ratio",
        "GFLOP/s",
        "peak MB",
        "ratio",
    ]
    rows = [["peer", *header]]
    for name, result in results.items():
        if "why_not" in result:
            continue
        forward, total = result["forward_seconds"], result["total_seconds"]
        ratios = [
            _ratio(results, name, x) for x in ("forward_seconds", "total_seconds", "peak_bytes")
        ]
        shown = list(map(_shown, ratios))
        rate = (workload["forward_flops"] + workload["backward_flops"]) / total / 1e9
        rows.append([
            name, f"{forward * 1e3:.3f}", shown[0], f"{(total - forward) * 1e3:.3f}",
            f"{total * 1e3:.3f}", shown[1], f"{rate:,.0f}", f"{result['peak_bytes'] / 1e6:,.1f}",
            shown[2],
        ])  # fmt: skip
    notes = _notes(results, told)
    return "\n".join([_title(workload), table(rows), *_gpu_table(workload), *notes, ""])


def decoding_section(workload: dict[str, Any], told: set[tuple[str, str]], copy: float) -> str:
    """Bytes of cache a second, beside the plain read's and those of a `copy` in both directions."""
    results, tables = workload["results"], []
    for clock, figure in (("peer", "forward_seconds"), ("GPU time", "forward_gpu_seconds")):
        rows = [[clock, "ms", "ratio", "cache GB/s", "of the read", "of the copy"]]
        read = results[READ].get(figure, math.nan)
        for name, result in results.items():
            if seconds := result.get(figure):
                rate = workload["cache_bytes"] / seconds
                rows.append([
                    name, f"{seconds * 1e3:.3f}", _shown(_ratio(results, name, figure)),
                    f"{rate / 1e9:,.1f}", _shown(read / seconds), _shown(rate / copy),
                ])  # fmt: skip
        tables += [table(rows)] * (len(rows) > 1)
    return "\n".join([_title(workload), "\n\n".join(tables), *_notes(results, told), ""])


def _title(workload: dict[str, Any]) -> str:
    lengths = workload["lengths"]
    return (
        f"{workload['name']}: {len(lengths):,} sequences, {sum(lengths):,} tokens, "
        f"the longest {max(lengths):,}"
    )


def _notes(results: dict[str, dict[str, Any]], told: set[tuple[str, str]]) -> list[str]:
    reasons = [(name, x["why_not"]) for name, x in results.items() if "why_not" in x]
    new = [(name, why) for name, why in reasons if (name, why) not in told or name == OURS]
    told.update(reasons)
    return [f"{name}: not timed: {why}" for name, why in new]


def _gpu_table(workload: dict[str, Any]) -> list[str]:
    """The same race without the host's time; nothing on a CPU."""
    results, figures = workload["results"], ("forward_gpu_seconds", "total_gpu_seconds")
    flops = workload["forward_flops"] + workload["backward_flops"]
    rows = [["GPU time", "forward ms", "ratio", "both ms", "ratio", "GFLOP/s", "share of wall"]]
    for name, result in results.items():
        if all(figure in result for figure in figures):
            forward, total = (result[figure] for figure in figures)
            ratios = [_shown(_ratio(results, name, figure)) for figure in figures]
            rows.append([
                name, f"{forward * 1e3:.3f}", ratios[0], f"{total * 1e3:.3f}", ratios[1],
                f"{flops / total / 1e9:,.0f}", f"{total / result['total_seconds']:.0%}",
            ])  # fmt: skip
    return ["", table(rows)] if len(rows) > 1 else []


def plot(report: dict[str, Any]) -> Any:
    """Useful FLOPs a second, forward plus backward, by workload and peer."""
    from matplotlib.figure import Figure

    workloads = report["workloads"]
    timed = (name for w in workloads for name, r in w["results"].items() if "why_not" not in r)
    names = list(dict.fromkeys(timed))
    figure = Figure(figsize=(max(7, 3 + len(workloads)), 4.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / max(len(names), 1)
    for i, name in enumerate(names):
        rates = [
            (w["forward_flops"] + w["backward_flops"]) / 1e9
            / w["results"][name].get("total_seconds", math.nan)
            for w in workloads
        ]  # fmt: skip
        axes.bar([x - 0.4 + (i + 0.5) * width for x in range(len(rates))], rates, width, label=name)
    ceiling = report["ceilings"]["matmul_flops_a_second"] / 1e9
    axes.axhline(ceiling, color="gray", linestyle="--", label="torch.matmul")
    axes.set_xticks(range(len(workloads)), [w["name"] for w in workloads])
    axes.set_ylabel("useful GFLOP/s, forward plus backward")
    title = "{heads} heads on {kv_heads}, head size {0}, {dtype}".format(
        _sizes(report["shape"]), **report["shape"]
    )
    axes.set_title(f"{report['hardware']}\n{title}")
    figure.legend(loc="outside right upper")
    return figure


def _shown(ratio: float) -> str:
    return "-" if math.isnan(ratio) else f"{ratio:.2f}"


def _ratio(results: dict[str, dict[str, Any]], name: str, figure: str) -> float:
    return results[name][figure] / (results[OURS].get(figure) or math.nan)


def _sizes(shape: dict[str, Any]) -> str:
    return " and ".join(str(x) for x in (shape["head_size"], shape.get("value_size")) if x)
