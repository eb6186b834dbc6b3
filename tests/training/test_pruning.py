import json
import math

import pytest
import torch
from transformers import AutoModelForImageClassification, ResNetConfig

from optimum.intel.neural_compressor import (
    INCWeightQuantizationConfig,
    WeightPruningConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.configuration.pruning import PRUNING_TYPES
from tests.tiny import logits_of, relative_error, tiny_model, tiny_tokenizer
from tests.training.runs import AfterEachStep, classifier, make_trainer, sparsity, texts, trained, zero_shares

STILL = {"learning_rate": 0.0, "max_steps": 1}


def pruning(**options):
    return WeightPruningConfig(**{"target_sparsity": 0.5, "op_names": ["encoder"]} | options)


def first_mlp(model):
    return model.bert.encoder.layer[0].intermediate.dense.weight


@pytest.mark.parametrize("kind", [kind for kind in PRUNING_TYPES if kind != "pattern_lock"])
def test_each_type_reaches_its_target_in_whole_blocks_and_stays_there(kind, tmp_path):
    model = trained(tmp_path, pruning_config=pruning(pruning_type=kind, end_step=3, pruning_frequency=2)).model
    assert sparsity(model) == pytest.approx(0.5, abs=1e-4)
    assert set((first_mlp(model) == 0).view(-1, 4, 64).sum(1).unique().tolist()) == {0, 4}
    assert sparsity(model, "pooler") == sparsity(model, "classifier") == 0


@pytest.mark.parametrize(
    ("kind", "score"),
    [
        ("magnitude", lambda w, g: w.abs()),
        ("gradient", lambda w, g: g.abs()),
        ("snip", lambda w, g: (w * g).abs()),
    ],
)
def test_the_lowest_scores_go(kind, score, tmp_path):
    config = pruning(pruning_type=kind, pattern="1x1", op_names=[r"layer\.0\.intermediate"])
    trainer = make_trainer(tmp_path, args=STILL | {"per_device_train_batch_size": 16}, pruning_config=config)
    reference = classifier()
    reference(**next(iter(trainer.get_train_dataloader()))).loss.backward()
    scores = score(first_mlp(reference), first_mlp(reference).grad)
    trainer.train()
    assert ((first_mlp(trainer.model) == 0) == (scores <= scores.median())).float().mean() > 0.999


def test_momentum_remembers_earlier_batches(tmp_path):
    def mask(kind):
        config = pruning(pruning_type=kind, start_step=4, end_step=4)
        return first_mlp(trained(tmp_path, args={"learning_rate": 0.0}, pruning_config=config).model) == 0

    assert not torch.equal(mask("snip"), mask("snip_momentum"))


@pytest.mark.parametrize("kind", ["magnitude", "sparse_gpt"])
@pytest.mark.parametrize(
    ("pattern", "runs", "counts"),
    [
        ("2:4", lambda zeros: zeros.view(-1, 4), {2}),
        ("2x8", lambda zeros: zeros.view(80, 2, 8, 8).transpose(1, 2).reshape(-1, 16), {0, 16}),
        ("1xchannel", lambda zeros: zeros, {0, 64}),
        ("channelx1", lambda zeros: zeros.T, {0, 160}),
    ],
)
def test_zeros_follow_the_pattern(kind, pattern, runs, counts, tmp_path):
    config = pruning(pruning_type=kind, pattern=pattern, pruning_scope="local")
    model = trained(tmp_path, args={"max_steps": 1}, pruning_config=config).model
    assert set(runs(first_mlp(model) == 0).sum(1).unique().tolist()) == counts
    assert set(zero_shares(model).values()) == {0.5}


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        ("exp", lambda t: 1 - 0.5**t),
        ("linear", lambda t: t / 2),
        ("cube", lambda t: t**3 / 2),
        ("cos", lambda t: (1 - math.cos(t * math.pi / 2)) / 2),
    ],
)
def test_sparsity_follows_the_schedule(schedule, formula, tmp_path):
    config = pruning(
        pruning_type="magnitude", sparsity_decay_type=schedule, start_step=1, end_step=6, pruning_frequency=2
    )
    trained(tmp_path, args={"max_steps": 7}, pruning_config=config, callbacks=[seen := AfterEachStep(sparsity)])
    assert seen.values == pytest.approx([formula(t) for t in (0, 0, 0.4, 0.4, 0.8, 1, 1)], abs=1e-3)


