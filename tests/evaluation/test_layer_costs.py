import pytest
import torch

from optimum.intel.neural_compressor import INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.evaluation import layer_costs
from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence
from optimum.intel.neural_compressor.evaluation.layer_costs import estimate_layer_costs
from tests.tiny import DECODERS, MIXTURES, logits_of, tiny_model, token_ids

WINDOWS = list(token_ids(4, 128))


def true_cost(name, model, reference, windows):
    """KL with that layer alone swapped in."""
    name = name if name in dict(model.named_parameters()) else f"{name}.weight"
    ids = torch.stack(windows)
    expected = logits_of(reference, ids)[:, ids.shape[1] // 2 : -1].log_softmax(-1)
    parameter = reference.get_parameter(name)
    original, parameter.data = parameter.data, model.get_parameter(name).dequantize()
    actual = logits_of(reference, ids)[:, ids.shape[1] // 2 : -1].log_softmax(-1)
    parameter.data = original
    return (expected.double().exp() * (expected.double() - actual)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False}),
        ("gpt2", {}),
        # With every expert in use, no token changes its route: a jump that no gradient sees.
        ("mixtral", {"num_experts_per_tok": 4}),
        ("gpt_oss", {"num_experts_per_tok": 4}),
    ],
)
def test_an_estimate_is_near_the_kl_of_that_layer_swapped_in_alone(model_type, overrides, quantized):
    model, reference = quantized(model_type, overrides, embedding_bits=4), tiny_model(model_type, **overrides)
    costs = estimate_layer_costs(model, reference, WINDOWS)
    ratios = {cost.name: cost.kl / true_cost(cost.name, model, reference, WINDOWS) for cost in costs}
    assert {name: ratio for name, ratio in ratios.items() if not 0.6 < ratio < 1.7} == {}
    assert sum(cost.kl for cost in costs) == pytest.approx(measure_divergence(model, reference, WINDOWS).kl, rel=0.3)


@pytest.mark.parametrize("model_type", DECODERS + MIXTURES)
def test_every_packed_weight_of_any_architecture_has_a_cost(model_type, quantized):
    model, reference = quantized(model_type), tiny_model(model_type)
    parameters, before = list(reference.parameters()), logits_of(reference)
    costs = estimate_layer_costs(model, reference, list(token_ids(1, 16)))
    assert len(costs) == sum(hasattr(weight, "matrices") for weight in model.parameters())
    assert min(cost.kl for cost in costs) > 0 and sum(cost.share for cost in costs) == pytest.approx(1)
    assert all(old is new and new.grad is None for old, new in zip(parameters, reference.parameters(), strict=True))
    torch.testing.assert_close(logits_of(reference), before)


def test_scales_folded_into_neighbours_are_not_counted_as_error():
    folded, generator = tiny_model("llama"), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for block in folded.model.layers:
            outer, inner = (0.5 + 1.5 * torch.rand(size, generator=generator) for size in (64, 160))
            block.post_attention_layernorm.weight /= outer
            block.mlp.gate_proj.weight *= outer
            block.mlp.up_proj.weight *= outer / inner[:, None]
            block.mlp.down_proj.weight *= inner
    unrounded = tiny_model("llama")
    unrounded.load_state_dict(folded.state_dict())
    model = convert_to_quantized_model(folded, INCWeightQuantizationConfig())
    costs = [cost for cost in estimate_layer_costs(model, tiny_model("llama"), WINDOWS) if ".mlp." in cost.name]
    expected = [true_cost(cost.name, model, unrounded, WINDOWS) for cost in costs]
    assert len(costs) == 6 and [cost.kl for cost in costs] == pytest.approx(expected, rel=0.35)


@pytest.mark.parametrize(("bits", "method"), [(2, "rtn"), (8, "rtn"), (3, "gptq")])
def test_estimates_hold_at_any_width_and_for_gptq(bits, method, quantized):
    text = {"dataset": token_ids(8, 64, seed=1).tolist(), "seq_len": 64} if method == "gptq" else {}
    model, reference = quantized(bits=bits, quant_method=method, **text), tiny_model("llama")
    costs = estimate_layer_costs(model, reference, WINDOWS)
    assert len(costs) == 16
    expected = sum(true_cost(cost.name, model, reference, WINDOWS) for cost in costs)
    assert sum(cost.kl for cost in costs) == pytest.approx(expected, rel=0.3)


def test_estimates_are_seeded_and_read_only_the_first_windows(quantized):
    model, reference, windows = quantized(), tiny_model("llama"), list(token_ids(layer_costs.WINDOWS + 1, 8))
    assert estimate_layer_costs(model, reference, windows) == estimate_layer_costs(model, reference, windows[:-1])


def test_a_layer_that_is_not_the_references_is_left_out_and_named(quantized, notices):
    model, reference = quantized(), tiny_model("llama")
    weight = reference.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.flip(0)
    names = [cost.name for cost in estimate_layer_costs(model, reference, WINDOWS[:1])]
    assert len(names) == 15 and "model.layers.1.mlp.up_proj" not in names
    assert any("1 of the layers, such as model.layers.1.mlp.up_proj" in notice for notice in notices())
    assert estimate_layer_costs(model, tiny_model("gpt2"), WINDOWS[:1]) == []
