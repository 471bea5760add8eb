"""DDP and FSDP2 in two real processes, against one."""

from unittest import mock

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import varattn
from tests import models, ranks
from tests.hf import agreement
from varattn.hf.mixers import groups

batches = [models.examples([9, 20, 3, 5], seed) for seed in range(3)]


def test_on_two_processes():
    ranks.assert_passes(__name__, 2)


def train(model, collate, share=slice(None), processes=1):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.2)
    for rows in batches:
        scored = sum(len(row) - 1 for row in rows) / processes  # gradients are averaged
        model(**collate(rows[share]), num_items_in_batch=scored).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]


def check_ddp_and_fsdp2():
    rank, mesh = distributed.get_rank(), distributed.init_device_mesh("cpu", (2,))

    def sharded(model):
        model.gradient_checkpointing_enable()
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        return model

    def collate(rows):  # one process has boundaries, and the other only position ids
        return models.flattened(rows, return_flash_attn_kwargs=bool(rank))

    weights, share = [], slice(rank, None, 2)
    for spread in (torch.nn.parallel.DistributedDataParallel, sharded):
        weights.append(train(spread(models.tiny("qwen2", "varattn")), collate, share, 2))
        autopacked = spread(varattn.autopack(models.tiny("qwen2")))
        weights.append(train(autopacked, models.with_labels, share, 2))
    want = train(models.tiny("qwen2"), models.with_labels)
    models.assert_close(weights, [want] * 4)
    assert not torch.allclose(want[1], list(models.tiny("qwen2").parameters())[1], atol=1e-3)


@mock.patch.object(groups, "cost_of_a_call", mock.Mock(return_value=3))
def check_ranks_with_other_numbers_of_groups():
    """One rank's examples are of like length, and the other's are not."""
    rank, mesh = distributed.get_rank(), distributed.init_device_mesh("cpu", (2,))

    def sharded(model, linears_too=False):
        model.gradient_checkpointing_enable()
        layers = model.transformer.h if hasattr(model, "transformer") else model.model.layers
        inside = [x for x in layers.modules() if linears_too and isinstance(x, torch.nn.Linear)]
        for part in (*inside, *layers, model):  # with those, each call gathers as in ZeRO-3
            fully_shard(part, mesh=mesh)
        return model

    ways = torch.nn.parallel.DistributedDataParallel, sharded, lambda x: sharded(x, True)
    for kind in ("lfm2", "bloom"):
        want = train(agreement.eager(kind), models.with_labels)
        for spread in ways:
            for collate in (models.with_labels, models.flattened):
                model = spread(varattn.autopack(agreement.eager(kind)))
                agreement.assert_agree(
                    train(model, collate, slice(2 * rank, 2 * rank + 2), 2), want
                )
