from verl.models.transformers.monkey_patch import apply_monkey_patch

from tests.models import assert_close, examples, flattened, one_by_one, pair


def test_a_model_with_verls_patches_keeps_documents_apart():
    """With `use_remove_padding`, verl passes one row, its position ids and no mask."""
    (eager, ours), rows = pair("qwen2"), examples([9, 20, 4])
    want, batch = one_by_one(eager, rows), flattened(rows)
    apply_monkey_patch(ours, use_remove_padding=True)
    got = ours(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    assert_close(got.logits[0], want)
