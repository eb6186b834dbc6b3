import json

import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerState,
)

from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCModelForSequenceClassification,
    INCSeq2SeqTrainer,
    PostTrainingQuantConfig,
    QuantizationAwareTrainingConfig,
    WeightPruningConfig,
)
from optimum.intel.neural_compressor import IntermediateLayersKnowledgeDistillationLossConfig as OnLayers
from optimum.intel.neural_compressor import KnowledgeDistillationLossConfig as OnLogits
from tests.tiny import logits_of, relative_error, tiny_model, tiny_tokenizer
from tests.training.runs import (
    batch_of,
    classifier,
    largest_difference,
    make_trainer,
    sentences,
    sparsity,
    teacher_like,
    texts,
    trained,
)

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}


def pruning(**options):
    return WeightPruningConfig(**{"target_sparsity": 0.5, "op_names": ["encoder"], "end_step": 3} | options)


def distillation():
    return DistillationConfig(teacher_like(classifier(), 0.2))


def zeros_in_codes(model):
    weights = [p.dequantize().flatten() for name, p in model.named_parameters() if "encoder" in name and p.dim() == 2]
    return float((torch.cat(weights) == 0).float().mean())


def test_without_configs_it_trains_as_transformers_does(tmp_path):
    ours = trained(tmp_path)
    (theirs := Trainer(classifier(), ours.args, train_dataset=sentences())).train()
    assert largest_difference(ours.model, theirs.model) == 0


@pytest.mark.parametrize("kind", ["snip_momentum", "snip_momentum_progressive", "sparse_gpt"])
def test_a_resumed_run_equals_an_unbroken_one(kind, tmp_path):
    def run(checkpoint):
        trainer = make_trainer(
            tmp_path,
            classifier(hidden_dropout_prob=0.1),
            args={"max_steps": 5, "save_strategy": "steps", "save_steps": 3},
            pruning_config=pruning(pruning_type=kind, end_step=4, pruning_frequency=2),
            distillation_config=DistillationConfig(classifier(hidden_size=96), OnLayers(["bert.pooler"], [], [], True)),
            quantization_config=QuantizationAwareTrainingConfig(),
        )
        trainer.train(checkpoint)
        return trainer.model

    assert largest_difference(run(None), run(str(tmp_path / "checkpoint-3"))) == 0


def test_resuming_restores_weights_that_transformers_saves_under_other_names(tmp_path):
    def run(checkpoint):
        model = tiny_model("mixtral", num_hidden_layers=1, experts_implementation="eager")
        trainer = make_trainer(tmp_path, model, texts(), {"max_steps": 2, "save_strategy": "steps", "save_steps": 1})
        trainer.train(checkpoint)
        assert "save_pretrained" not in vars(model)
        return model

    unbroken = run(None)
    assert largest_difference(unbroken, type(unbroken).from_pretrained(tmp_path / "checkpoint-2")) == 0
    assert largest_difference(unbroken, run(str(tmp_path / "checkpoint-1"))) == 0


def test_a_model_that_is_already_quantized_gets_checkpoints_in_its_own_format(quantized, tmp_path):
    model = quantized(sizes={"num_hidden_layers": 1})
    trained(tmp_path, model, texts(), {"max_steps": 1, "save_strategy": "steps", "save_steps": 1})
    assert torch.equal(logits_of(type(model).from_pretrained(tmp_path / "checkpoint-1")), logits_of(model.eval()))


def test_resuming_with_other_configs_is_refused(tmp_path):
    trained(tmp_path, args={"save_strategy": "steps"}, pruning_config=pruning())
    with pytest.raises(ValueError, match="saved with pruning, but this run has no compression"):
        make_trainer(tmp_path).train(True)
    with pytest.raises(ValueError, match="another pruning_config"):
        make_trainer(tmp_path, pruning_config=pruning(pattern="2:4")).train(True)


def test_a_kill_while_saving_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def die_at_step_4(state, path, save=TrainerState.save_to_json):
        if state.global_step == 4:
            raise KeyboardInterrupt
        save(state, path)

    args = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainerState, "save_to_json", die_at_step_4)
        trained(tmp_path, args=args, pruning_config=pruning())
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint-2"]
    (resumed := make_trainer(tmp_path, args=args, pruning_config=pruning())).train(True)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-4"]
    assert largest_difference(resumed.model, trained(tmp_path, pruning_config=pruning()).model) == 0


