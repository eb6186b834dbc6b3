import pytest
import torch
import transformers
from datasets import Dataset

from optimum.intel.neural_compressor import (
    GPTQConfig,
    INCModelForCausalLM,
    INCQuantizer,
    INCWeightQuantizationConfig,
    RtnConfig,
    convert_to_quantized_model,
    save_low_bit,
)
from tests.tiny import logits_of, tiny_model, tiny_tokenizer, token_ids

load = INCModelForCausalLM.from_pretrained


def test_the_quantizer_calibrates_on_a_file_and_leaves_the_float_model_alone(float_folder, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("The river rose, and the town moved uphill. " * 9)
    model, config = tiny_model("llama"), GPTQConfig(tokenizer=str(float_folder), dataset=str(notes))
    INCQuantizer.from_pretrained(model).quantize(quantization_config=config, save_directory=tmp_path / "out")
    assert "tokens of the dataset" in str(load(tmp_path / "out").quantization_report)
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert torch.equal(logits_of(model), logits_of(tiny_model("llama")))
    assert not hasattr(model.config, "quantization_config") and config.dataset == str(notes)


def test_one_quantizer_serves_several_configs(tmp_path):
    quantizer = INCQuantizer.from_pretrained(tiny_model("mixtral"))
    for bits in (4, 8):
        quantizer.quantize(RtnConfig(bits=bits), tmp_path)
        assert load(tmp_path).quantization_config.bits == bits
        assert torch.equal(logits_of(load(tmp_path)), logits_of(quantizer._quantized_model))


def test_a_calibration_dataset_seed_and_batch_size_reach_the_config(tmp_path):
    dataset = Dataset.from_dict({"input_ids": token_ids().tolist(), "label": [0, 1]})
    INCQuantizer(tiny_model("llama"), seed=7).quantize(GPTQConfig(), tmp_path, dataset, batch_size=2, weight_only=True)
    model = load(tmp_path)
    assert model.quantization_report.calibration_tokens == 48
    assert (model.quantization_config.seed, model.quantization_config.batch_size) == (7, 2)


@pytest.mark.parametrize(
    "option",
    [{"data_collator": list}, {"file_name": "a.bin"}, {"remove_unused_columns": False}, {"calibration_dataset": ["a"]}],
    ids=lambda option: next(iter(option)),
)
def test_an_argument_that_would_have_no_effect_is_refused(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        INCQuantizer(tiny_model("llama")).quantize(GPTQConfig(dataset=["b"]), tmp_path, **option)


def test_a_bad_output_is_refused_before_the_dataset_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        INCQuantizer(tiny_model("llama")).quantize(GPTQConfig(dataset=iter(pytest.fail, None)), tmp_path / "file")


def test_converting_works_in_place_and_save_low_bit_saves(tmp_path):
    model = tiny_model("llama")
    assert convert_to_quantized_model(model, RtnConfig(tokenizer=tiny_tokenizer()), device="cpu") is model
    save_low_bit(model, tmp_path)
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model)) and (tmp_path / "tokenizer.json").exists()


def test_wrong_models_configs_and_devices_are_refused(quantized):
    config = INCWeightQuantizationConfig()
    with pytest.raises(TypeError, match="not str"):
        INCQuantizer.from_pretrained("gpt2")
    with pytest.raises(ValueError, match="already quantized"):
        convert_to_quantized_model(quantized(), config)
    with pytest.raises(ValueError, match="on the device meta"):
        convert_to_quantized_model(tiny_model("llama").to("meta"), config)
    with pytest.raises(ValueError, match="device='xpu:99'"):
        convert_to_quantized_model(tiny_model("llama"), config, device="xpu:99")
    with pytest.raises(TypeError, match=r"transformers\..*GPTQConfig is not supported"):
        convert_to_quantized_model(tiny_model("llama"), transformers.GPTQConfig(bits=4))


@pytest.mark.parametrize("door", ["quantizer", "in place", "loading", "auto class"])
def test_a_config_is_resolved_once_and_left_as_it_was(door, float_folder, tmp_path, monkeypatch):
    config, resolve, calls = INCWeightQuantizationConfig(quant_method="hqq"), INCWeightQuantizationConfig.resolve, []
    before = dict(vars(config))
    monkeypatch.setattr(INCWeightQuantizationConfig, "resolve", lambda self: calls.append(self) or resolve(self))
    {
        "quantizer": lambda: INCQuantizer(tiny_model("llama")).quantize(config, tmp_path / "out"),
        "in place": lambda: convert_to_quantized_model(tiny_model("llama"), config),
        "loading": lambda: load(float_folder, quantization_config=config),
        "auto class": lambda: transformers.AutoModel.from_pretrained(float_folder, quantization_config=config),
    }[door]()
    assert len(calls) == 1 and vars(config) == before