def test_progressive_pruning_moves_between_the_steps_of_the_schedule(tmp_path):
    config = pruning(pruning_type="magnitude_progressive", end_step=4, pruning_frequency=4)
    trained(tmp_path, pruning_config=config, callbacks=[seen := AfterEachStep(sparsity)])
    assert seen.values == pytest.approx([0.125, 0.25, 0.375, 0.5], abs=1e-3)


def test_global_scope_takes_most_from_the_smallest_layers_within_the_limits(tmp_path):
    model = classifier()
    first_mlp(model).data *= 0.01
    model.bert.encoder.layer[1].output.dense.weight.data *= 100
    config = pruning(pruning_type="magnitude", min_sparsity_ratio_per_op=0.2, max_sparsity_ratio_per_op=0.9)
    shares = zero_shares(trained(tmp_path, model, args=STILL, pruning_config=config).model)
    assert shares["bert.encoder.layer.0.intermediate.dense.weight"] == pytest.approx(0.9)
    assert shares["bert.encoder.layer.1.output.dense.weight"] == pytest.approx(0.2)
    assert sparsity(model) == pytest.approx(0.5, abs=1e-4)


def test_each_entry_of_pruning_configs_has_its_own_layers_and_target(tmp_path):
    entries = [{"op_names": ["attention"], "pattern": "2:4"}, {"op_names": ["intermediate"], "target_sparsity": 0.75}]
    model = trained(tmp_path, pruning_config=pruning(pruning_configs=entries, excluded_op_names=[r"layer\.1"])).model
    assert [sparsity(model, part) for part in ("0.attention", "0.intermediate", "layer.1")] == [0.5, 0.75, 0]


def test_pattern_lock_keeps_the_zeros_that_there_are(tmp_path):
    model = classifier()
    first_mlp(model).data[::3] = 0
    before = first_mlp(model).detach().clone()
    trained(tmp_path, model, pruning_config=pruning(pruning_type="pattern_lock"))
    assert torch.equal(first_mlp(model) == 0, before == 0) and not torch.equal(first_mlp(model), before)


def test_resume_from_pruned_checkpoint_counts_earlier_zeros_towards_the_target(tmp_path):
    model = classifier()
    first_mlp(model).data[:40] = 0
    config = pruning(pruning_type="gradient", pruning_scope="local", end_step=3, resume_from_pruned_checkpoint=True)
    trained(tmp_path, model, pruning_config=config)
    assert not first_mlp(model)[:40].any() and set(zero_shares(model).values()) == {0.5}


def test_group_lasso_adds_the_gradient_of_the_blocks_norms(tmp_path):
    def weight(**options):
        config = pruning(target_sparsity=0.0, start_step=1, end_step=1, **options)
        args = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1}
        return first_mlp(trained(tmp_path, args=args, pruning_config=config).model)

    start = first_mlp(classifier())
    (0.01 * start.view(-1, 4, 64).norm(dim=1).sum()).backward()
    moved = weight(reg_type="group_lasso", parameters={"reg_coeff": 0.01}) - weight()
    torch.testing.assert_close(moved, -0.1 * start.grad, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_sparse_gpt_changes_the_outputs_less_than_magnitude(model_type, tmp_path):
    def error(kind):
        model = tiny_model(model_type)
        trained(
            tmp_path,
            model,
            texts(128),
            STILL | {"per_device_train_batch_size": 64},
            pruning_config=pruning(pruning_type=kind, op_names=[]),
        )
        ids = torch.stack([row["input_ids"][:6] for row in texts(128)])
        return relative_error(logits_of(model.eval(), ids), logits_of(tiny_model(model_type), ids))

    assert error("sparse_gpt") < 0.9 * error("magnitude")


def test_convolutions_are_pruned_along_their_input_channels(tmp_path):
    model = AutoModelForImageClassification.from_config(ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1]))
    images = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(8)]
    trained(tmp_path, model, images, {"max_steps": 2}, pruning_config=pruning(pattern="2:4"))
    kernel = model.resnet.encoder.stages[0].layers[0].layer[1].convolution.weight
    assert kernel.shape[2:] == (3, 3) and (kernel == 0).unflatten(1, (-1, 4)).sum(2).eq(2).all()


