import importlib

import pytest
import transformers

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig
from optimum.intel.neural_compressor.kernels.ipex import PACKAGE, IpexMatrix
from tests.tiny import logits_of, relative_error, tiny_tokenizer, token_ids

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def on_ipex(model):
    weights = [(name, weight) for name, weight in model.named_parameters() if hasattr(weight, "matrices")]
    return {name for name, weight in weights if all(isinstance(matrix, IpexMatrix) for matrix in weight.matrices)}


@pytest.mark.parametrize(("model_type", "layers"), [("llama", 15), ("gpt2", 8), ("qwen2", 15), ("mixtral", 13)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_folder_gives_our_kernels_logits_and_is_saved_again_unchanged(
    model_type, layers, symmetric, quantized, device, monkeypatch, tmp_path
):
    with monkeypatch.context() as usual:
        usual.delenv("OPTIMUM_INC_BACKEND")
        head = 8 if device.type == "cpu" else 4
        ours = quantized(model_type, bits=4, group_size=32, sym=symmetric, embedding_bits=head)
        ours.save_pretrained(tmp_path / "ours")
    model = INCModelForCausalLM.from_pretrained(tmp_path / "ours").to(device)
    assert len(on_ipex(model)) >= layers
    assert relative_error(logits_of(model, token_ids().to(device)).cpu(), logits_of(ours)) < 0.1
    model.save_pretrained(tmp_path / "again")
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "again"))
    assert first == second


def test_a_real_model_answers(device):
    config = INCWeightQuantizationConfig(bits=4, group_size=32)
    model = INCModelForCausalLM.from_pretrained(REAL_MODEL, quantization_config=config).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    assert len(on_ipex(model)) == 30 * 7
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=3, do_sample=False)[0])


def test_importing_ipex_leaves_transformers_as_it_was(device):
    """It tries to put in its own copies of some functions of Transformers 4."""
    importlib.import_module(PACKAGE)
    functions = transformers.PreTrainedTokenizerBase.pad, transformers.dynamic_module_utils.get_imports
    assert [function.__module__.partition(".")[0] for function in functions] == ["transformers"] * 2
    assert [sum(mask) for mask in tiny_tokenizer()(["a", "abc"], padding=True).attention_mask] == [1, 3]
