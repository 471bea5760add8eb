"""DDP and FSDP2 in two real processes, against one."""

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import varattn
from tests import models, ranks

batches = [models.examples([9, 20, 3, 12], seed) for seed in range(3)]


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
