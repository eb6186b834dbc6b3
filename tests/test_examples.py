import runpy
import sys
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_example_quantizes_saves_and_answers(float_folder, tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    monkeypatch.setattr(sys, "argv", ["example", str(float_folder), str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "quantize_and_generate.py"), run_name="__main__")
    report, _, answer = capsys.readouterr().out.partition("Answer:")
    assert "by gptq" in report and answer.strip()
    assert (tmp_path / "model.safetensors").exists()
