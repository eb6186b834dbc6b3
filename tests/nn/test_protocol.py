"""What any module or tensor can be asked, in memory and through files."""

import inspect
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils._pytree import tree_map_only

from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.nn.kinds import KINDS, layer_of
from tests.tiny import logits_of, relative_error, token_ids

# These tell of a tensor's memory or class, or give values that can't be compared.
NOT_OF_VALUES = {
    "data_ptr",
    "const_data_ptr",
    "storage",
    "storage_type",
    "untyped_storage",
    "bernoulli",
    "type",
    "to_mkldnn",
}


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["linear", "transposed", "experts", "convolution"])
@pytest.mark.slow
def test_each_method_of_a_tensor_gives_what_the_float_one_gives_or_is_refused_as_quantized(kind):
    weight, checked = layer_of(kind)[0].weight, 0
    for name in sorted({name for name in dir(torch.Tensor) if not name.startswith("_")} - NOT_OF_VALUES):
        for arguments in [(), (0,), (0, 1), (weight.dequantize().flip(0),)]:

            def use(tensor, name=name, arguments=arguments):
                part = getattr(tensor, name)
                return part(*arguments) if inspect.isroutine(part) else part

            try:
                expected = use(weight.dequantize())
            except Exception:
                continue
            try:
                found = use(weight.clone())
            except (RuntimeError, ValueError) as error:
                assert "quantized weight" in str(error) and (name.endswith("_") or name == "module_load"), name
                continue
            if isinstance(expected, torch.Tensor | tuple | list) and not name.startswith("new"):
                found = tree_map_only(MatrixTensor, MatrixTensor.dequantize, found)
                found = tree_map_only(torch.Tensor, lambda each: getattr(each, "plain", each), found)
                torch.testing.assert_close(found, expected, equal_nan=True, rtol=0.05, atol=0.05, msg=name)
                checked += 1
    assert checked > 300


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_runs_after_share_memory_and_after_being_sent(kind):
    layer, x = layer_of(kind)
    expected = layer(x)
    layer.share_memory()
    assert all(parameter.is_shared() for parameter in layer.parameters())
    sent = pickle.loads(ForkingPickler.dumps(layer))
    assert torch.equal(layer(x), expected) and torch.equal(sent(x), expected)
    with pytest.raises(RuntimeError, match="share_memory"):
        layer.load_state_dict(layer_of(kind, seed=1)[0].state_dict())


@pytest.mark.slow
def test_a_shared_model_runs_here_and_in_a_new_process(quantized):
    model = quantized()
    expected = logits_of(model)
    with torch.multiprocessing.get_context("spawn").Pool(1) as worker:
        assert relative_error(worker.apply(logits_of, (model.share_memory(),)), expected) < 1e-6
    assert torch.equal(logits_of(model), expected)


@pytest.mark.parametrize("options", [{}, {"mmap": True, "map_location": "cpu"}])
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_loads_with_weights_only(kind, options, tmp_path):
    (layer, x), other = layer_of(kind), layer_of(kind, seed=1)[0]
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True, **options))
    assert type(other.weight.matrices[0]) is type(layer.weight.matrices[0]) and torch.equal(other(x), layer(x))


def test_a_state_dict_loads_into_a_float_layer():
    layer, plain = layer_of("linear")[0], nn.Linear(64, 32)
    plain.load_state_dict(layer.state_dict())
    assert type(plain.weight) is nn.Parameter and torch.equal(plain.weight, layer.weight.dequantize())


def test_a_file_that_torch_load_can_not_give_whole_is_refused():
    weight = layer_of("linear")[0].weight
    with pytest.raises(ValueError, match="map_location='meta'"):
        torch.load(saved(weight), map_location="meta")
    with pytest.raises(ValueError, match="_use_new_zipfile_serialization"):
        torch.load(saved(weight, _use_new_zipfile_serialization=False))
    data, codes = saved(weight).getvalue(), weight.matrices[0].unpack().words.numpy().tobytes()
    with pytest.raises(ValueError, match="damaged"):
        torch.load(io.BytesIO(data.replace(codes, bytes(len(codes)))))


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, path: save_file(layer.state_dict(), path),
        lambda layer, path: save_model(layer, path),
        lambda layer, path: torch.from_dlpack(layer.weight),
        lambda layer, path: layer.weight.detach().cpu().contiguous().data_ptr(),  # As torch.onnx reads a weight.
        lambda layer, path: layer.weight.untyped_storage().share_memory_(),
        lambda layer, path: layer.weight.untyped_storage().fill_(0),
        lambda layer, path: torch.save(layer.weight.untyped_storage().cpu(), path),
    ],
)
def test_what_needs_float_values_in_memory_is_refused(use, tmp_path):
    with pytest.raises(RuntimeError, match=r"quantized weight.*save_pretrained"):
        use(layer_of("linear")[0], str(tmp_path / "file"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_float_tensor_does_not_take_a_packed_weight_as_its_data(mode):
    weight, plain = layer_of("linear")[0].weight, nn.Parameter(torch.ones(32, 64))
    with mode(), pytest.raises(RuntimeError, match=r"weight\.dequantize\(\)"):
        plain.data = weight.data
    assert plain.sum() == plain.numel()
    plain.data = weight[:]
    assert torch.equal(plain, weight.dequantize())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        parametrizations.weight_norm,
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(32, 64))),
    ],
)
def test_a_layer_whose_weight_is_replaced_runs_as_a_float_one(change):
    (layer, x), plain = layer_of("linear"), nn.Linear(64, 32)
    plain.load_state_dict(layer.state_dict())
    change(layer), change(plain)
    assert torch.allclose(layer(x), plain(x), atol=1e-5) and "float" in repr(layer)


def test_a_model_in_float64_runs_on_float_copies_and_says_so(quantized, general_path, notices):
    model = quantized(compute_dtype="fp32")
    expected, found = logits_of(model), logits_of(model.double())
    assert found.dtype == torch.float64 and relative_error(found, expected) < 1e-5
    assert any("temporary float copy" in notice for notice in notices())


def test_swapping_parameters_keeps_them_packed(quantized, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, other = quantized(), quantized(bits=8)
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits_of(model), logits_of(other))
    assert isinstance(model.to(torch.bfloat16).lm_head.weight, MatrixTensor)


def test_functional_call_runs_the_weights_that_it_is_given(quantized):
    model, other = quantized(), quantized(bits=8)
    with torch.no_grad():
        found = torch.func.functional_call(model, dict(other.named_parameters()), (token_ids(),)).logits
    assert torch.equal(found, logits_of(other)) and not torch.equal(found, logits_of(model))


def test_the_transforms_of_torch_func_see_the_float_values():
    layer, x = layer_of("linear")
    values = layer.weight.dequantize()
    assert torch.allclose(torch.vmap(layer)(x), x @ values.T + layer.bias, atol=1e-5)
    assert torch.equal(torch.func.jacrev(layer)(x[0]), values)
    assert torch.allclose(torch.func.jvp(layer, (x,), (x,))[1], x @ values.T, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_an_input_that_is_not_plain_memory_is_right_or_refused():
    layer, x = layer_of("linear")
    assert torch.equal(layer(torch._neg_view(x)), layer(-x))
    assert torch.equal(layer(torch._efficientzerotensor(x.shape)), layer(0 * x))
    for odd in (x.to_sparse(), torch.nested.nested_tensor([x, x])):
        with pytest.raises(TypeError, match="dense"):
            layer(odd)
