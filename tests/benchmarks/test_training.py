import json
import sys

import pytest

from benchmarks.training import cut, sparse, student
from tests.tiny import tiny_tokenizer
from tests.training.runs import classifier, sparsity


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for part in (classifier(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (data := tmp_path / "data.tsv").write_text("".join(f"film number {i}\t{i % 2}\n" for i in range(8)))

    def main(script, *flags):
        usual = [
            "--train",
            data,
            *(["--score", data] if script is not cut else []),
            "--output",
            tmp_path / "out",
            "--teacher",
            tmp_path / "model",
        ]
        monkeypatch.setattr(sys, "argv", ["", *map(str, [*usual, *flags])])
        script.main()
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('{"')]

    return main


def test_the_sparse_model_is_trained_in_pieces_and_scored_from_its_folders(run, tmp_path):
    assert [row["model"] for row in run(sparse, "--minutes", 0)] == ["sparse, after 1 of 2 steps"]
    assert [row["model"] for row in run(sparse)] == ["dense-float", "dense-int8", "sparse-float", "sparse-int8"]
    saved = type(classifier()).from_pretrained(tmp_path / "out" / "sparse-float")
    assert sparsity(saved) == pytest.approx(0.8, abs=1e-3)


def test_the_student_is_trained_both_ways(run, tmp_path):
    rows = run(student, "--student", tmp_path / "model", "--layers", 1, "--seeds", 5)
    assert [(row["student"], row["seed"]) for row in rows] == [("alone", 5), ("distilled", 5)]


def test_the_cut_model_is_timed_beside_the_whole_one(run):
    rows = run(cut, "--channels", "intermediate")
    assert [row["model"] for row in rows] == ["whole-float", "whole-int8", "cut-float", "cut-int8"]
    assert rows[2]["MB"] < rows[0]["MB"]
