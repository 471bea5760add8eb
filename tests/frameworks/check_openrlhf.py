from unittest import mock

import pytest
import torch

from tests.integrations.flash_on_a_cpu import allow_flash_attention_2

allow_flash_attention_2()


def test_the_actors_packed_log_probabilities_and_gradients(project):
    from openrlhf.models import Actor

    from tests.models import examples, padded
    from varattn import ops

    batch = padded(examples([9, 20, 4]))
    scored = batch["attention_mask"][:, 1:].bool()

    def results(**how):
        actor = Actor("HuggingFaceTB/SmolLM2-135M", param_dtype="bf16", **how).float()
        log_probs = actor(batch["input_ids"], scored, batch["attention_mask"])
        return log_probs, torch.autograd.grad(log_probs.mean(), list(actor.parameters()))

    with mock.patch.object(ops, "attend", wraps=ops.attend) as spy:
        got = results(packing_samples=True, attn_implementation="flash_attention_2")
    assert [x.args[0].cu_q.tolist() for x in spy.call_args_list] == [[0, 9, 29, 33]] * 2
    torch.testing.assert_close(got, results(attn_implementation="sdpa"), rtol=0, atol=2e-5)


def test_its_ring_attention_is_refused_under_our_name(group_of_two):
    from openrlhf.models.ring_attn_utils import set_ring_attn_group

    from tests.models import tiny

    set_ring_attn_group(group_of_two)
    with pytest.raises(NotImplementedError, match="OpenRLHF's ring_attn_size"):
        tiny("llama", "varattn")(torch.arange(6)[None])
    set_ring_attn_group(None)
