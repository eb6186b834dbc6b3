import json

import pytest
import torch

from optimum.intel.neural_compressor.configuration.workflow import Workflow
from optimum.intel.neural_compressor.training.workflow.examples import Examples, read_examples
from optimum.intel.neural_compressor.training.workflow.labels import find_labels
from optimum.intel.neural_compressor.training.workflow.metrics import all_metrics

DULL, FINE = "long, and very dull", 'a "fine" film indeed'


@pytest.fixture
def read(tmp_path):
    def run(name, content, **keys):
        (tmp_path / name).write_text(content, encoding="utf-8", newline="")
        return read_examples(Workflow(train_file=str(tmp_path / name), **keys), "train")

    return run


def encoded(labels, head=None, given=None, names=None):
    examples = Examples("a.csv", [], labels, names)
    return find_labels(examples, given, head, scores=False).encode(examples)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", f"{DULL}\t0\n{FINE}\t1"),
        ("a.tsv", f"0\t{DULL}\n1\t{FINE}\n"),
        ("a.csv", f'id,Review,Label\n7,"{DULL}",0\n8,"a ""fine"" film indeed",1\n'),
        ("a.csv", f'\ufeffFilms;\r\n\r\ntext;stars\r\n{DULL};0,0\r\n"a ""fine"" film indeed";1,0\r\n;\r\n'),
        ("a.json", json.dumps({"data": [{"sentence": DULL, "label": False}, {"sentence": FINE, "label": True}]})),
        ("a.json", json.dumps({"text": DULL, "label": "Bad"}) + "\n" + json.dumps({"text": FINE, "label": "good "})),
    ],
)
def test_each_form_of_a_file_gives_the_same_examples(read, name, content):
    examples = read(name, content)
    assert examples.texts == [[DULL, FINE]] and encoded(examples.labels) == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it must hold rows"),
        (f"text\tlabel\n{DULL}\t0\n{FINE}\t\n", "example 2 has nothing in the column 'label'"),
        (f"7\t{DULL}\t0\n8\t{FINE}\t1\n", "label_column"),
        (f"{DULL}\t{DULL}\t{DULL}\t0\n", "text_columns"),
    ],
)
def test_an_unclear_file_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read("a.tsv", content)


def test_columns_can_be_named(read):
    examples = read("a.tsv", f"7\t{DULL}\t{FINE}\t0\n8\t{FINE}\t{DULL}\t1\n", text_columns=[3], label_column="4")
    assert (examples.texts, examples.labels) == ([[FINE, DULL]], ["0", "1"])


def test_labels_follow_the_outputs_of_a_trained_model():
    head = ["POSITIVE", "NEGATIVE"]
    assert encoded(["negative", "Positive", "1"], head) == [1, 0, 1]
    assert encoded([0, 1], head, names=["negative", "positive"]) == [1, 0]
    assert encoded(["neg", "pos"], head, given=["pos", "neg"]) == [1, 0]
    for unknown in (["neg", "pos"], [1, 2]):
        with pytest.raises(ValueError, match="list them in order as `labels`"):
            encoded(unknown, head)


def test_without_a_trained_model_numbers_are_in_order_and_fractions_are_scores():
    assert encoded(["10", "-1", "2"]) == [2, 0, 1]
    assert encoded(["1", "2,5"]) == [1, 2.5]
    with pytest.raises(ValueError, match="both numbers and 'N/A'"):
        encoded(["0", "1", "N/A"])


def test_a_slip_does_not_become_a_label():
    assert encoded(["caf\u00e9", "cafe\u0301", "tea"]) == [0, 0, 1]
    with pytest.raises(ValueError, match=r"Only one example of a\.csv has the label 'bad\.'"):
        encoded(["bad", "good"] * 5 + ["bad."])


def test_the_metrics_have_their_textbook_values():
    predicted, labels = torch.tensor([1, 1, 1, 0, 0, 0]), torch.tensor([1, 1, 0, 0, 0, 0])
    found = all_metrics(torch.eye(2)[predicted], labels)
    assert [found[name] for name in ("accuracy", "f1", "matthews_correlation")] == pytest.approx([5 / 6, 0.8, 0.5**0.5])
    found = all_metrics(torch.tensor([[1.0], [2], [2], [7]]), torch.tensor([1.0, 2, 3, 4]))
    assert [found[name] for name in ("pearson", "spearmanr", "mse")] == pytest.approx([9 / 110**0.5, 0.9**0.5, 2.5])
