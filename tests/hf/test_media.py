"""`autopack` with images and sound, and for encoders with decoders."""

import peft
import pytest
import torch

import varattn
from tests.hf.agreement import assert_agree, autopacked, eager, flops, step, with_gradients
from tests.models import examples
from tools.model_matrix import checks, tiny
from tools.model_matrix.media import batch_of
from varattn.hf.autopack.cache import ARGUMENT
from varattn.hf.forward.batch import cache_in

pytestmark = pytest.mark.filterwarnings("error:varattn")

PROMPT, *ENDS = [[x + 4 for x in row] for row in examples([18, 3, 9, 5, 2])]
TEXTS = [PROMPT + ENDS[0], PROMPT + ENDS[1], PROMPT + ENDS[2], ENDS[3]]
KINDS = ["smolvlm", "llava", "qwen2_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llama4"]


def labelled(model, pictures, side="right"):
    batch = batch_of(model, TEXTS, pictures, side)
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    ids, mask = batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"]
    return batch | {"labels": ids.masked_fill((mask.cumsum(1) * mask < 2) | (ids >= 120), -100)}


def tokens_computed(model, batch):
    varattn.stats(model, reset=True)
    model(**batch)
    return varattn.stats(model).tokens


class TestImages:
    @pytest.mark.parametrize("kind", KINDS)
    def test_only_equal_pictures_are_shared(self, kind):
        theirs = eager(kind, tiny.IMAGE_TEXT)
        ours, same = autopacked(theirs), labelled(theirs, [0, 0, 1, 2])
        for batch in (same, labelled(theirs, [0, 0, 1, 2], "left")):
            assert_agree(step(ours, batch), step(theirs, batch))
        real, shared = int(same["attention_mask"].sum()), same["input_ids"].shape[1] - len(ENDS[1])
        assert tokens_computed(ours, same) == real - shared
        assert tokens_computed(ours, labelled(theirs, [0, 3, 1, 2])) == real

    def test_images_that_it_cannot_place_run_padded(self):
        theirs = eager("mllama", tiny.IMAGE_TEXT)
        batch = labelled(theirs, [0, 0, 1, 2])
        with pytest.warns(
            varattn.PerformanceWarning, match="how to pack the input cross_attention_states"
        ):
            assert_agree(step(autopacked(theirs), batch), step(theirs, batch))

    def test_sound(self):
        theirs = eager("qwen2_audio", tiny.AUDIO_TEXT)
        ours, batch = autopacked(theirs), labelled(theirs, [0, 0, 1, 2])
        assert_agree(step(ours, batch), step(theirs, batch))
        assert tokens_computed(ours, batch) < batch["attention_mask"].sum()

    @pytest.mark.parametrize("kind", ["qwen2_audio", "vibevoice"])
    def test_a_batch_with_no_sound(self, kind):
        assert checks.check_type(kind, tiny.AUDIO_TEXT).verdicts["text, autopack"] == checks.OK

    def test_a_projector_that_starts_at_zero_gets_each_pictures_gradient(self):
        theirs = eager("llava", tiny.IMAGE_TEXT)
        theirs.model.multi_modal_projector.linear_2.weight.data.zero_()
        batch = labelled(theirs, [0, 3, 1, 2])
        assert_agree(step(autopacked(theirs), batch), step(theirs, batch))

    def test_each_row_gets_the_gradient_of_its_own_pixels(self):
        theirs = eager("llava", tiny.IMAGE_TEXT)
        batch = labelled(theirs, [0, 0, 1, 2])
        pixels = batch["pixel_values"].requires_grad_()
        models = autopacked(theirs), theirs
        assert_agree(*(torch.autograd.grad(model(**batch).loss, pixels) for model in models))

    def test_pictures_with_the_same_patches_in_another_order(self):
        theirs = eager("fuyu", tiny.IMAGE_TEXT).requires_grad_(False)
        batch = batch_of(theirs, [TEXTS[0]] * 2, [0, 0])
        patches = batch["pixel_values"].view(2, 4, -1)
        patches[:] = patches[0, torch.tensor([[0, 1, 1, 0], [1, 0, 0, 1]])]
        assert_agree(*([x(**batch).logits] for x in (autopacked(theirs), theirs)))

    def test_lora_with_checkpointing(self):
        settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        theirs = peft.get_peft_model(eager("qwen3_5", tiny.IMAGE_TEXT), settings).train()
        ours, batch = autopacked(theirs), labelled(theirs, [0, 0, 1, 2])
        ours.gradient_checkpointing_enable()
        assert_agree(step(ours, batch), step(theirs, batch))
        assert varattn.stats(ours).tokens < batch["attention_mask"].sum()


