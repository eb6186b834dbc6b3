import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.damage import change_tensors, zero_the_tail
from tests.tiny import logits_of


@pytest.mark.parametrize("loader", [INCModelForCausalLM, AutoModelForCausalLM])
@pytest.mark.parametrize("size", ["1GB", "40KB"])
def test_weights_that_end_in_zeros_are_refused(loader, size, model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size=size)
    zero_the_tail(path := max(tmp_path.glob("*.safetensors")))
    with pytest.raises(ValueError, match=f"{path.name} does not match its checksum"):
        loader.from_pretrained(tmp_path)


def test_one_changed_code_is_seen(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match="does not match its checksum"):
        INCModelForCausalLM.from_pretrained(folder)


def test_shards_of_two_models_are_refused(quantized, tmp_path):
    first, second = quantized(), quantized(quant_method="hqq")
    for name, model in {"first": first, "second": second}.items():
        model.save_pretrained(tmp_path / name, max_shard_size="40KB")
    shutil.copy(max(tmp_path.glob("second/*.safetensors")), tmp_path / "first")
    with pytest.raises(ValueError, match="shards of different models"):
        INCModelForCausalLM.from_pretrained(tmp_path / "first")


def test_weights_that_another_tool_wrote_again_have_no_checksum_and_open(model, folder):
    change_tensors(folder, lambda tensors: None)
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(folder)), logits_of(model))
