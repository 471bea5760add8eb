"""A tiny model under eager attention, the same one on varattn, and whether their results agree."""

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

import varattn
from tools.model_matrix import tiny


def eager(kind, family=tiny.CAUSAL, **changes):
    return tiny.tiny_model(tiny.tiny_config(kind, family, **changes), "eager", family)


def autopacked(model, **how):
    return varattn.autopack(copy.deepcopy(model), **how)


def on_varattn(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("varattn")
    return model


def with_gradients(model, loss):
    """By `backward`, as reentrant checkpointing needs."""
    model.zero_grad()
    loss.backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return [loss.detach(), torch.cat(gradients)]


def step(model, batch):
    return with_gradients(model, model(**batch).loss)


def assert_agree(got, want):
    """Each tensor, to 2e-4 of its largest value."""
    for x, y in zip(got, want, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=2e-4 * float(y.detach().abs().max()))


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()
