import pickle
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.kernels.int8 import project_op
from optimum.intel.neural_compressor.kernels.matrix import Window, convolve_floats
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from optimum.intel.neural_compressor.weight import FLOAT_TYPES, InputScales, QuantizedWeight, Rounding, Scheme
from tests.isas import using_threads
from tests.tiny import relative_error
from tests.weights import random_weight

ROW = Scheme(8, -1, True)


def packed(weight, scales=None):
    scales = scales or InputScales()
    return pack(replace(weight, input_scales=scales), rounding=Rounding.STATIC if scales.scale else Rounding.TOKEN)


def rounded(x, scales):
    """Each row as docs/architecture.md says that it is rounded."""
    rows = x if scales.multipliers is None else x * scales.multipliers
    if scales.scale:
        scale, zero = torch.tensor(scales.scale), scales.zero_point
    else:
        low, high = rows.amin(-1, keepdim=True).clamp(max=0), rows.amax(-1, keepdim=True).clamp(min=0)
        scale = (high / 255 - low / 255).clamp(min=1e-30)
        zero = -128 - (low * (1 / scale)).round()
    return (((rows * (1 / scale)).round() + zero).clamp(-128, 127) - zero) * scale


def random_scales(choose, inputs=None):
    multipliers = torch.rand(inputs) + 0.5 if inputs and choose.random() < 0.5 else None
    return InputScales(multipliers, *choose.choice([(), (0.02, choose.randint(-128, 127))]))


def test_products_of_any_shape_equal_those_of_rounded_rows(isa):
    for seed in range(120):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        inputs, outputs = choose.choice([1, 7, 32, 67, 320]), choose.choice([1, 2, 31, 32, 33, 100])
        rows = seed + 1 if seed < 26 else choose.choice([1, 2, 40, 97, 200, 290])
        weight = random_weight(Scheme(8, -1, seed % 3 > 0), outputs, inputs, choose.choice(FLOAT_TYPES), seed)
        x, bias, scales = torch.randn(rows, inputs) + seed % 2, torch.randn(outputs), random_scales(choose, inputs)
        left, right = rounded(x, scales).double(), weight.dequantize().double()
        with using_threads(choose.choice([1, 2, 3])):
            result = packed(weight, scales).linear(x, bias)
        size = left.abs() @ right.abs().T + bias.abs()
        assert ((result - (left @ right.T + bias)).abs() <= 1e-5 * size + 1e-5).all(), seed


@pytest.mark.parametrize("code", [0, 255])
def test_weights_and_activations_at_full_range_do_not_saturate(isa, code):
    weight = QuantizedWeight.from_codes(ROW, torch.full((32, 4096), code), torch.ones(32, 1), None)
    x = torch.tensor([[127.0], [-128.0]]).expand(2, 4096)
    assert torch.equal(packed(weight, InputScales(scale=1)).linear(x), x @ weight.dequantize().T)


@pytest.mark.parametrize("scales", [InputScales(), InputScales(scale=0.1)], ids=["token", "static"])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(isa, scales):
    x = torch.randn(6, 70)
    x[0, 3], x[1, 69], x[2, 40], x[3, 0], x[4] = torch.nan, torch.inf, -torch.inf, -torch.nan, 0
    y = packed(random_weight(ROW, 40, 70), scales).linear(x)
    assert y[:4].isnan().all() and not y[4].any() and y[5].isfinite().all()


def test_convolutions_of_any_geometry_equal_those_of_rounded_windows(isa):
    for seed in range(24):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        axes, channels = 1 + seed % 2, choose.choice([5, 32, 64])
        window = Window(*(tuple(choose.choices(each, k=axes)) for each in ([1, 2, 3], [1, 1, 2], [0, 1, 2], [1, 1, 2])))
        weight = random_weight(Scheme(8, -1, seed % 3 > 0), 40, channels * torch.Size(window.size).numel(), seed=seed)
        x = torch.randn(choose.choice([1, 3]), channels, *choose.choices([5, 9, 14], k=axes))
        bias, scales = torch.randn(40), random_scales(choose, weight.inputs)
        # Convolving with the identity gives the pixels under each window.
        rows = convolve_floats(x.double(), torch.eye(weight.inputs), None, window).movedim(1, -1).float()
        expected = F.linear(rounded(rows, scales), weight.dequantize(), bias).movedim(-1, 1)
        result = packed(weight, scales).convolve(x, bias, window)
        assert result.shape == expected.shape and relative_error(result, expected) < 1e-5, seed


def test_a_convolution_refuses_inputs_that_do_not_fit():
    filters = MatrixTensor([packed(random_weight(ROW, 32, 9 * 32))], torch.float32, window=(3, 3))
    assert filters.shape == (32, 32, 3, 3)
    with pytest.raises(ValueError, match="of 32 channels"):
        F.conv2d(torch.ones(1, 64, 8, 8), filters)
    with pytest.raises(ValueError, match="smaller than the window"):
        F.conv2d(torch.ones(1, 32, 2, 8), filters)


def test_a_smoothed_matrix_stands_for_its_codes_times_the_multipliers():
    weight, scales = random_weight(ROW, 40, 64), InputScales(torch.rand(64) + 0.5, 0.05, 3)
    matrix, values = packed(weight, scales), weight.dequantize() * scales.multipliers
    assert torch.allclose(matrix.dequantize(), values)
    x = torch.randn(3, 64, requires_grad=True)
    matrix.linear(x).sum().backward()
    assert torch.allclose(x.grad, values.sum(0).expand(3, 64), atol=1e-4)
    assert torch.equal(pickle.loads(pickle.dumps(matrix)).linear(x), matrix.linear(x))


def test_layers_and_convolutions_compile_without_a_break():
    matrix = packed(random_weight(ROW, 32, 96), InputScales(scale=0.05))

    def run(x):
        return matrix.linear(x.flatten(1)) + matrix.convolve(x, None, Window((3,), (1,), (0,), (1,)))[..., 0]

    x = torch.randn(2, 32, 3)
    assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))
    with pytest.raises(ValueError, match="not the parts"):
        project_op(x.flatten(1), None, matrix.data, matrix.layout, torch.ones(3), None, 0.0, 0)


@pytest.mark.parametrize(
    ("scheme", "scales", "rounding"),
    [
        (Scheme(4, -1, True), InputScales(), Rounding.TOKEN),
        (ROW, InputScales(), Rounding.STATIC),
        (ROW, InputScales(scale=1), Rounding.TOKEN),
    ],
)
def test_a_rounding_that_does_not_fit_its_weight_is_refused(scheme, scales, rounding):
    with pytest.raises(ValueError, match="rounding"):
        pack(replace(random_weight(scheme, 4, 64), input_scales=scales), rounding=rounding)
