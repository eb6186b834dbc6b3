"""An edit of a packed weight takes effect or raises, by whichever way it is made."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.nn.kinds import KINDS, layer_of

VIEWS = {
    "itself": lambda w: w,
    "data": lambda w: w.data,
    "detached": lambda w: w.detach(),
    "row": lambda w: w[1],
    "row of data": lambda w: w.data[1],
    "slice of a slice": lambda w: w[:2][..., 1:],
    "transposed": lambda w: w.mT,
    "column": lambda w: w.transpose(0, 1)[0],
    "flattened": lambda w: w.flatten(),
    "reshaped": lambda w: w.reshape(2, -1),
    "chunk": lambda w: w.chunk(2)[1],
    "unsafe chunk": lambda w: w.unsafe_chunk(2)[1],
    "iterated": lambda w: next(iter(w)),
    "diagonal": lambda w: w.diagonal(),
    "bits": lambda w: w.view(torch.int32),
}
EDITS = {
    "method": lambda part: part.zero_(),
    "operator": lambda part: part.__imul__(2),
    "item": lambda part: part.__setitem__(0, 1),
    "masked item": lambda part: part.__setitem__(part > 0, 1),
    "copy": lambda part: part.copy_(torch.ones(part.shape)),
    "out": lambda part: torch.neg(torch.ones(part.shape, dtype=part.dtype), out=part),
    "list": lambda part: torch._foreach_zero_([part]),
    "init": lambda part: nn.init.constant_(part, 1),
    "apply": lambda part: part.apply_(abs),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["linear", "transposed", "experts", "convolution"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_has_the_right_values_and_refuses_each_edit(view, kind, mode):
    weight = layer_of(kind)[0].weight
    expected = VIEWS[view](weight.dequantize())
    with mode():
        for edit in EDITS.values():
            with pytest.raises(RuntimeError, match=r"quantized weight.*in place"):
                edit(VIEWS[view](weight))
        assert torch.equal(VIEWS[view](weight), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_is_computed_from_a_view_is_an_ordinary_tensor(mode):
    weight = layer_of("linear")[0].weight
    with mode():
        for result in (weight[3].clone(), weight[3] * 2, weight[3].double(), weight[[3]], copy.deepcopy(weight[3])):
            assert type(result) is torch.Tensor and not result.zero_().any()


def test_an_array_over_a_weight_is_read_only():
    weight = layer_of("linear")[0].weight
    for array in (weight.numpy(), np.asarray(weight), weight[:2].numpy(), np.asarray(weight[:2])):
        assert np.array_equal(array[:2], weight.dequantize()[:2].numpy())
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


COPIES = {
    "copy": lambda layer, new: layer.weight.copy_(new),
    "copy into data": lambda layer, new: layer.weight.data.copy_(new.data),
    "copy into the state": lambda layer, new: layer.state_dict()["weight"].copy_(new),
    "data": lambda layer, new: setattr(layer.weight, "data", new.data),
    "load": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", COPIES)
def test_another_quantized_weight_takes_effect_as_new_matrices(way, kind):
    layer, new = layer_of(kind)[0], layer_of(kind, seed=1)[0].weight
    weight, twin, before = layer.weight, copy.deepcopy(layer), layer.weight.matrices
    COPIES[way](layer, new)
    assert layer.weight is weight and weight.matrices == new.matrices != before
    assert twin.weight.matrices == before


def test_copying_into_one_expert_is_refused():
    weight = layer_of("experts")[0].weight
    with pytest.raises(RuntimeError, match="one expert"):
        weight[0].copy_(weight[1])


def test_a_weight_that_was_given_other_data_lets_go_of_the_old():
    layer = layer_of("linear")[0]
    old = weakref.ref(layer.weight.matrices[0])
    layer.weight.data = layer_of("linear", seed=1)[0].weight
    gc.collect()
    assert old() is None


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda layer: layer.to_empty(device="cpu"), "to_empty"),
        (lambda layer: layer.type(torch.int8), "type"),
        (lambda layer: layer.reset_parameters(), "uniform_"),
        (lambda layer: layer.load_state_dict(nn.Linear(64, 32).state_dict()), "not quantized alike"),
        (lambda layer: nn.utils.vector_to_parameters(torch.ones(4000), layer.parameters()), "vector_to_parameters"),
    ],
)
def test_what_would_put_float_values_into_a_layer_is_refused_by_name(edit, name):
    layer = layer_of("linear")[0]
    before = layer.weight.dequantize()
    with pytest.raises(RuntimeError, match=f"quantized weight.*{name}"):
        edit(layer)
    assert torch.equal(layer.weight.dequantize(), before)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_weight_can_have_a_gradient_but_no_optimizer_steps_it(options):
    layer, x = layer_of("linear")
    layer.requires_grad_()(x).sum().backward()
    assert torch.allclose(layer.weight.grad, x.sum(0).expand(layer.weight.shape), atol=1e-6)
    with pytest.raises(RuntimeError, match=r"quantized weight.*in place"):
        torch.optim.AdamW(layer.parameters(), **options).step()
