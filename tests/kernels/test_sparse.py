import random

import pytest
import torch

from optimum.intel.neural_compressor.kernels.int8 import Int8Matrix
from optimum.intel.neural_compressor.kernels.sparse import SparseMatrix
from optimum.intel.neural_compressor.weight import FLOAT_TYPES, QuantizedWeight
from tests.isas import using_threads
from tests.kernels.test_int8 import ROW, packed, random_scales
from tests.weights import random_weight


def pruned(outputs, inputs, density, block=4, scale_dtype=torch.float32):
    weight = random_weight(ROW, outputs, inputs, scale_dtype)
    kept = torch.rand(outputs, inputs, generator=torch.Generator().manual_seed(1)) < density
    kept = kept[torch.arange(outputs) // block]
    return QuantizedWeight.from_codes(ROW, weight.codes().where(kept, 128), weight.scales, None)


def test_sparse_products_of_any_shape_equal_the_dense_ones(isa):
    for seed in range(60):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        inputs, outputs = choose.choice([33, 64, 100, 320]), choose.choice([32, 34, 100])
        weight = pruned(outputs, inputs, choose.choice([0, 0.02, 0.2]), scale_dtype=choose.choice(FLOAT_TYPES))
        matrix = packed(weight, random_scales(choose, inputs))
        assert type(matrix) is SparseMatrix and torch.equal(matrix.unpack().words, weight.words)
        x, bias = torch.randn(choose.choice([1, 8, 9, 17, 33, 49, 64, 65, 130, 290]), inputs), torch.randn(outputs)
        with using_threads(choose.choice([1, 2, 3])):
            expected = Int8Matrix(matrix.unpack(), matrix.rounding, False).linear(x, bias)
            assert torch.allclose(matrix.linear(x, bias), expected, rtol=1e-5, atol=1e-5), seed


@pytest.mark.parametrize(("density", "block", "sparse"), [(0.2, 4, True), (0.7, 4, False), (0.2, 1, False)])
def test_the_sparse_kernel_is_chosen_only_where_most_whole_blocks_are_zero(density, block, sparse):
    weight = pruned(256, 256, density, block)
    matrix = packed(weight)
    assert isinstance(matrix, SparseMatrix) == sparse
    assert (matrix.nbytes < 0.4 * weight.words.nbytes) == sparse


def test_gradients_pass_through_a_sparse_layer():
    matrix, x = packed(pruned(32, 64, 0.2)), torch.randn(3, 64, requires_grad=True)
    matrix.linear(x).sum().backward()
    assert torch.allclose(x.grad, matrix.dequantize().sum(0).expand(3, 64), atol=1e-4)


def test_a_sparse_layer_compiles_without_a_break():
    matrix, x = packed(pruned(32, 64, 0.2)), torch.randn(3, 64)
    assert torch.allclose(torch.compile(matrix.linear, backend="aot_eager", fullgraph=True)(x), matrix.linear(x))
