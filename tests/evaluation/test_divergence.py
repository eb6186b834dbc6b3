import pytest
import torch
import torch.nn.functional as F

from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence
from tests.tiny import logits_of, tiny_model, token_ids


def test_the_figures_are_those_of_the_second_half_of_each_window(quantized):
    model, reference, ids = quantized(), tiny_model("llama"), token_ids(1, 24)
    ours, theirs = (logits_of(each, ids)[0, 12:-1].log_softmax(-1) for each in (model, reference))
    result = measure_divergence(model, reference, list(ids))
    assert result.tokens == 11
    assert result.kl == pytest.approx(F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(), rel=1e-3)
    assert result.perplexity == pytest.approx(F.nll_loss(ours, ids[0, 13:]).exp().item(), rel=1e-4)
    assert result.top1_agreement == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).float().mean().item())


def test_a_window_of_two_tokens_is_scored(quantized):
    assert measure_divergence(quantized(), tiny_model("llama"), [torch.tensor([5, 6])]).tokens == 1
