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
        (f"{DULL}\tdoes not recommend\t0\n{FINE}\twould recommend it\t1\n", "'1', '2', '3' hold the text"),
        ("go away\tnot nice at all\nthanks\tall very fine here\nget lost\tnot nice at all", "hold the text"),
        (f"word\tlabel\tnote\nbad\t0\t{DULL}\n", "'word', 'label', 'note' hold the text"),
        (f"title\tcontent\tlabel\n{FINE}\t{DULL}\t0\n", "hold the text"),
        (f"text\tsentence\tlabel\n{FINE}\t{DULL}\t0\n", "hold the text"),
        (f"text\tText\tlabel\n{FINE}\t{DULL}\t0\n", "hold the text"),
        (f"text\tcategory\tverdict\n{DULL}\tdrama\tbad\n", "'text', 'category', 'verdict' holds the label"),
        (f"text\tscore\tstars\n{DULL}\t0.9\t1\n", "holds the label"),
        (f"text\ttarget\tstance\n{DULL}\tfilms\tagainst\n", "holds the label"),
        (f"text\tlabel\tlabel\n{DULL}\t0\t1\n", "holds the label"),
        (f"id\ttext\n7\t{DULL}\n", "holds the label"),
    ],
)
def test_an_unclear_file_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read("a.tsv", content)


@pytest.mark.parametrize(
    ("row", "texts", "label"),
    [
        ({"text": DULL, "label": 0, "label_text": "does not recommend"}, ["text"], "label"),
        ({"note": "checked by second rater", "Text": "go away", "label": 0}, ["Text"], "label"),
        ({"category": "drama", "score": 0.5, "sentence": DULL, "labels": 0}, ["sentence"], "labels"),
        ({"idx": 0, "question": DULL, "sentence": FINE, "label": 0}, ["question", "sentence"], "label"),
        ({"hypothesis": DULL, "premise": FINE, "reason": FINE, "label": 0}, ["premise", "hypothesis"], "label"),
        ({"author": "Ann", "content": DULL, "label": 0}, ["content"], "label"),
        ({"review_id": "a7", "review": DULL, "sentiment": "very bad indeed"}, ["review"], "sentiment"),
        ({"": 0, "text": DULL, "stars": 4}, ["text"], "stars"),
    ],
)
def test_conventional_names_win_and_all_other_columns_are_named(read, row, texts, label):
    columns = read("a.tsv", "\t".join(row) + "\n" + "\t".join(map(str, row.values()))).columns
    assert (columns.texts, columns.label) == (texts, label)
    assert columns.unused == [name or "1" for name in row if name not in (*texts, label)]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.tsv", f"terrible\n{DULL}\n", {}),
        ("a.txt", f"terrible\n\n{DULL}\n", {}),
        ("a.tsv", f"terrible\n{DULL}\n", {"text_columns": ["2"]}),
        ("a.tsv", f"Kritik\nterrible\n{DULL}\n", {"text_columns": ["Kritik"]}),
        ("a.tsv", f"bad\tterrible\nbad\t{DULL}\n", {}),
        ("a.json", json.dumps({"text": ["terrible", DULL], "id": [1, 2]}), {}),
    ],
)
def test_each_text_of_a_test_file_is_read(tmp_path, name, content, keys):
    (tmp_path / name).write_text(content)
    assert read_examples(Workflow(test_file=str(tmp_path / name), **keys), "test").texts == [["terrible", DULL]]


def test_a_later_split_takes_the_columns_of_the_first(read, tmp_path):
    first = read("a.tsv", f"review\tstars\n{DULL}\t1\n").columns
    (tmp_path / "b.tsv").write_text(f"text\tlabel\treview\tstars\n{FINE}\t0\t{DULL}\t5\n")
    examples = read_examples(Workflow(validation_file=str(tmp_path / "b.tsv")), "validation", first)
    assert (examples.texts, examples.labels) == ([[DULL]], ["5"])


def test_the_label_is_never_an_input(read):
    with pytest.raises(ValueError, match="both a text and the label"):
        read("a.tsv", f"text\tmood\n{DULL}\tbad\n", text_columns=["text", "mood"], label_column="mood")


def test_row_numbers_are_no_labels():
    with pytest.raises(ValueError, match="a label of its own"):
        encoded(list(range(9)))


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
