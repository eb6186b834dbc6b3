"""Models and inputs of seeded sizes. `make sanitize` tries many more."""

import random

import pytest
import torch
from transformers import AutoModel

from optimum.intel.neural_compressor import INCWeightQuantizationConfig, PostTrainingQuantConfig
from optimum.intel.neural_compressor.integrations.hf_quantizer import quantize_in_place
from optimum.intel.neural_compressor.kernels import library
from optimum.intel.neural_compressor.runtime.scope import SWITCH
from optimum.intel.neural_compressor.weight import BITS
from tests.isas import VECTOR_ISAS, using_isa, using_threads
from tests.tiny import relative_error, tiny_model, token_ids


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(60 if metafunc.config.pluginmanager.has_plugin("tests.sanitize") else 3))


@pytest.fixture
def choose(seed):
    choose = random.Random(seed)
    isas = [isa for isa in VECTOR_ISAS if isa in library.load().supported_isas] or VECTOR_ISAS
    with using_isa(isas[seed % len(isas)]), using_threads(choose.choice([1, 2, 3])):
        yield choose


def any_options(choose):
    return {
        "bits": choose.choice(BITS),
        "group_size": choose.choice([8, 16, 32, 128, -1]),
        "sym": choose.random() < 0.5,
        "compute_dtype": choose.choice(["fp32", "int8"]),
    }


def padded_batch(choose):
    tokens = choose.choice([2, 3, 7, 16, 17, 33, 65])
    lengths = torch.tensor([tokens, *(choose.randint(1, tokens) for _ in range(choose.choice([0, 1, 2, 6])))])
    return token_ids(len(lengths), tokens), torch.arange(tokens) < lengths[:, None]


def test_a_decoder_of_any_size_agrees_with_its_own_code(choose, native_model, on_both_paths):
    key_heads = choose.randint(1, 3)
    heads = key_heads * choose.choice([1, 2, 3, 5])
    model = native_model(
        model_type := choose.choice(["llama", "qwen3", "gemma2", "mistral"]),
        any_options(choose),
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=choose.choice([16, 48, 80, 256]),
        hidden_size=16 * heads * choose.choice([1, 2]),
        intermediate_size=choose.choice([24, 33, 100, 257]),
        sliding_window=None if model_type == "llama" else choose.choice([2, 9, 40]),
    )
    ids, mask = padded_batch(choose)
    mask = mask.flip(1)

    def prompt_and_step():
        prompt = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        cache = {name: value for name, value in prompt.items() if name != "logits"}
        return torch.cat([prompt.logits, model(ids[:, -1:], attention_mask=mask, **cache).logits], dim=1)[mask]

    assert relative_error(*on_both_paths(prompt_and_step)) < 0.05


def test_an_encoder_of_any_size_agrees_with_its_own_code(choose, monkeypatch, notices):
    heads = choose.randint(1, 3)
    sizes = {"hidden_size": heads * choose.choice([32, 48, 80]), "intermediate_size": choose.choice([33, 100, 257])}
    configs = [INCWeightQuantizationConfig(**any_options(choose)), PostTrainingQuantConfig(approach="dynamic")]
    model = quantize_in_place(tiny_model("bert", AutoModel, num_attention_heads=heads, **sizes), choose.choice(configs))
    ids, mask = padded_batch(choose)
    native = model(ids, mask)[0]
    assert notices() == []
    monkeypatch.setenv(SWITCH, "0")
    assert relative_error(native[mask], model(ids, mask)[0][mask]) < 0.05
