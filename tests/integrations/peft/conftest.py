import pytest

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig


@pytest.fixture(scope="session")
def base_folder(float_folder, tmp_path_factory):
    """A tiny 4-bit Llama with a tied head."""
    model = INCModelForCausalLM.from_pretrained(float_folder, quantization_config=INCWeightQuantizationConfig())
    model.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def base(base_folder):
    return INCModelForCausalLM.from_pretrained(base_folder)
