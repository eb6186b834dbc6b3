"""Choosing one option for each of many items, for the least total cost within a number of bytes."""

import numpy as np


def allocate(sizes: list[list[int]], costs: list[list[float]], budget: int) -> list[int]:
    """The index of each item's option. The smallest options together must fit.

    From the smallest, it always takes the step that saves most for each added byte, among those that still fit.
    """
    width = max(map(len, sizes))
    size, cost = (np.array([[*row, *row[:1] * (width - len(row))] for row in rows], float) for rows in (sizes, costs))
    items = np.arange(len(size))
    chosen = np.lexsort((cost, size))[:, 0]
    while True:
        added, saved = size - size[items, chosen, None], cost[items, chosen, None] - cost
        usable = (saved > 0) & (added <= budget - size[items, chosen].sum())
        if not usable.any():
            return chosen.tolist()
        item, option = np.unravel_index(np.where(usable, saved / np.maximum(added, 0.5), -1).argmax(), size.shape)
        chosen[item] = option
