import json
import sys

from benchmarks import aware_training_language, aware_training_sentences
from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.tiny import tiny_tokenizer
from tests.training.quantization.runs import classifier


def test_the_classifier_is_scored_three_ways(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in (classifier(), tiny_tokenizer()):
        part.save_pretrained("float")
    (tmp_path / "a.tsv").write_text("dull\t0\nfine\t1\n")
    flags = "--teacher float --train a.tsv --score a.tsv --output out --steps 1"
    monkeypatch.setattr(sys, "argv", ["benchmark", *flags.split()])
    aware_training_sentences.main()
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores["float"] == scores["in training"] == scores["saved"]


def test_the_language_model_is_saved_once_its_pieces_are_done(float_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(200))))
    flags = "--text a.txt --output out --steps 2 --seq-len 8 --minutes 0"
    monkeypatch.setattr(sys, "argv", ["benchmark", "--model", str(float_folder), *flags.split()])
    aware_training_language.main()
    assert not (tmp_path / "out/config.json").exists()
    aware_training_language.main()
    assert INCModelForCausalLM.from_pretrained("out").quantization_config.bits == 3
