"""Random models of other architectures, with GPTQ's tensors under the names that Transformers saves."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from optimum.intel.neural_compressor import INCModelForCausalLM, INCModelForMaskedLM, INCModelForSeq2SeqLM
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.weight import Scheme, pack_bits
from tests.checkpoint.foreign.samples import EXACT, json_of, tensors_of
from tests.tiny import relative_error, tiny_model, token_ids

LOADERS = {
    AutoModelForCausalLM: INCModelForCausalLM,
    AutoModelForMaskedLM: INCModelForMaskedLM,
    AutoModelForSeq2SeqLM: INCModelForSeq2SeqLM,
}
IN_A_BLOCK = re.compile(r"\.\d+\.(?!.*(gate\.|router|relative_attention)).*\.weight$")


def write_gptq(model, folder):
    """Returns a float model of the same values."""
    model.save_pretrained(folder)
    with tensors_of(folder) as tensors:
        keys = [key for key, tensor in tensors.items() if tensor.dim() == 2 and IN_A_BLOCK.search(key)]
        weights = {key: round_to_nearest(tensors[key], Scheme(4, 32, False)) for key in keys}
        tensors |= {key: weight.dequantize() for key, weight in weights.items()}
    twin = type(model).from_pretrained(folder)
    twin = twin.to(torch.float64).float()  # No longer mapped from the file.
    with tensors_of(folder) as tensors, json_of(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": 32}
        for key, weight in weights.items():
            del tensors[key]
            parts = {"qweight": weight.words.T, "scales": weight.scales.T, "qzeros": pack_bits(weight.zero_points.T, 4)}
            tensors |= {key.removesuffix("weight") + name: part.contiguous() for name, part in parts.items()}
    return twin


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [("mixtral", AutoModelForCausalLM), ("bert", AutoModelForMaskedLM), ("t5", AutoModelForSeq2SeqLM)],
)
@torch.no_grad()
def test_renamed_experts_encoders_and_shared_tables_are_imported_and_saved(model_type, auto_class, tmp_path):
    twin, load = write_gptq(tiny_model(model_type, auto_class), tmp_path / "gptq"), LOADERS[auto_class].from_pretrained
    inputs = {"input_ids": token_ids()} | ({"decoder_input_ids": token_ids()} if twin.config.is_encoder_decoder else {})
    assert relative_error(load(tmp_path / "gptq", **EXACT)(**inputs).logits, twin(**inputs).logits) < 2e-3
    (model := load(tmp_path / "gptq")).save_pretrained(tmp_path / "ours")
    assert model.get_memory_footprint() < twin.get_memory_footprint() / 3
    assert torch.equal(load(tmp_path / "ours")(**inputs).logits, model(**inputs).logits)
