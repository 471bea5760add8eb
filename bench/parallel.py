"""A small Llama's step under `context_parallel`, on gloo processes, beside one process.

It counts each rank's memory, attention FLOPs and bytes sent. One document has 90% of the tokens.
"""

import argparse
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import distributed
from torch.utils.flop_counter import FlopCounterMode

import varattn
from varattn.cli.bench.measure import peak_bytes
from varattn.cli.console import hardware, positive_int, table

LENGTHS, LAYERS, HEAD_SIZE = (200, 3686, 60, 150), 4, 64
_SHAPES = ((8, 4), (8, 2), (9, 3))  # heads, and key heads
_CPU = torch.device("cpu")


class Counts(NamedTuple):
    forward_peak: int  # bytes beyond the weights and their gradients
    peak: int
    flops: int
    sent: int  # bytes, to other ranks


def predicted_bytes(heads: int, kv_heads: int, ranks: int) -> float:
    """The manual's formula for a whole step in float32, where the heads divide evenly."""
    width = (heads + max(kv_heads, ranks)) * 2 * HEAD_SIZE
    return LAYERS * 2 * 4 * sum(LENGTHS) * width * (ranks - 1) / ranks**2


def _count(heads: int, kv_heads: int, group: Any) -> Counts:
    width = heads * HEAD_SIZE
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="varattn")
    rows = [{"input_ids": torch.randint(4096, (length,)).tolist()} for length in LENGTHS]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    if group is not None:
        varattn.context_parallel(model, group)
        batch = varattn.context_parallel_batch(batch, group)

    def step() -> None:
        model(**batch).loss.backward()

    sent, all_to_all = [0], distributed.all_to_all_single

    def counted(got: Any, given: Any, got_sizes: Any, sizes: list[int], group: Any) -> None:
        sent.append((sum(sizes) - sizes[group.rank()]) * given.element_size())
        all_to_all(got, given, got_sizes, sizes, group)

    with (
        FlopCounterMode(display=False) as counter,
        mock.patch.object(distributed, "all_to_all_single", counted),
    ):
        step()  # it also allocates the gradients
    flops = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "varattn" in str(op))
    return Counts(
        peak_bytes(lambda: model(**batch), _CPU), peak_bytes(step, _CPU), flops, sum(sent)
    )


def _work(rank: int, size: int, folder: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    group = distributed.group.WORLD if size > 1 else None
    torch.save([tuple(_count(*shape, group)) for shape in _SHAPES], f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


def _run(size: int) -> list[list[Counts]]:
    """For each shape, each rank's counts."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (size, folder), size)
        by_rank = [torch.load(f"{folder}/{rank}.pt") for rank in range(size)]
    return [[Counts(*x) for x in ranks] for ranks in zip(*by_rank, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=positive_int, default=[2, 4], help="(2 4)")
    options = parser.parse_args()
    print(f"{hardware(_CPU)}\nMemory is the largest rank's, times the ranks, over one process's.")
    alone = _run(1)
    rows = [["heads", "ranks", "forward", "step", "most FLOPs / fewest", "MB sent", "formula"]]
    for size in options.ranks:
        for (heads, kv_heads), (one,), ranks in zip(_SHAPES, alone, _run(size), strict=True):
            most = Counts(*map(max, zip(*ranks, strict=True)))
            even = heads % size == 0 and max(size, kv_heads) % min(size, kv_heads) == 0
            figures = (
                most.forward_peak * size / one.forward_peak,
                most.peak * size / one.peak,
                most.flops / min(x.flops for x in ranks),
                most.sent / 1e6,
            )
            formula = f"{predicted_bytes(heads, kv_heads, size) / 1e6:.2f}" if even else "-"
            rows.append(
                [f"{heads} on {kv_heads}", str(size), *(f"{x:.2f}" for x in figures), formula]
            )
    print(table(rows, left=1))


if __name__ == "__main__":
    main()
