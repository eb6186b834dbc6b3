"""These download GPT-2 and SmolLM2-135M."""

import json
from pathlib import Path

import pytest
import torch

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig
from optimum.intel.neural_compressor.data.tokenizer import require_tokenizer
from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence
from tests.tiny import logits_of

pytestmark = pytest.mark.slow

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The river rises in the hills north of the town, and flows south for forty miles before it reaches the sea. "
    "In the spring the snow melts, and the water often floods the fields on both of its banks. "
    "For that reason most of the houses were built on higher ground, near the old church."
)


# With plain rounding, the outliers that reach GPT-2's head would make the first case 0.08.
@pytest.mark.parametrize(("embedding_bits", "most_kl", "most_bytes"), [(8, 0.005, 135e6), (16, 0.005, 250e6)])
def test_gpt2_stays_close_to_float_at_8_bits(embedding_bits, most_kl, most_bytes, tmp_path, notices):
    config = INCWeightQuantizationConfig(bits=8, group_size=128, embedding_bits=embedding_bits)
    model = INCModelForCausalLM.from_pretrained(GPT2, quantization_config=config)
    model.save_pretrained(tmp_path)
    loaded = INCModelForCausalLM.from_pretrained(tmp_path)
    ids = require_tokenizer(tmp_path)(TEXT, return_tensors="pt").input_ids
    assert torch.equal(logits_of(loaded, ids), logits_of(model, ids))
    assert measure_divergence(loaded, INCModelForCausalLM.from_pretrained(GPT2), list(ids)).kl < most_kl
    assert (tmp_path / "model.safetensors").stat().st_size < most_bytes
    assert not notices()


def test_smollm2_answers_a_question_at_4_bits(inc, monkeypatch):
    monkeypatch.setattr("optimum.intel.neural_compressor.evaluation.quick_check.LENGTH", 8)
    result = inc("quantize", "-m", SMOL, "-o", "smol", "--method", "rtn", "--group-size", 32)
    assert "4 bits, groups of 32" in result.out
    assert (
        "Paris"
        in inc("generate", "-m", "smol", "--prompt", "What is the capital of France?", "--max-new-tokens", 16).out
    )
    Path("text.txt").write_text(TEXT)
    assert (
        json.loads(inc("evaluate", "-m", "smol", "--reference", SMOL, "--dataset", "text.txt", "--json").out)["kl"]
        < 0.4
    )
