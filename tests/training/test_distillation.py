import json

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import AutoModelForQuestionAnswering

from optimum.intel.neural_compressor import DistillationConfig, INCTrainer
from optimum.intel.neural_compressor import IntermediateLayersKnowledgeDistillationLossConfig as OnLayers
from optimum.intel.neural_compressor import KnowledgeDistillationLossConfig as OnLogits
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.runs import (
    NO_DROPOUT,
    batch_of,
    classifier,
    largest_difference,
    make_trainer,
    sentences,
    teacher_like,
    texts,
    trained,
)


def first_loss(folder, model, data, config, **options):
    """Of one batch that holds all of `data`."""
    args = {"max_steps": 1, "learning_rate": 0.0, "per_device_train_batch_size": len(data)}
    return make_trainer(folder, model, data, args, distillation_config=config, **options).train().training_loss


@pytest.mark.parametrize(
    ("kind", "formula"),
    [
        ("CE", lambda ours, theirs: F.cross_entropy(ours, theirs.softmax(-1))),
        ("KL", lambda ours, theirs: (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).mean()),
        ("MSE", F.mse_loss),
    ],
)
def test_the_loss_mixes_the_labels_and_the_softened_teacher(kind, formula, tmp_path):
    teacher, batch = teacher_like(classifier(), 0.2), batch_of(sentences())
    with torch.no_grad():
        ours, theirs = classifier()(**batch), teacher(**batch)
    expected = (ours.loss + 3 * 2**2 * formula(ours.logits / 2, theirs.logits / 2)) / 4
    config = DistillationConfig(teacher, OnLogits(2, ["CE", kind], [1, 3]))
    assert first_loss(tmp_path, classifier(), sentences(), config) == pytest.approx(float(expected), rel=1e-5)


def test_question_answering_sums_start_and_end_over_real_tokens(tmp_path):
    student, teacher = (tiny_model("bert", AutoModelForQuestionAnswering, **NO_DROPOUT) for _ in range(2))
    teacher_like(teacher)
    data = [{"input_ids": row["input_ids"], "attention_mask": row["attention_mask"]} for row in sentences(4)]
    expected = 0
    with torch.no_grad():
        for row in data:
            ours, theirs = (
                model(row["input_ids"][None, : row["attention_mask"].sum()]) for model in (student, teacher)
            )
            expected += sum(float(F.cross_entropy(ours[end], theirs[end].softmax(-1))) for end in range(2)) / 4
        stored = torch.stack(teacher(**batch_of(data)).to_tuple(), dim=1)
    criterion = OnLogits(loss_weights=[0, 1])
    assert first_loss(tmp_path, student, data, DistillationConfig(teacher, criterion)) == pytest.approx(expected)
    data = [row | {"teacher_logits": logits} for row, logits in zip(data, stored, strict=True)]
    assert first_loss(tmp_path, student, data, DistillationConfig(None, criterion)) == pytest.approx(expected)


def test_a_language_model_learns_only_where_there_is_a_next_token(tmp_path):
    student, teacher = tiny_model("llama"), teacher_like(tiny_model("llama"))
    with torch.no_grad():
        rows = [row["input_ids"][None, : row["attention_mask"].sum() - 1] for row in texts(4)]
        ours, theirs = (torch.cat([model(ids).logits[0] for ids in rows]) for model in (student, teacher))
    loss = first_loss(tmp_path, student, texts(4), DistillationConfig(teacher, OnLogits(1, ["CE", "MSE"], [0, 1])))
    assert loss == pytest.approx(float(F.mse_loss(ours, theirs)), rel=1e-5)


def test_a_column_of_logits_teaches_as_the_live_teacher_does(tmp_path):
    teacher = teacher_like(classifier(), 0.2)
    logits = teacher(**batch_of(sentences())).logits.detach()
    data = Dataset.from_dict(
        {name: values.tolist() for name, values in batch_of(sentences(teacher_logits=logits)).items()}
    )
    args = {"optim": "sgd", "learning_rate": 0.1}
    stored = trained(tmp_path, data=data, args=args, distillation_config=DistillationConfig())
    live = trained(tmp_path, args=args, distillation_config=DistillationConfig(teacher))
    alone = trained(tmp_path, args=args)
    assert largest_difference(stored.model, live.model) < 1e-5 < 1e-3 < largest_difference(alone.model, live.model)
    assert stored.evaluate()["eval_loss"] == pytest.approx(live.model(**batch_of(sentences())).loss.item(), rel=1e-4)
    live.save_model()
    facts = json.loads((tmp_path / "inc_config.json").read_text())
    assert facts["distillation"] == {"teacher_model_name_or_path": "", "temperature": 1.0}