def test_the_sparsity_that_is_reported_is_counted_from_the_weights(tmp_path):
    trainer = trained(tmp_path, pruning_config=pruning())
    first_mlp(trainer.model).data.zero_()
    trainer.save_model()
    counted = 100 * sparsity(trainer.model, "")
    assert trainer.get_model_sparsity() == pytest.approx(counted) and 30 < counted < 50
    facts = json.loads((tmp_path / "inc_config.json").read_text())
    assert facts["pruning"] == {"approach": "snip_momentum", "pattern": "4x1", "sparsity": pytest.approx(counted)}
    assert make_trainer(tmp_path).get_model_sparsity() == 0.0


@pytest.mark.parametrize("options", [{}, {"sym": True, "desc_act": False, "static_groups": False}])
def test_gptq_keeps_a_pruned_models_zeros(options, tmp_path):
    model = trained(tmp_path, tiny_model("llama"), texts(), STILL, pruning_config=pruning(op_names=[])).final_model()
    zeros = {name: p == 0 for name, p in model.named_parameters() if "proj" in name}
    text = {
        "tokenizer": tiny_tokenizer(),
        "dataset": ["A few words to calibrate on. " * 8],
        "num_samples": 2,
        "seq_len": 64,
    }
    convert_to_quantized_model(model, INCWeightQuantizationConfig(quant_method="gptq", bits=8, **text, **options))
    assert all(not model.get_parameter(name).dequantize()[mask].any() for name, mask in zeros.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end_step": 5}, "end_step=5 is after the last of 4"),
        ({"op_names": ["encoder", "atention"]}, "'atention' in op_names matches no layer"),
        ({"op_names": ["classifier"]}, "never the model's last"),
        ({"excluded_op_names": ["poolr"]}, "'poolr' in excluded_op_names"),
        ({"excluded_op_names": ["layer"]}, "No layer is left"),
        ({"pattern": "7x1"}, "divides none"),
        ({"pattern": "mha", "op_names": ["intermediate"]}, "finds no attention heads"),
        ({"pattern": "mha", "target_sparsity": 0.9}, "at most 0.750"),
        ({"pruning_type": "pattern_lock"}, "have none"),
        ({"pruning_configs": [{}, {"op_names": ["query"]}]}, "in two entries"),
    ],
)
def test_what_cant_work_on_this_run_is_an_error_before_the_first_step(options, message, tmp_path):
    trainer = make_trainer(tmp_path, pruning_config=pruning(**options))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0 and torch.equal(first_mlp(trainer.model), first_mlp(classifier()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_sparsity": 0.99}, "can't be reached"),
        ({"pattern": "2:4", "target_sparsity": 0.6}, "use 0.5 or less"),
        ({"start_step": 3, "end_step": 2}, "before start_step"),
        ({"pattern": "4:2"}, "pattern='4:2'"),
        ({"pruning_type": "snipp"}, "pruning_type='snipp'"),
        ({"pruning_type": "snip_progressive", "end_step": 9}, "pruning_frequency of 2"),
        ({"pruning_configs": [{"target_sparsty": 0.5}]}, "no option 'target_sparsty'"),
        ({"end_stp": 3}, "no option 'end_stp'"),
        ({"op_names": ["("]}, "regular expressions"),
        ({"reg_type": "group_lasso"}, "reg_coeff"),
        ({"parameters": {"reg_coeff": 0.1}}, "no effect without reg_type"),
        ({"num_samples": 8}, "is for pruning_type='sparse_gpt'"),
    ],
)
def test_a_config_that_can_never_work_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        pruning(**options)
