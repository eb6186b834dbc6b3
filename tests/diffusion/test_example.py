import runpy
import sys
from pathlib import Path

from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples" / "text_to_image.py"


def test_the_example_quantizes_saves_and_draws(float_pipeline_folder, tmp_path, monkeypatch, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\na dog\na cow\n")
    flags = ["--prompts", prompts, "--num-samples", 2, "--steps", 2, "--image", tmp_path / "image.png"]
    monkeypatch.setattr(sys, "argv", list(map(str, ["example", float_pipeline_folder, tmp_path / "out", *flags])))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    report = capsys.readouterr().out
    assert "static inputs" in report and "Calibrated on 2 samples" in report
    with Image.open(tmp_path / "image.png") as image:
        assert image.size == (16, 16) and len(image.getcolors()) > 100