class TestEncodersWithDecoders:
    @pytest.mark.parametrize("kind", ["bart", "t5", "whisper", "encoder-decoder"])
    @pytest.mark.parametrize("checkpoints", [None, False, True])
    def test_loss_and_gradients(self, kind, checkpoints):
        theirs = eager(kind, tiny.SEQ2SEQ)
        ours, batch = autopacked(theirs), labelled(theirs, [0, 1, 2, 3])
        if checkpoints is not None:
            ours.gradient_checkpointing_enable({"use_reentrant": checkpoints})
            for layer in ours.modules():  # with no dropout
                layer.training = hasattr(layer, "gradient_checkpointing") and not hasattr(
                    layer, "dropout"
                )
        assert_agree(step(ours, batch), step(theirs, batch))
        source = batch["attention_mask"].sum() if "input_ids" in batch else 0
        assert varattn.stats(ours).tokens == source + batch["decoder_attention_mask"].sum()

    @pytest.mark.parametrize("kind", ["bart", "t5", "whisper"])
    def test_targets_that_come_only_as_labels(self, kind):
        theirs = eager(kind, tiny.SEQ2SEQ, decoder_start_token_id=0)
        ours, batch = autopacked(theirs), batch_of(theirs, TEXTS, [0, 1, 2, 3])
        ids = batch.pop("decoder_input_ids")
        batch["labels"] = ids.masked_fill(batch.pop("decoder_attention_mask") == 0, -100)
        assert_agree(step(ours, batch), step(theirs, batch))
        assert flops(lambda: ours(**batch)) < 0.97 * flops(lambda: theirs(**batch))

    @pytest.mark.parametrize("how", [{}, {"use_cache": True}])
    @torch.no_grad()
    def test_a_step_from_the_cache(self, how):
        def after(model):
            cache = cache_in(model(**batch, **how))
            mask = torch.nn.functional.pad(batch["decoder_attention_mask"], (0, 1), value=1)
            ids = batch["decoder_input_ids"][:, :1]
            more = {"decoder_input_ids": ids, "decoder_attention_mask": mask, ARGUMENT: cache}
            return [model(**batch | more).logits]

        theirs = eager("t5", tiny.SEQ2SEQ)
        batch = batch_of(theirs, TEXTS, [0, 1, 2, 3])
        assert_agree(after(autopacked(theirs)), after(theirs))

    @pytest.mark.parametrize("kind", ["bart", "t5"])
    def test_a_source_that_is_all_pads(self, kind):
        theirs = eager(kind, tiny.SEQ2SEQ)
        batch = labelled(theirs, [0, 1, 2, 3])
        batch["attention_mask"][1] = 0
        assert_agree(step(autopacked(theirs), batch), step(theirs, batch))

    def test_the_encoder_by_itself(self):
        theirs = eager("t5", tiny.SEQ2SEQ)
        ours, batch = autopacked(theirs), batch_of(theirs, TEXTS, [0, 1, 2, 3])
        ids, mask = batch["input_ids"], batch["attention_mask"]
        states = (x.encoder(ids, mask).last_hidden_state[mask.bool()] for x in (ours, theirs))
        losses = (x.sin().sum() for x in states)
        assert_agree(*map(with_gradients, (ours, theirs), losses))
        assert varattn.stats(ours).tokens == mask.sum()
