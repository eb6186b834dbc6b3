import json

import pytest
import torch

from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.conversion.ranks import CASES, quantize
from tests.tiny import logits_of, relative_error, tiny_model, token_ids
from tests.torchrun import run_two_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """What two processes saved, and what each of them noted."""
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks("tests.conversion.ranks", folder)
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_what_one_does(case, shared, tmp_path):
    folder, ranks = shared
    alone, together = quantize(case, tmp_path)[0], INCModelForCausalLM.from_pretrained(folder / case)
    assert ranks[0][case]["logits"] == ranks[1][case]["logits"]
    assert together.quantization_report == alone.quantization_report and not list(folder.glob("*.unfinished"))
    if case in ("rtn", "one batch"):  # Elsewhere sums are taken in another order, and some roundings flip.
        assert torch.equal(logits_of(together), logits_of(alone))
    ids = token_ids(8, 32)
    expected = logits_of(tiny_model(CASES[case][0]), ids)
    errors = [relative_error(logits_of(model, ids), expected) for model in (together, alone)]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_the_samples_and_the_layers_are_split(shared, tmp_path):
    tokens, solved = quantize("gptq", tmp_path)[1]
    work = [rank["gptq"]["work"] for rank in shared[1]]
    assert [own for own, _ in work] == [tokens / 2] * 2
    assert sum(own for _, own in work) == solved and all(own for _, own in work)
