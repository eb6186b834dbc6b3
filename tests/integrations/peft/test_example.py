import re
import runpy
import sys
from pathlib import Path


def test_the_example_learns_and_the_merged_model_keeps_it(base_folder, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "notes.txt").write_text("One fish, two fish. " * 10)
    flags = [base_folder, text, tmp_path / "out", "--steps", 8, "--length", 20]
    monkeypatch.setattr(sys, "argv", ["lora", *map(str, flags)])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "lora.py"), run_name="__main__")
    before, adapted, merged = map(float, re.findall(r"Loss [\w ]+: ([\d.]+)", capsys.readouterr().out))
    assert adapted < before - 0.05 and merged < before - 0.8 * (before - adapted)
    assert "| Adapters merged | 1 |" in (tmp_path / "out" / "merged" / "README.md").read_text()