def test_a_subclass_can_replace_the_teachers_part_of_the_loss(tmp_path):
    class Own(INCTrainer):
        def compute_distillation_loss(self, student_outputs, teacher_outputs):
            return 2 * super().compute_distillation_loss(student_outputs, teacher_outputs)

    config = DistillationConfig(teacher_like(classifier()), OnLogits(loss_weights=[0, 1]))
    doubled = first_loss(tmp_path, classifier(), sentences(), config, trainer_class=Own)
    assert doubled == pytest.approx(2 * first_loss(tmp_path, classifier(), sentences(), config))


def test_layers_are_compared_on_real_tokens(tmp_path):
    teacher, batch = teacher_like(classifier()), batch_of(sentences())
    with torch.no_grad():
        ours, theirs = (model(**batch, output_hidden_states=True) for model in (classifier(), teacher))
    real = batch["attention_mask"] == 1
    hidden = F.l1_loss(ours.hidden_states[1][real], theirs.hidden_states[2][real])
    expected = ours.loss + 2 * hidden + 3 * F.mse_loss(ours.logits, theirs.logits)
    mappings = [[("bert.encoder.layer.0", "0"), "bert.encoder.layer.1"], [("", "logits")]]
    config = DistillationConfig(teacher, OnLayers(mappings, ["L1", "MSE"], [2, 3], add_origin_loss=True))
    assert first_loss(tmp_path, classifier(), sentences(), config) == pytest.approx(float(expected), rel=1e-5)


def test_a_bridge_to_a_wider_teacher_is_trained_and_is_not_saved_with_the_model(tmp_path):
    student = classifier()
    student.bert.requires_grad_(False)  # So only the bridge can lower the loss.
    config = DistillationConfig(classifier(hidden_size=96), OnLayers(["bert.encoder.layer.1"]))
    args = {"max_steps": 8, "logging_steps": 1, "learning_rate": 0.01, "per_device_train_batch_size": 16}
    trainer = trained(tmp_path, student, args=args, distillation_config=config)
    assert trainer.state.log_history[7]["loss"] < 0.8 * trainer.state.log_history[0]["loss"]
    assert trainer.final_model().state_dict().keys() == classifier().state_dict().keys()


@pytest.mark.parametrize(
    ("student", "teacher", "criterion", "message"),
    [
        ({}, {"num_labels": 3}, None, "has the labels"),
        ({"id2label": {0: "good", 1: "bad"}}, {"id2label": {0: "BAD", 1: "GOOD"}}, None, "has the labels"),
        ({}, {"vocab_size": 300}, None, "vocabulary of 300"),
        ({}, None, None, "needs a teacher_model, or a column"),
        ({"num_labels": 1}, {"num_labels": 1}, None, "takes a softmax"),
        ({}, {}, OnLayers(["bert.encoder.layer.2"]), "which the student lacks"),
        ({}, {}, OnLayers(["bert.encoder.layer"]), "never calls"),
        ({}, {}, OnLayers([[("bert", "logits")]]), "is not a tensor"),
        ({}, {}, OnLayers([["bert.pooler", "bert.embeddings"]]), "one dimension only"),
    ],
)
def test_a_teacher_that_does_not_fit_is_an_error_before_the_first_step(student, teacher, criterion, message, tmp_path):
    config = DistillationConfig(None if teacher is None else classifier(**teacher), criterion)
    trainer = make_trainer(tmp_path, classifier(**student), distillation_config=config)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.optimizer is None


def test_a_vocabulary_of_the_same_size_in_another_order_is_refused(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    (teacher := classifier()).name_or_path = str(tmp_path)
    with pytest.raises(ValueError, match="in the teacher's vocabulary"):
        trained(tmp_path / "out", distillation_config=DistillationConfig(teacher), processing_class=tiny_tokenizer())


def test_the_student_cant_be_its_own_teacher(tmp_path):
    with pytest.raises(ValueError, match="give it a copy"):
        trained(tmp_path, model := classifier(), distillation_config=DistillationConfig(model))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OnLogits(temperature=0), "temperature=0"),
        (lambda: OnLogits(loss_types=["KL", "CE"]), "'KL' in loss_types"),
        (lambda: OnLogits(loss_weights=[0, 0]), "not all zero"),
        (lambda: OnLayers(), "at least one layer"),
        (lambda: OnLayers([["a", "b", "c"]]), "in layer_mappings must be"),
        (lambda: DistillationConfig("bert-base-uncased"), "must be a model"),
        (lambda: DistillationConfig(optimizer={"Adam": {}}), "optimizer is not supported"),
    ],
)
def test_bad_options_are_refused_by_name(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
