from unittest.mock import Mock

import datasets
import pytest

ROWS = datasets.Dataset.from_dict({"label": [0, 1], "text": ["the river", "the town"]})
OTHER = datasets.Dataset.from_dict({"text": ["not this"]})


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", Mock())
    return datasets.load_dataset


@pytest.mark.parametrize(
    "dataset",
    [
        ROWS,
        ROWS.to_iterable_dataset(),
        ROWS.to_pandas(),
        ROWS.to_dict(),
        ROWS["text"],
        datasets.DatasetDict(test=OTHER, train=ROWS),
        datasets.DatasetDict(validation=ROWS),
    ],
)
def test_loaded_datasets_are_read_in_order(text_of, dataset):
    assert text_of(dataset) == "the river\n\nthe town"


def test_several_splits_without_a_train_split_need_a_choice(text_of):
    with pytest.raises(ValueError, match="one of its splits: validation, test"):
        text_of(datasets.DatasetDict(validation=ROWS, test=OTHER))


@pytest.mark.parametrize("name", ["owner/pile-10k", "owner/corpus-v1.5", "corpus"])
def test_a_hub_name_is_streamed_and_shuffled(text_of, hub, name):
    hub.return_value.shuffle.return_value = ROWS
    assert text_of(name) == "the river\n\nthe town"
    hub.assert_called_once_with(name, split="train", streaming=True)
    hub.return_value.shuffle.assert_called_once_with(seed=42)


def test_an_unreachable_hub_name_is_one_line(text_of, hub):
    hub.side_effect = RuntimeError("no route\nand a long explanation")
    with pytest.raises(OSError, match=r"^Can't read 'owner/name'.*\(no route\).*local file[^\n]*$"):
        text_of("owner/name")


@pytest.mark.parametrize("name", ["notes.txt", "data/a.jsonl", "a.xlsx", "./notes", "a/b/c", "", "some text " * 50])
def test_a_missing_file_is_never_looked_for_on_the_hub(text_of, hub, name):
    with pytest.raises(FileNotFoundError, match="no such file"):
        text_of(name)
    hub.assert_not_called()
