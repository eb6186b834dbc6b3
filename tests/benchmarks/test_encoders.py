import pytest

from benchmarks.encoders.cases import Case, calibration_sentences, make_cases, read_labelled
from benchmarks.encoders.table import markdown
from benchmarks.encoders.timing import Entrant, time_case
from tests.tiny import tiny_tokenizer


class ScriptedWorker:
    """Takes the given seconds, one a call, and labels each row by its first token."""

    def __init__(self, *seconds):
        self.seconds = iter(seconds)

    def call(self, method, batch, calls):
        return {"seconds": next(self.seconds), "labels": [row[0] for row in batch["input_ids"]]}


def test_each_batch_counts_at_its_best_round_and_each_case_at_the_peers_best_setting():
    fixed = Case("fixed", [{"input_ids": [[0]]}], calls=1, rounds=2)
    sentences = Case("all", [{"input_ids": [[0], [1]]}, {"input_ids": [[1], [1]]}], calls=1, rounds=2)
    warm_up = 0
    entrants = [
        Entrant("openvino", "dynamic shapes", ScriptedWorker(warm_up, 9, 8, warm_up, 5, 4, 2, 7), False),
        Entrant("openvino", "static shapes", ScriptedWorker(warm_up, 6, 7), True),
        Entrant("ours-static", "default", ScriptedWorker(warm_up, 4, 5, warm_up, 1, 3, 3, 1), False),
    ]
    for case in (fixed, sentences):
        time_case(case, entrants)
    text = markdown([fixed, sentences], entrants, labels=[0, 1, 1, 0])
    assert "| OpenVINO, static int8 | 6,000.0 | 6,000.0 | 75.00% |" in text
    assert "| optimum-inc, static int8, against OpenVINO | 1.50 x | 3.00 x |" in text
    assert "static shapes for fixed, dynamic shapes for all" in text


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
