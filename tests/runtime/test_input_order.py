"""Weights whose columns are in another order than their inputs, as act-order leaves them."""

import pickle
from dataclasses import replace

import pytest
import torch

from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.kernels import backends
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.nn.layers import find_holder, install
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from optimum.intel.neural_compressor.weight import Rounding, Scheme
from tests.runtime.models import MODELS
from tests.tiny import logits_of, relative_error, token_ids


def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).int()


def reorder(model, seed_of):
    for name, weight in list(model.named_parameters()):
        if isinstance(weight, MatrixTensor):
            matrices = [
                pack(
                    replace(matrix.unpack(), input_order=shuffled(matrix.inputs, seed_of(name) + expert)),
                    rounding=matrix.rounding,
                    is_table=matrix.is_table,
                )
                for expert, matrix in enumerate(weight.matrices)
            ]
            install(MatrixTensor(matrices, weight.dtype, weight.transposed, weight.stacked), [find_holder(model, name)])
    return model


@pytest.mark.parametrize("compiled", [True, False])
def test_every_back_end_takes_the_inputs_in_the_stored_order(compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(backends.NativeMatrix, "obstacle", lambda *_: "it is switched off")
    torch.manual_seed(0)
    floats, x, order = torch.randn(48, 96), torch.randn(2, 3, 96), shuffled(96, 0)
    weight = replace(round_to_nearest(floats[:, order], Scheme(4, 32, False)), input_order=order)
    values = weight.dequantize()
    assert relative_error(values, floats) < 0.1
    matrix = pickle.loads(pickle.dumps(pack(weight, rounding=Rounding.NONE)))
    assert relative_error(matrix.linear(x), x @ values.T) < 1e-5
    assert torch.equal(matrix.dequantize(), values) and torch.equal(matrix.unpack().dequantize(), values)
    assert torch.equal(matrix.rows(torch.tensor([[5, 0]])), values[None, [5, 0]])
    with torch.enable_grad():
        matrix.linear(x.requires_grad_()).sum().backward()
    assert relative_error(x.grad[0, 0], values.sum(0)) < 1e-5
    with pytest.raises(ValueError, match="96 inputs"):
        matrix.linear(torch.ones(1, 97))


@pytest.mark.parametrize("order", [[0] * 32, range(1, 33), range(-1, 31), range(31)])
def test_an_order_must_name_each_input_once(order):
    with pytest.raises(ValueError, match="inputs"):
        replace(round_to_nearest(torch.ones(2, 32), Scheme(4, 32, False)), input_order=torch.tensor(order).int())


@pytest.mark.parametrize("name", ["llama", "odd widths", "phi3", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize(("compute", "bound"), [("fp32", 3e-3), ("int8", 0.05)])
def test_the_native_path_puts_inputs_in_order(name, compute, bound, native_model, on_both_paths):
    model_type, overrides = MODELS[name]
    options = {"compute_dtype": compute, "group_size": 32}
    model = reorder(native_model(model_type, options, **overrides | {"tie_word_embeddings": False}), lambda _: 0)
    for ids in (token_ids(1, 1), token_ids(3, 100)):
        native, general = on_both_paths(lambda ids=ids: logits_of(model, ids))
        errors = (native - general).norm(dim=-1) / general.norm(dim=-1)
        # A token may sit on the edge between two experts.
        assert errors.quantile(0.97 if "moe" in name else 1) < bound


def test_neighbours_may_have_different_orders(native_model, on_both_paths):
    model = reorder(native_model(), lambda name: "k_proj" in name or 2 * ("up_proj" in name))
    assert relative_error(*on_both_paths(lambda: logits_of(model))) < 3e-3