def test_a_save_that_fails_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    trainer = trained(tmp_path, pruning_config=pruning(), tokenizer=tiny_tokenizer())
    trainer.save_model()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert len({path.stat().st_mode for path in before}) == 1
    trainer.model.classifier.weight.data += 1
    monkeypatch.setattr(trainer.processing_class, "save_pretrained", lambda folder: folder.write_text(""))
    with pytest.raises(OSError):
        trainer.save_model()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_best_model_is_the_best_of_those_that_are_fully_pruned(tmp_path):
    scores = iter([9, 8, 2, 1])
    args = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainer = trained(tmp_path, args=args, pruning_config=pruning(), compute_metrics=lambda _: {"score": next(scores)})
    best = tmp_path / "checkpoint-3"
    assert json.loads((best / "trainer_state.json").read_text())["best_model_checkpoint"] == str(best)
    assert largest_difference(trainer.model, AutoModelForSequenceClassification.from_pretrained(best)) == 0
    assert sparsity(trainer.model) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(("make", "data"), [(classifier, sentences), (lambda: tiny_model("llama"), texts)])
def test_accumulation_and_recomputation_give_what_one_large_batch_does(make, data, tmp_path):
    def run(**args):
        config = DistillationConfig(teacher_like(make()))
        trainer = make_trainer(tmp_path, make(), data(), SGD | {"max_steps": 2} | args, distillation_config=config)
        if trainer.accelerator.gradient_accumulation_steps > 1:
            pytest.skip("This version of Transformers divides accumulated gradients twice.")
        if args["per_device_train_batch_size"] == 2:
            trainer.model.gradient_checkpointing_enable()
        trainer.train()
        return trainer.model

    large = run(per_device_train_batch_size=8)
    assert largest_difference(large, run(per_device_train_batch_size=2, gradient_accumulation_steps=4)) < 1e-6
    assert largest_difference(large, make()) > 1e-3


def test_mixed_precision_ends_in_a_model_of_its_own_in_float32(tmp_path):
    trainer = trained(tmp_path, args={"bf16": True}, pruning_config=pruning(), distillation_config=distillation())
    final, plain = trainer.final_model(), classifier()
    plain.load_state_dict(trainer.model.state_dict())
    assert torch.equal(logits_of(final), logits_of(plain)) and sparsity(final) == pytest.approx(0.5, abs=1e-4)


def test_with_quantization_and_distillation_both_losses_apply(tmp_path):
    def model(weights, **options):
        config = DistillationConfig(teacher_like(classifier(), 0.2), OnLogits(loss_weights=weights))
        return trained(
            tmp_path, args=SGD | {"max_steps": 1}, distillation_config=config, **options
        ).model.classifier.weight

    labels, teacher, both = (
        model(each, quantization_config=QuantizationAwareTrainingConfig()) for each in ([1, 0], [0, 1], [1, 1])
    )
    assert (labels - teacher).abs().max() > 1e-3 and not torch.equal(both, model([1, 1]))
    torch.testing.assert_close(both, (labels + teacher) / 2)


def test_all_techniques_together_save_a_cut_sparse_int8_model_and_training_goes_on(tmp_path):
    entries = [{"pattern": "mha", "target_sparsity": 0.4}, {"op_names": ["intermediate"]}]
    configs = {"pruning_config": pruning(pruning_configs=entries), "distillation_config": distillation()}
    configs |= {"quantization_config": QuantizationAwareTrainingConfig(), "tokenizer": tiny_tokenizer()}
    trainer = trained(tmp_path, args={"save_strategy": "steps"}, **configs)
    trainer.save_model()
    loaded, batch = INCModelForSequenceClassification.from_pretrained(tmp_path), batch_of(sentences())
    assert sum(layer.attention.self.query.out_features for layer in loaded.bert.encoder.layer) == 64
    assert (loaded.bert.encoder.layer[0].intermediate.dense.weight.dequantize() == 0).float().mean() > 0.3
    assert relative_error(loaded(**batch).logits.detach(), trainer.model.eval()(**batch).logits.detach()) < 0.03
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".jinja", ".md", ""}
    facts = json.loads((tmp_path / "inc_config.json").read_text())
    assert facts["quantization"] and facts["pruning"] and facts["distillation"]
    before = trainer.model.classifier.weight.clone()
    trainer.train()
    assert not torch.equal(trainer.model.classifier.weight, before) and (tmp_path / "checkpoint-4").is_dir()


