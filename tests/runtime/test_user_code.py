"""Code that users put in and around a model's blocks does on the native path what it does without it."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModel

from optimum.intel.neural_compressor import INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.runtime.scope import SWITCH
from tests.tiny import logits_of, relative_error, tiny_model, token_ids


class Wrapper(nn.Module):
    def __init__(self, inner, note=lambda wrapper, result: None):
        super().__init__()
        self.inner, self.note, self.seen, self.named = inner, note, [], {}
        self.eval()

    def forward(self, *args, **kwargs):
        result = self.inner(*args, **kwargs)
        self.note(self, result)
        return result


@pytest.mark.parametrize(
    "hook",
    [
        lambda block, inputs, result: torch.Tensor(result),
        lambda block, inputs, result: result.as_subclass(torch.Tensor),
        lambda block, inputs, result: (inputs[0].zero_(), result)[1],
    ],
)
def test_a_hook_on_a_block_finds_its_work_done(hook, native_model, on_both_paths):
    model = native_model()
    model.model.layers[0].register_forward_hook(hook)
    assert relative_error(*on_both_paths(lambda: logits_of(model))) < 3e-3


def test_a_forward_that_is_replaced_on_one_module_gets_each_call(native_model, native_steps, notices):
    model, seen = native_model(), []
    mlp = model.model.layers[1].mlp
    stock = mlp.forward
    mlp.forward = lambda x: (seen.append(x.shape[1]), stock(x))[1]
    for _ in range(2):
        logits_of(model)
    (notice,) = notices()
    assert seen == [24, 24] and "has been replaced" in notice
    mlp.forward = stock
    logits_of(model)
    assert native_steps[-1] == (2, 48)


@pytest.mark.parametrize(
    ("note", "read"),
    [
        (lambda wrapper, result: wrapper.seen.append(result), lambda wrapper: wrapper.seen),
        (lambda wrapper, result: wrapper.named.update({len(wrapper.named): result}), lambda w: w.named.values()),
        (lambda wrapper, result: setattr(wrapper, "seen", [*wrapper.seen, result]), lambda wrapper: wrapper.seen),
    ],
)
def test_a_module_that_collects_results_gets_the_real_ones(note, read, native_model, notices):
    model = native_model()
    first, last = model.model.layers
    last.mlp = Wrapper(last.mlp, note)
    plans = []
    for _ in range(4):
        logits_of(model)
        plans.append(first.forward.stack.plans[first])
    (notice,) = notices()
    assert [each.shape[1] for each in read(last.mlp)] == [24] * 4 and "keep a state" in notice
    assert plans[-1] is plans[-2], "the other blocks are traced again at each call"


def test_a_hook_inside_a_wrapped_block_gets_each_call(native_model):
    model, seen = native_model(), []
    layers = model.model.layers
    layers[1].mlp.register_forward_hook(lambda module, inputs, result: seen.append(result.shape[1]))
    layers[1] = Wrapper(layers[1])
    logits_of(model)
    assert seen == [24]


def test_a_block_that_is_new_at_a_long_prompt_does_not_slow_the_token_loop(native_model, notices):
    model = native_model()
    logits_of(model)
    model.model.layers[1] = Wrapper(model.model.layers[1])
    model.generate(token_ids(), max_new_tokens=3)
    assert notices() == []


def test_shallow_copies_of_a_caches_layers_go_their_own_ways(native_model, on_both_paths):
    model, ids = native_model(), token_ids()

    def fork():
        name, cache = list(model(ids).items())[-1]
        other = copy.copy(cache)
        other.layers = [copy.copy(layer) for layer in cache.layers]
        model(ids[:, :3], **{name: cache})
        model(ids[:, 3:6], **{name: other})
        return model(ids[:, :1], **{name: cache}).logits

    assert relative_error(*on_both_paths(fork)) < 3e-3


def test_a_model_that_draws_noise_draws_the_same_from_one_seed(monkeypatch):
    config = INCWeightQuantizationConfig(compute_dtype="fp32")
    model = convert_to_quantized_model(tiny_model("vit_mae", AutoModel, image_size=64), config)
    results = []
    for switch in "10":
        monkeypatch.setenv(SWITCH, switch)
        torch.manual_seed(0)
        results.append((model(torch.ones(2, 3, 64, 64)).ids_restore, torch.rand(1)))
    assert all(map(torch.equal, *results))


def test_a_module_that_only_sets_itself_up_is_native_from_then_on(native_model, native_steps):
    model = native_model()
    last = model.model.layers[-1]
    last.mlp = Wrapper(last.mlp, lambda wrapper, result: wrapper.named.setdefault("width", result.shape[-1]))
    for _ in range(2):
        logits_of(model)
    assert native_steps == [(1, 48), (2, 48)]


def test_blocks_that_no_made_up_input_suits_say_so_once_whatever_the_input(notices):
    config = INCWeightQuantizationConfig(compute_dtype="fp32")
    model = convert_to_quantized_model(tiny_model("roformer", AutoModel, embedding_size=64), config)
    for ids in (token_ids(1, 1), token_ids(3, 3), token_ids(2, 9)):
        model(ids, attention_mask=(torch.arange(ids.shape[1]) < 2).expand_as(ids))
    (notice,) = notices()
    assert notice.endswith("can't be traced on a made-up input of a few tokens.")


def test_a_model_that_scales_its_inputs_in_place_does_so_once(monkeypatch):
    model = convert_to_quantized_model(tiny_model("bert", AutoModel), INCWeightQuantizationConfig(compute_dtype="fp32"))
    forward = type(model.embeddings).forward
    monkeypatch.setattr(
        type(model.embeddings),
        "forward",
        lambda self, inputs_embeds, **others: forward(self, inputs_embeds=inputs_embeds.mul_(2), **others),
    )
    states = torch.linspace(-1, 1, 2 * 5 * 64).view(2, 5, 64)
    native = model(inputs_embeds=states.clone())[0]
    monkeypatch.setenv(SWITCH, "0")
    assert relative_error(native, model(inputs_embeds=states.clone())[0]) < 1e-3


def test_a_mask_of_another_type_gets_a_program_of_its_own(native_model, monkeypatch):
    """Eager attention adds a mask to its scores, even one of booleans."""
    model, ids = native_model(attn_implementation="eager"), token_ids()
    seen = torch.ones(2, 1, 24, 24, dtype=torch.bool).tril()
    model(ids, attention_mask=seen.float().log())
    native = model(ids, attention_mask=seen).logits
    monkeypatch.setenv(SWITCH, "0")
    assert relative_error(native, model(ids, attention_mask=seen).logits) < 3e-3


@pytest.mark.parametrize("name", ["lm_head", "model.norm", "model.layers.0"])
@pytest.mark.parametrize("is_wrapped", [True, False], ids=["wrapped", "patched"])
def test_code_around_the_blocks_sees_each_generated_token(name, is_wrapped, native_model, monkeypatch):
    model = native_model()
    model.generate(token_ids(), max_new_tokens=2)
    module = model.get_submodule(name)
    wrapper = Wrapper(module, lambda wrapper, result: wrapper.seen.append(torch.Tensor(result).clone()))
    if is_wrapped:
        model.set_submodule(name, wrapper)
    else:
        del wrapper.inner
        wrapper.inner, module.forward = module.forward, wrapper.forward
    results = []
    for switch in "10":
        monkeypatch.setenv(SWITCH, switch)
        wrapper.seen.clear()
        model.generate(token_ids(), max_new_tokens=4)
        results.append(torch.cat(wrapper.seen, dim=1))
    assert results[0].shape == results[1].shape and relative_error(*results) < 3e-3
