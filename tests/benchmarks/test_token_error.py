import torch

from benchmarks.token_error import cells


def test_one_ruined_token_shows_in_the_worst_and_hardly_in_the_mean():
    exact = torch.tensor([1.0, 0.0]).repeat(4, 25, 1)
    found = exact.clone()
    found[2, 7] = torch.tensor([0.0, 1.0])
    assert list(cells(found, exact).values()) == ["0.9900", "0.000", "1 of 100", "0.9991"]
