from transformers import Trainer

from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCModelForCausalLM,
    INCModelForSequenceClassification,
    QuantizationAwareTrainingConfig,
)
from tests.tiny import logits_of, relative_error
from tests.training.runs import classifier, make_trainer, teacher_like, trained

PUSHING = {"push_to_hub": True, "hub_model_id": "org/small", "hub_token": "hf_secret", "max_steps": 1}


def test_the_trainer_pushes_the_quantized_model_with_both_cards(hub, tmp_path):
    trainer = trained(tmp_path, args=PUSHING, quantization_config=QuantizationAwareTrainingConfig())
    trainer.push_to_hub()
    card = hub.text("org/small")
    assert "Training hyperparameters" in card and "8 bits" in card and "from_pretrained('org/small')" in card
    assert not any(b"hf_secret" in content for content in hub.files["org/small", "main"].values())
    loaded = INCModelForSequenceClassification.from_pretrained("org/small")
    assert loaded.is_quantized and relative_error(logits_of(loaded), logits_of(trainer.final_model())) < 1e-6


def test_a_float_students_card_keeps_the_users_text_and_names_no_local_teacher(hub, tmp_path):
    (teacher := teacher_like(classifier())).name_or_path = "/home/me/teacher"
    (tmp_path / "README.md").write_text("# Mine\n")
    trained(tmp_path, args=PUSHING, distillation_config=DistillationConfig(teacher)).save_model()
    card = hub.text("org/small")
    assert "# Mine\n" in card and "distillation:" in card and "/home/me" not in card


def test_transformers_own_trainer_pushes_a_quantized_model(hub, quantized, tmp_path):
    make_trainer(tmp_path, model := quantized(), args=PUSHING, trainer_class=Trainer).push_to_hub()
    assert relative_error(logits_of(INCModelForCausalLM.from_pretrained("org/small")), logits_of(model.eval())) < 1e-6
