import pytest

from benchmarks.encoders import Case, calibration_sentences, make_cases, measure
from benchmarks.training.sentences import read_labelled
from tests.tiny import tiny_tokenizer


class ScriptedWorker:
    """Takes the given seconds, one a call, and labels each row by its first token."""

    def __init__(self, *seconds):
        self.seconds = iter(seconds)

    def call(self, method, batch, calls):
        return next(self.seconds), [row[0] for row in batch["input_ids"]]


def test_each_batch_counts_at_its_best_round_and_each_case_at_the_peers_best_setting():
    fixed = Case("fixed", [{"input_ids": [[0]]}], calls=1, rounds=2)
    sentences = Case("all", [{"input_ids": [[0], [1]]}, {"input_ids": [[1], [1]]}], calls=1, rounds=2)
    warm_up = 0
    workers = {
        ("openvino", "dynamic shapes"): ScriptedWorker(warm_up, 9, 8, warm_up, 5, 4, warm_up, 2, 7),
        ("openvino", "static shapes"): ScriptedWorker(warm_up, 6, 7),
        ("ours-static", "default"): ScriptedWorker(warm_up, 4, 5, warm_up, 1, 3, warm_up, 3, 1),
    }
    theirs, ours = measure([fixed, sentences], workers, labels=[0, 1, 1, 0]).values()
    assert list(theirs.values()) == ["6,000.0 (static shapes)", "6,000.0 (dynamic shapes)", "75.00%"]
    assert list(ours.values()) == ["4,000.0", "1.50 x", "2,000.0", "3.00 x", "75.00%"]


def test_the_fixed_shapes_are_full_and_the_sentences_keep_their_order():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    sentences = ["the cat " * (1 + index % 5) for index in range(40)]
    short, long, padded = make_cases(sentences, tokenizer, rounds=1)
    assert short.batches[0]["attention_mask"] == [[1] * 32]
    assert long.batches[0]["attention_mask"] == [[1] * 128] * 8
    lengths = [[sum(row) for row in batch["attention_mask"]] for batch in padded.batches]
    assert lengths == [list(map(len, tokenizer(part).input_ids)) for part in (sentences[:32], sentences[32:])]


def test_no_scored_sentence_is_calibrated_on(tmp_path):
    (path := tmp_path / "train.tsv").write_text("good\t1\nbad\t0\n")
    assert calibration_sentences(path, scored=["good"]) == ["bad"]
    with pytest.raises(ValueError, match="also scored"):
        calibration_sentences(path, scored=["good", "bad"])


def test_a_line_without_a_label_is_named(tmp_path):
    (path := tmp_path / "dev.tsv").write_text("good\t1\nsentence\tlabel\n")
    with pytest.raises(ValueError, match="Line 2"):
        read_labelled(path)
