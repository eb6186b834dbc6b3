import math

import numpy as np
import pytest

from benchmarks.divergence import mean_divergences, split_windows


def test_windows_are_the_first_eight_runs_of_512_tokens():
    windows = split_windows(list(range(5000)))
    assert windows == np.arange(4096).reshape(8, 512).tolist()


def test_a_short_text_is_refused_with_the_length_needed():
    with pytest.raises(ValueError, match="at least 4096"):
        split_windows(list(range(4095)))


def test_divergence_runs_from_the_reference_and_counts_only_positions_256_to_510():
    reference = np.zeros((512, 2), dtype=np.float32)
    inside, outside = reference.copy(), reference.copy()
    inside[[256, 510], 0] = math.log(9)
    outside[[255, 511], 0] = math.log(9)
    engines = {"inside": lambda _: inside, "outside": lambda _: outside}
    means = mean_divergences(lambda _: reference, engines, [[0] * 512] * 2)
    one_position = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert means == pytest.approx({"inside": 2 * one_position / 255, "outside": 0})