def test_each_model_from_model_init_is_pruned(tmp_path):
    trainer = trained(tmp_path, model_init=lambda: classifier(), pruning_config=pruning())
    first = trainer.model
    trainer.train()
    assert trainer.model is not first and largest_difference(trainer.model, first) == 0 < sparsity(first)


def test_saving_before_the_configs_took_effect_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"pruning_config has not taken effect yet: call train\(\)"):
        make_trainer(tmp_path, pruning_config=pruning()).save_model()
    with pytest.raises(TypeError, match="must be a WeightPruningConfig"):
        make_trainer(tmp_path, pruning_config={"pattern": "4x1"})


def test_the_seq2seq_trainer_distils_and_generates(tmp_path):
    student, teacher = (tiny_model("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0) for _ in range(2))
    args = Seq2SeqTrainingArguments(
        str(tmp_path), max_steps=1, predict_with_generate=True, use_cpu=True, save_strategy="no"
    )
    configs = {"pruning_config": pruning(end_step=1), "distillation_config": DistillationConfig(teacher_like(teacher))}
    trainer = INCSeq2SeqTrainer(
        student,
        args,
        train_dataset=texts(4),
        compute_metrics=lambda result: {"length": (result.predictions > 0).sum(1).max() + 1},
        **configs,
    )
    trainer.train()
    assert trainer.evaluate(texts(4), None, "eval", 5, 2)["eval_length"] == 5
    assert trainer.predict(texts(4), max_length=3).metrics["test_length"] == 3
    assert sparsity(trainer.final_model()) > 0.3 and trainer.final_model().config.use_cache


def test_verbs_build_on_each_other(tmp_path, capsys):
    trainer = make_trainer(tmp_path)
    assert sparsity(trainer.prune(pruning())) == pytest.approx(0.5, abs=1e-4)
    assert sparsity(trainer.distill(DistillationConfig(), teacher_like(classifier()))) == pytest.approx(0.5, abs=1e-4)
    quantized = trainer.quantize(PostTrainingQuantConfig())
    trainer.save_model()
    assert torch.equal(logits_of(INCModelForSequenceClassification.from_pretrained(tmp_path)), logits_of(quantized))
    assert (
        zeros_in_codes(quantized) >= 0.5 and zeros_in_codes(trainer.quantize(QuantizationAwareTrainingConfig())) >= 0.5
    )
    assert trainer.benchmark(tmp_path, batch_size=4) is None and "samples/sec" in capsys.readouterr().out


@pytest.mark.parametrize("config", [PostTrainingQuantConfig(approach="dynamic"), QuantizationAwareTrainingConfig()])
def test_orchestrate_optimizations_runs_all_configs(config, tmp_path):
    trainer = make_trainer(tmp_path)
    model = trainer.orchestrate_optimizations([config, DistillationConfig(), pruning()], teacher_like(classifier()))
    trainer.save_model()
    assert zeros_in_codes(model) >= 0.5 and json.loads((tmp_path / "inc_config.json").read_text())["distillation"]


def test_a_verb_can_be_called_again_with_a_mended_config(tmp_path):
    trainer = make_trainer(tmp_path)
    with pytest.raises(ValueError, match="end_step=9"):
        trainer.prune(pruning(end_step=9))
    assert sparsity(trainer.prune(pruning())) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda trainer: trainer.prune(), "pruning_config is needed"),
        (lambda trainer: trainer.prune(pruning(), train_func=print), "train_func is not supported"),
        (lambda trainer: trainer.prune(pruning(), "nncf"), "provider='nncf'"),
        (lambda trainer: trainer.orchestrate_optimizations([pruning(), pruning()]), "one each"),
        (lambda trainer: trainer.benchmark(torchscript=True), "does not support torchscript"),
    ],
)
def test_verbs_refuse_what_they_would_not_use(call, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        call(make_trainer(tmp_path))
