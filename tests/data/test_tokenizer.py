import pytest

from optimum.intel.neural_compressor.data.tokenizer import context_length, find_tokenizer, require_tokenizer
from tests.tiny import tiny_model


def test_the_tokenizer_beside_a_model_is_found(float_folder):
    assert len(find_tokenizer(float_folder)) == 259


def test_no_tokenizer_is_made_up_for_a_folder_without_one(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    assert find_tokenizer(tmp_path) is None
    with pytest.raises(ValueError, match="no tokenizer files"):
        require_tokenizer(tmp_path)


@pytest.mark.parametrize("source", ["", "/no/such/folder", "./gone", "gone/for/good"])
def test_a_model_from_nowhere_has_no_tokenizer(source):
    assert find_tokenizer(source) is None


@pytest.mark.parametrize(("model_type", "length"), [("gpt2", 128), ("llama", 128), ("mamba", None)])
def test_the_context_is_found_under_any_name(model_type, length):
    assert context_length(tiny_model(model_type)) == length
