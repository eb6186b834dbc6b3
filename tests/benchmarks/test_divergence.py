import math

import numpy as np
import pytest

from benchmarks.harness.divergence import mean_divergences, read_windows
from tests.tiny import tiny_tokenizer


def test_windows_are_the_first_eight_runs_of_512_tokens(float_folder, tmp_path):
    (path := tmp_path / "text.txt").write_text(text := " ".join(map(str, range(1300))))
    tokens = tiny_tokenizer().encode(text[:4096], add_special_tokens=False)
    assert read_windows(float_folder, path) == np.reshape(tokens, (8, 512)).tolist()
    path.write_text(text[:4095])
    with pytest.raises(ValueError, match="at least 4096"):
        read_windows(float_folder, path)


def test_divergence_runs_from_the_reference_and_counts_only_positions_256_to_510():
    reference = np.zeros((512, 2), dtype=np.float32)
    inside, outside = reference.copy(), reference.copy()
    inside[[256, 510], 0] = math.log(9)
    outside[[255, 511], 0] = math.log(9)
    engines = {"inside": lambda _: inside, "outside": lambda _: outside}
    means = mean_divergences(lambda _: reference, engines, [[0] * 512] * 2)
    one_position = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert means == pytest.approx({"inside": 2 * one_position / 255, "outside": 0})
