import pytest

from optimum.intel.neural_compressor.weight import Scheme
from tests.tiny import logits_of, relative_error, tiny_model, with_weights_of


def scheme_of(model, name):
    weight = model.get_submodule(name).weight
    return weight.matrices[0].scheme if hasattr(weight, "matrices") else None


def test_overrides_go_by_name_or_pattern_and_later_ones_win(quantized, notices):
    overrides = {
        "down_proj": 6,
        "layers.1.*_proj": {"bits": 3, "sym": True},
        r"re:0\.self_attn\.o_": {"group_size": 16},
        "embed_tokens": 5,
    }
    model = quantized("llama", group_size=32, overrides=overrides)
    assert scheme_of(model, "model.layers.0.mlp.down_proj") == Scheme(6, 32, False)
    assert scheme_of(model, "model.layers.1.mlp.down_proj") == Scheme(3, 32, True)
    assert scheme_of(model, "model.layers.0.self_attn.o_proj") == Scheme(4, 16, False)
    assert scheme_of(model, "model.layers.0.mlp.up_proj") == Scheme(4, 32, False)
    assert scheme_of(model, "model.embed_tokens") == Scheme(5, 32, False)
    assert scheme_of(model, "lm_head") == Scheme(8, 32, True)
    expected = logits_of(with_weights_of(model, tiny_model("llama")))
    assert relative_error(logits_of(model), expected) < 0.04 and not notices()


def test_sixteen_bits_leave_a_layer_float_and_fewer_bring_one_back(quantized):
    model = quantized("llama", embedding_bits=16, overrides={"up_proj": 16, "lm_head": 4})
    assert not scheme_of(model, "model.layers.0.mlp.up_proj") and not scheme_of(model, "model.embed_tokens")
    assert scheme_of(model, "lm_head").bits == 4


@pytest.mark.parametrize(
    ("model_type", "pattern", "words"), [("llama", "proj", "no such layer"), ("jetmoe", "router", "stays float")]
)
def test_an_override_without_effect_is_refused(model_type, pattern, words, quantized):
    with pytest.raises(ValueError, match=words):
        quantized(model_type, overrides={pattern: 6})
