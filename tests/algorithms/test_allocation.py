import itertools
import random

import pytest

from optimum.intel.neural_compressor.algorithms.allocation import allocate


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_fits_and_is_within_one_step_of_the_best(seed):
    random.seed(seed)
    sizes = [[bits * weights for bits in (2, 3, 4, 5, 8)[: random.randint(1, 5)]] for weights in (3, 4, 4, 5, 7)]
    costs = [[scale * 4.0**-index for index in range(len(row))] for row in sizes for scale in [random.uniform(1, 50)]]
    budget = random.randint(sum(map(min, sizes)), sum(map(max, sizes)))

    def total(table, choice):
        return sum(row[index] for row, index in zip(table, choice, strict=True))

    chosen = allocate(sizes, costs, budget)
    choices = itertools.product(*(range(len(row)) for row in sizes))
    tighter = [total(costs, choice) for choice in choices if total(sizes, choice) <= max(budget - 7, 46)]
    assert total(sizes, chosen) <= budget and total(costs, chosen) <= min(tighter)
