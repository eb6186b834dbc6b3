import pytest
import torch
from peft import AutoPeftModelForCausalLM

from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.integrations.peft.lora import adapted, packed_bits
from tests.tiny import VOCABULARY, logits_of, relative_error, tiny_tokenizer


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_leave_the_old_ones_exact_and_packed(is_tied, quantized, tmp_path):
    model = quantized("llama", {"tie_word_embeddings": is_tied})
    before, bits = logits_of(model), packed_bits(model)
    assert model.resize_token_embeddings(VOCABULARY + 5).num_embeddings == VOCABULARY + 5
    assert packed_bits(model) == bits and (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    model.save_pretrained(tmp_path)
    after = logits_of(INCModelForCausalLM.from_pretrained(tmp_path))
    assert after.shape[-1] == VOCABULARY + 5
    torch.testing.assert_close(after[..., :VOCABULARY], before)


def test_float_values_given_to_a_packed_weight_are_refused(base):
    with pytest.raises(RuntimeError, match="can't be changed in place"):
        base.lm_head.weight.data = torch.zeros(VOCABULARY, 64)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}], ids=str)
def test_an_adapter_brings_its_new_tokens_along(options, base, tmp_path):
    (tokenizer := tiny_tokenizer()).add_tokens(["<turn>"])
    tokenizer.save_pretrained(tmp_path)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (model := adapted(base, task_type="CAUSAL_LM", **options)).save_pretrained(tmp_path)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits_of(loaded)[..., -1], logits_of(model)[..., -1]) < 0.05
