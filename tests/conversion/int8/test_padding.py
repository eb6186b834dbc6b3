"""Padding holds a token with a huge embedding here, so it would show in any range that it entered."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from optimum.intel.neural_compressor import PostTrainingQuantConfig
from optimum.intel.neural_compressor.conversion.int8.padding import Padding
from optimum.intel.neural_compressor.conversion.pipeline import convert
from tests.conversion.int8.kinds import input_scales, noise, wav2vec2
from tests.tiny import tiny_model, token_ids

IDS = token_ids(2, 6).clamp(min=4)
SPIKE = 3
pytestmark = pytest.mark.usefixtures("all_static")


def scales(model, **inputs):
    model.get_input_embeddings().weight.data[SPIKE, 0] = 1000
    spec = PostTrainingQuantConfig(recipes={"smooth_quant": False}).resolve()
    convert(model, spec, lambda model: model(**inputs))
    return torch.tensor([found.scale or 0 for found in input_scales(model).values()])


def padded(ids, length, prefix="", value=SPIKE):
    return {
        f"{prefix}input_ids": F.pad(ids, (0, length), value=value),
        f"{prefix}attention_mask": F.pad(torch.ones_like(ids), (0, length)),
    }


@pytest.mark.parametrize(("model_type", "auto_class"), [("bert", AutoModel), ("opt", AutoModelForCausalLM)])
def test_masked_tokens_change_no_range(model_type, auto_class):
    plain, masked = (scales(tiny_model(model_type, auto_class), **padded(IDS, length)) for length in (0, 4))
    torch.testing.assert_close(masked, plain, rtol=1e-3, atol=0)
    unmasked = scales(tiny_model(model_type, auto_class), input_ids=padded(IDS, 4)["input_ids"])
    assert not torch.allclose(unmasked, plain, rtol=0.1)


def test_encoder_and_decoder_each_have_their_own_mask():
    # Both end up nine long, so that a shape can't tell them apart.
    plain, masked = (
        scales(tiny_model("t5", AutoModelForSeq2SeqLM), **padded(IDS, one), **padded(IDS[:, :2], other, "decoder_"))
        for one, other in ((0, 0), (3, 7))
    )
    torch.testing.assert_close(masked, plain, rtol=1e-3, atol=0)


@torch.no_grad()
def real_rows(model, name, run):
    padding, counts = Padding(), []
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: counts.append(len(padding.real_rows(args[0]))))
    with padding.following(model):
        run(model)
    return counts


def test_ignored_labels_are_padding():
    model = tiny_model("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    labels = torch.tensor([[5, 6, 7], [5, -100, -100]])
    layer = "decoder.block.0.layer.0.SelfAttention.q"
    assert real_rows(model, layer, lambda model: model(input_ids=IDS, labels=labels)) == [4]


def test_texts_that_generate_has_finished_are_padding():
    model = tiny_model("llama")
    end = int(model(IDS).logits[0, -1].argmax())

    def write(model):
        model.generate(**padded(IDS, 0), max_new_tokens=3, eos_token_id=end)

    assert real_rows(model, "model.layers.0.mlp.up_proj", write) == [12, 2, 1]


def test_a_mask_over_samples_of_sound_reaches_the_frames():
    mask = torch.arange(2000) < torch.tensor([[2000], [1000]])
    for layer in ("wav2vec2.feature_projection.projection", "wav2vec2.encoder.layers.0.attention.q_proj"):
        [rows] = real_rows(wav2vec2(), layer, lambda model: model(noise(2, 2000), attention_mask=mask.long()))
        assert 148 <= rows <= 149  # Of 2 * 99.
