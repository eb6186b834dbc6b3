import pytest
import torch
from safetensors.torch import load_file

from optimum.intel.neural_compressor import INCModelForSequenceClassification
from tests.tiny import logits_of, relative_error
from tests.torchrun import run_two_ranks
from tests.training.ranks import CASES, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks("tests.training.ranks", folder)
    return folder


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", CASES)
def test_two_processes_agree_and_give_what_one_does(way, case, shared, tmp_path):
    first, *others = (load_file(shared / way / case / f"{run}.safetensors") for run in ("whole0", "whole1", "resumed1"))
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    alone = train(case, tmp_path)
    together, single = (
        INCModelForSequenceClassification.from_pretrained(each) for each in (shared / way / case, tmp_path)
    )
    if case == "int8":  # Each process rounds by the range that it has seen so far, so they differ a little.
        assert relative_error(logits_of(together), logits_of(single)) < 0.1
    else:
        torch.testing.assert_close(first, alone, atol=1e-4, rtol=0)
        assert relative_error(logits_of(together), logits_of(single)) < 1e-3
