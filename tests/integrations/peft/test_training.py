import pytest
import torch
from peft import PrefixTuningConfig, get_peft_model, prepare_model_for_kbit_training
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer

from optimum.intel.neural_compressor import DistillationConfig, INCModelForCausalLM, INCTrainer
from optimum.intel.neural_compressor.kernels import native
from tests.integrations.peft.lora import adapted, lora, packed_bits
from tests.tiny import logits_of, relative_error, tiny_model, token_ids, with_weights_of
from tests.training.runs import batch_of, make_trainer, texts, trained


def gradients(model):
    model.train()(input_ids=token_ids(), labels=token_ids()).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_gradients_are_those_of_the_float_model_with_the_same_weights(options, quantized, monkeypatch):
    monkeypatch.setattr(native, "GRADIENT_SLICE", 1000)
    model = quantized(compute_dtype="fp32")
    expected = gradients(adapted(with_weights_of(model, tiny_model("llama")), **options))
    assert relative_error(gradients(adapted(model, **options)), expected) < 1e-4


def test_a_step_never_holds_the_head_in_float(quantized, monkeypatch):
    monkeypatch.setattr(native, "GRADIENT_SLICE", 1 << 14)
    model, sizes = adapted(quantized("llama", {"vocab_size": 8192})), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if type(result) is torch.Tensor and result.is_floating_point() else 0)
            return result

    with Watch():
        gradients(model)
    assert 0 < max(sizes) < 8192 * 64


@pytest.mark.parametrize("trainer_class", [Trainer, INCTrainer])
def test_a_trainer_learns_with_checkpointing_and_the_merge_is_native(trainer_class, base, tmp_path, notices):
    model = get_peft_model(base, lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"]))
    args = {"gradient_checkpointing": True, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(tmp_path, model, texts(4), args, trainer_class)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert trainer.evaluate()["eval_loss"] < before - 0.5
    trainer.save_model()
    assert relative_error(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), logits_of(model)) < 1e-5
    after = model(**batch_of(texts(4))).loss.item()
    merged, said = model.train().merge_and_unload(), len(notices())
    with torch.no_grad():
        assert float(merged(**batch_of(texts(4))).loss) == pytest.approx(after, rel=0.02)
    merged.generate(token_ids(1, 4), max_new_tokens=3)
    assert notices()[said:] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_preparing_for_kbit_training_turns_checkpointing_on_and_keeps_the_weights_packed(dtype, base_folder):
    models = [INCModelForCausalLM.from_pretrained(base_folder, dtype=dtype) for _ in range(2)]
    prepared = prepare_model_for_kbit_training(models[0])
    assert prepared.is_gradient_checkpointing and packed_bits(prepared) == packed_bits(models[1])
    assert relative_error(gradients(adapted(prepared)), gradients(adapted(models[1]))) < 1e-5
    assert logits_of(adapted(models[1]).merge_and_unload()).dtype == dtype


def test_an_adapter_added_by_transformers_trains_and_is_saved_alone(base, tmp_path):
    before = logits_of(base)
    base.add_adapter(lora())
    trained(tmp_path, base, texts(4), {"learning_rate": 1e-2}).save_model()
    assert not (tmp_path / "model.safetensors").exists()
    assert relative_error(expected := logits_of(base.eval()), before) > 0.1
    assert relative_error(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), expected) < 1e-5
    base.disable_adapters()
    assert relative_error(logits_of(base), before) < 0.03


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_a_start_that_changes_the_base_weights_is_refused(start, base, base_folder):
    with pytest.raises(ValueError, match=f"init_lora_weights='{start}'"):
        get_peft_model(base, lora(init_lora_weights=start))
    untouched = INCModelForCausalLM.from_pretrained(base_folder)
    assert torch.equal(logits_of(adapted(base)), logits_of(adapted(untouched)))


def test_an_adapter_on_fused_experts_is_refused(quantized):
    with pytest.raises(ValueError, match=r"target_parameters.*fused experts"):
        adapted(quantized("mixtral"), target_modules=[], target_parameters=["experts.down_proj"])


def test_a_learnt_prefix_gets_gradients_in_eval_mode_too(base):
    model = get_peft_model(base, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    model(input_ids=token_ids(), labels=token_ids()).loss.backward()
    assert all(parameter.grad.any() for parameter in model.prompt_encoder.parameters())


def test_compressing_further_while_training_adapters_is_refused(base, tmp_path):
    with pytest.raises(ValueError, match=r"distillation_config.*quantized already"):
        trained(tmp_path, adapted(base), texts(4), distillation_config=DistillationConfig(tiny_model("llama")))
