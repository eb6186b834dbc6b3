import pytest
import torch

from optimum.intel.neural_compressor.conversion.calibration.replay import group_by_block
from optimum.intel.neural_compressor.conversion.methods.folds import find_folds
from optimum.intel.neural_compressor.conversion.model.probe import probe
from optimum.intel.neural_compressor.conversion.model.targets import find_targets
from tests.tiny import logits_of, relative_error, tiny_model


@torch.no_grad()
def folds_of(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and name.endswith("weight"):
            parameter += 0.3 * torch.rand(len(parameter), generator=torch.Generator().manual_seed(0))
    expected, targets = logits_of(model), find_targets(model)
    probe(model, targets)
    blocks = group_by_block(model, [target for target in targets if not target.is_embedding and not target.why_float])
    return expected, list(find_folds(model, blocks).values())


@pytest.mark.parametrize(
    ("model_type", "scaled"),
    [
        ("llama", "q_proj o_proj gate_proj down_proj"),
        ("qwen2", "q_proj o_proj gate_proj down_proj"),  # biases
        ("gemma3_text", "q_proj o_proj gate_proj down_proj"),  # norms of 1 + weight
        ("phi3", "qkv_proj o_proj gate_up_proj down_proj"),  # joined layers
        ("gpt2", "c_attn c_proj c_fc"),  # no scale passes through GELU
        ("opt", "q_proj out_proj fc1 fc2"),  # but any does through ReLU
        ("mixtral", "q_proj o_proj"),  # the router reads the second norm too
        ("olmo2", "o_proj down_proj"),  # its norms come after the branches
    ],
)
def test_folding_any_scales_leaves_the_float_model_unchanged(model_type, scaled):
    model = tiny_model(model_type)
    expected, blocks = folds_of(model)
    assert [[fold.users[0].name.rpartition(".")[2] for fold in folds] for folds in blocks] == [scaled.split()] * 2
    torch.manual_seed(1)
    for fold in (fold for folds in blocks for fold in folds):
        fold.apply(10 ** torch.randn(fold.size).clamp(-1, 1))
    assert relative_error(logits_of(model), expected) < 1e-4


def test_a_norm_whose_output_is_also_the_residual_is_not_folded():
    _, blocks = folds_of(tiny_model("bloom", apply_residual_connection_post_layernorm=True))
    assert blocks and not any(blocks)


def test_a_norm_of_one_plus_weight_loses_nothing_in_sixteen_bits():
    model = tiny_model("gemma3_text")
    expected, blocks = folds_of(model)
    for fold in (fold for folds in blocks for fold in folds if not fold.source):
        fold.apply(fold.exact_in(torch.bfloat16, torch.linspace(1, 60, fold.size)))
        fold.module.weight.data = fold.module.weight.data.bfloat16().float()
    assert relative_error(logits_of(model), expected) < 1e-4
