"""Folders that earlier releases wrote. They stay here for good."""

import json
from pathlib import Path

import torch

from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.tiny import logits_of, relative_error


def test_a_folder_of_format_1_gives_the_logits_that_it_gave_then():
    folder = Path(__file__).with_name("format_1")
    assert json.loads((folder / "inc_config.json").read_text())["format_version"] == 1
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    assert relative_error(logits_of(INCModelForCausalLM.from_pretrained(folder))[0, -1], expected) < 0.02
