"""LoRA on a GPU."""

from functools import partial

import pytest
import torch
from peft import PeftModel

from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.integrations.peft.lora import adapted, packed_bits
from tests.tiny import logits_of, relative_error, token_ids

load = partial(INCModelForCausalLM.from_pretrained, use_kernels=False)  # The Hub has none for a simulated device.


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_trains_saves_loads_and_merges_there(gpu, quantized, tmp_path, general_path):
    quantized(sizes={"tie_word_embeddings": True}, compute_dtype="fp32").save_pretrained(tmp_path / "base")
    ids = token_ids().to(gpu)
    base = load(tmp_path / "base", device_map=gpu)
    before = logits_of(base, ids).cpu()
    model = adapted(base, 0, target_modules=["v_proj", "embed_tokens"], modules_to_save=["down_proj"]).train()
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.2)
    losses = []
    for _ in range(2):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[1] < losses[0]

    expected = logits_of(model.eval(), ids).cpu()
    model.save_pretrained(folder := tmp_path / "adapter")
    on_base = PeftModel.from_pretrained(load(tmp_path / "base", device_map=gpu), folder, torch_device="cpu")
    for loaded in (on_base, load(folder, device_map=gpu)):
        assert relative_error(logits_of(loaded, ids).cpu(), expected) < 1e-4

    (merged := model.merge_and_unload()).save_pretrained(tmp_path / "merged")
    assert {parameter.device for parameter in merged.parameters()} == {gpu}
    assert packed_bits(merged).keys() == packed_bits(load(tmp_path / "base")).keys()
    for logits in (logits_of(merged, ids).cpu(), logits_of(load(tmp_path / "merged"))):
        assert relative_error(logits - before, expected - before) < 0.25
