import pytest

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig


@pytest.fixture(scope="session")
def folder(float_folder, tmp_path_factory):
    """Transformers alone refuses its 4-bit embedding, so whatever opens it does so on our kernels."""
    config = INCWeightQuantizationConfig(embedding_bits=4)
    model = INCModelForCausalLM.from_pretrained(float_folder, quantization_config=config)
    model.save_pretrained(folder := tmp_path_factory.mktemp("small"))
    return folder


@pytest.fixture
def model(folder):
    return INCModelForCausalLM.from_pretrained(folder)
