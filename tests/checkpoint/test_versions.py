"""Folders that earlier releases wrote. They stay here for good."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForAudioClassification

from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.tiny import logits_of, relative_error


def test_a_folder_of_format_1_gives_the_logits_that_it_gave_then():
    folder = Path(__file__).with_name("format_1")
    assert json.loads((folder / "inc_config.json").read_text())["format_version"] == 1
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    assert relative_error(logits_of(INCModelForCausalLM.from_pretrained(folder))[0, -1], expected) < 0.02


def test_a_folder_of_format_2_with_static_smoothed_convolutions_gives_the_logits_that_it_gave_then():
    folder = Path(__file__).with_name("format_2")
    assert json.loads((folder / "inc_config.json").read_text())["format_version"] == 2
    features = torch.arange(4 * 32 * 16.0).square().remainder(17).sub(8).div(8).view(4, 32, 16)
    with torch.no_grad():
        logits = AutoModelForAudioClassification.from_pretrained(folder)(features).logits
    assert relative_error(logits, torch.tensor(json.loads((folder / "logits.json").read_text()))) < 0.01


@pytest.mark.parametrize("kind", ["ordered", "smoothed"])
def test_a_folder_of_format_3_gives_the_logits_that_it_gave_then(kind):
    folder = Path(__file__).with_name("format_3") / kind
    assert json.loads((folder / "inc_config.json").read_text())["format_version"] == 3
    logits = logits_of(INCModelForCausalLM.from_pretrained(folder), torch.arange(3, 11)[None])[0, -1]
    assert relative_error(logits, torch.tensor(json.loads((folder / "logits.json").read_text()))) < 0.02
