"""`balance` on two and three gloo processes, under DDP and FSDP2."""

import contextlib
import os
import warnings
from functools import partial
from unittest import mock

import accelerate
import datasets
import pytest
import torch
import transformers
from torch import distributed

import varattn
from tests import ranks
from tests.training import runs
from varattn.training import backward


@pytest.mark.parametrize("processes", [2, 3])
def test_on_several_processes(processes):
    ranks.assert_passes(__name__, processes)


def sharding_accelerator(**how):
    """accelerate turns FSDP on only where there is a GPU."""
    accelerator = accelerate.Accelerator(**how)
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    return accelerator


@contextlib.contextmanager
def launched(sharded=False):
    """As under torchrun. Yields a list that gets this rank's passes in each step."""
    rank, size = str(distributed.get_rank()), str(distributed.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    kind, steps, run = sharding_accelerator if sharded else accelerate.Accelerator, [], backward.run
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("transformers.trainer.Accelerator", kind),
        mock.patch.object(backward, "run", lambda *x: steps.append(x[2]) or run(*x)),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", varattn.PerformanceWarning)
        yield steps


def of_everyone(own):
    everyone = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, own)
    return everyone


def check_whole_and_with_lora():
    for sharded in (False, True):
        for build in (runs.plain, partial(runs.flattened, lora=True), partial(runs.sft, lora=True)):
            with launched(sharded):
                trainer = runs.assert_unchanged(build)
            assert isinstance(trainer.model, distributed.fsdp.FSDPModule) == sharded
            assert trainer.accelerator.num_processes == distributed.get_world_size()


def check_dpo_and_grpo():
    for sharded in (False, True):
        for build in (runs.dpo, partial(runs.grpo, lora=True)):
            with launched(sharded):
                runs.assert_unchanged(partial(build, max_steps=5))


def check_losses_that_are_means_on_each_rank():
    apart = {"average_tokens_across_devices": False}
    for build in (partial(runs.plain, **apart), partial(runs.sft, **apart), runs.masked):
        with launched():
            runs.assert_unchanged(partial(build, max_steps=5))


def check_a_last_step_with_fewer_examples_than_ranks():
    size = distributed.get_world_size()
    for sharded in (False, True):  # Trainer fills it with examples from the epoch's start
        with launched(sharded):
            runs.assert_unchanged(partial(runs.plain, data=runs.rows(6 * size + 1), max_steps=4))


def check_ranks_with_other_numbers_of_micro_batches():
    data, how = runs.rows(8 * distributed.get_world_size() + 1), {"even_batches": False}
    with launched():
        runs.assert_unchanged(partial(runs.plain, data=data, max_steps=2, accelerator_config=how))


def check_a_rank_with_nothing_to_do():
    """One example fills a pass, and GRPO's rows cannot move."""
    for sharded in (False, True):
        with launched(sharded) as steps:
            runs.assert_unchanged(partial(runs.grpo, max_steps=4, beta=0), max_tokens=45)
        assert any(of_everyone(any(x.is_idle for passes in steps for x in passes)))


def check_a_streamed_data_set():
    for dispatches in (False, True):
        with launched():
            runs.assert_unchanged(partial(runs.streamed, dispatches, max_steps=5))


def check_a_resumed_run():
    how = {"save_strategy": "steps", "save_steps": 3, "max_steps": 6}
    with launched():
        want = runs.outcome(runs.plain(**how))
        distributed.barrier()
        ours = varattn.balance(runs.plain(max_steps=6))
        got = runs.outcome(ours, resume_from_checkpoint=f"{runs.FOLDER.name}/checkpoint-3")
    runs.assert_same(got, want)


def check_the_ranks_do_equal_work():
    how = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_steps": 5}
    with launched() as steps:
        runs.outcome(varattn.balance(runs.plain(data=runs.rows(240), **how)))
    own = [[int(x.batch["attention_mask"].sum()) for x in passes] for passes in steps]
    work = torch.tensor(of_everyone([x for passes in own for x in passes])).float()
    assert work.amax(0).sum() <= 1.05 * work.mean(0).sum()  # in each pass, as FSDP waits


def check_a_bad_batch_on_one_rank_raises_on_all():
    collate = transformers.DataCollatorForSeq2Seq(runs.tokenizer())
    odd = {"weights": torch.ones(7)} if distributed.get_rank() == 1 else {}
    with launched(), pytest.raises(NotImplementedError, match="the batch's weights"):
        varattn.balance(runs.plain(collator=lambda rows: {**collate(rows), **odd})).train()
    uneven = {"accelerator_config": {"even_batches": False}}
    count = 6 * distributed.get_world_size() + 1
    with launched(), pytest.raises(NotImplementedError, match="even_batches"):
        varattn.balance(runs.plain(data=runs.rows(count), **uneven))
