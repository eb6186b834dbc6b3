import pytest

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig


@pytest.fixture
def model(float_folder):
    return INCModelForCausalLM.from_pretrained(float_folder, quantization_config=INCWeightQuantizationConfig())


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"
