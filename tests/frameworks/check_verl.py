from unittest import mock

import pytest
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils import ulysses

from tests.models import assert_close, examples, flattened, one_by_one, pair
from varattn import ops

ROWS = examples([9, 20, 4])


def as_verl_calls(model):
    """With `use_remove_padding`, verl passes one row, its position ids and no mask."""
    batch = flattened(ROWS)
    return model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits[0]


def test_a_model_with_verls_patches_keeps_documents_apart():
    eager, ours = pair("qwen2")
    want = one_by_one(eager, ROWS)
    apply_monkey_patch(ours, use_remove_padding=True)
    with mock.patch.object(ops, "attend", wraps=ops.attend) as spy:
        assert_close(as_verl_calls(ours), want)
    assert [x.args[0].cu_q.tolist() for x in spy.call_args_list] == [[0, 9, 29, 33]] * 2


def test_its_ulysses_is_refused(group_of_two):
    _, ours = pair("qwen2")
    apply_monkey_patch(ours, ulysses_sp_size=2)
    ulysses.set_ulysses_sequence_parallel_group(group_of_two)
    with pytest.raises(NotImplementedError, match="verl's ulysses_sequence_parallel_size"):
        as_verl_calls(ours)
    ulysses.set_ulysses_sequence_parallel_group(None)
    assert as_verl_calls(ours).isfinite().all()
