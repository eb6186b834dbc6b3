import pytest

from benchmarks import aware_training_language, aware_training_sentences
from benchmarks.training import cut, sparse, student
from optimum.intel.neural_compressor import INCModelForCausalLM
from tests.tiny import tiny_tokenizer
from tests.training.runs import classifier, sparsity

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, printed):
    monkeypatch.chdir(tmp_path)
    for part in (classifier(), tiny_tokenizer()):
        part.save_pretrained("model")
    (tmp_path / "data.tsv").write_text("".join(f"film number {i}\t{i % 2}\n" for i in range(8)))

    def main(script, flags=""):
        script.main(
            f"--train data.tsv --output out --teacher model {'--score data.tsv' * (script is not cut)} {flags}".split()
        )
        return printed()

    return main


def test_the_sparse_model_is_trained_in_pieces_and_scored_from_its_folders(run):
    assert [row["Model"] for row in run(sparse, "--minutes 0")] == ["sparse, after 1 of 2 steps"]
    assert [row["Model"] for row in run(sparse)] == ["dense-float", "dense-int8", "sparse-float", "sparse-int8"]
    assert sparsity(type(classifier()).from_pretrained("out/sparse-float")) == pytest.approx(0.8, abs=1e-3)


def test_the_student_is_trained_both_ways(run):
    rows = run(student, "--student model --layers 1 --seeds 5")
    assert [(row["Student"], row["Seed"]) for row in rows] == [("alone", "5"), ("distilled", "5")]


def test_the_cut_model_is_smaller_than_the_whole_one(run):
    sizes = {row["Model"]: float(row["Tensors, MB"]) for row in run(cut, "--channels intermediate")}
    assert sizes["cut-int8"] < sizes["whole-int8"] < sizes["cut-float"] < sizes["whole-float"]


def test_the_classifier_is_scored_three_ways(run):
    scores = {row["Model"]: row["data.tsv"] for row in run(aware_training_sentences, "--steps 1")}
    assert scores["float"] == scores["in training"] == scores["saved"]


def test_the_language_model_is_saved_once_its_pieces_are_done(float_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(200))))
    flags = "--text a.txt --output out --steps 2 --seq-len 8 --minutes 0"
    aware_training_language.main(["--model", str(float_folder), *flags.split()])
    assert not (tmp_path / "out/config.json").exists()
    aware_training_language.main(["--model", str(float_folder), *flags.split()])
    assert INCModelForCausalLM.from_pretrained("out").quantization_config.bits == 3
