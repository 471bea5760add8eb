from unittest import mock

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
