import json

import pytest
import torch

from optimum.intel.neural_compressor.data.windows import token_windows

LONG = "the river rose again"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"notes": LONG, "Text": "hi there"}, "hi there"),
        ({"code": "def f(): return x + y", "notes": LONG}, "def f(): return x + y"),
        ({"code": "A12", "description": LONG}, LONG),
        ({"id": 1, "author": "Ann Lee", "url": "a.example/b/c", "review": LONG}, LONG),
        ({"label": "pos", "评论": "这部电影真的非常好看"}, "这部电影真的非常好看"),
        ({"id": "7", "word": "river bank"}, "river bank"),
    ],
)
def test_a_known_name_or_the_only_textual_column_is_chosen(text_of, row, expected):
    assert text_of([row]) == expected


def test_two_textual_columns_need_a_choice(text_of):
    rows = [{"question": "why did it move", "answer": LONG}]
    with pytest.raises(ValueError, match=r"'question', 'answer'.*`dataset_column` \(`--dataset-column`\)"):
        text_of(rows)
    with pytest.raises(ValueError, match="no column 'reply', only 'question', 'answer'"):
        text_of(rows, "reply")
    assert text_of(rows, "Answer") == LONG


def test_empty_cells_are_skipped_but_text_under_another_name_is_not(text_of):
    assert text_of([{"text": None}, {"text": "a"}, {"text": float("nan")}, {"id": 3}, {"text": "b"}]) == "a\n\nb"
    with pytest.raises(ValueError, match="but no 'text'"):
        text_of([{"text": "a"}, {"body": LONG}])


def test_each_column_that_is_not_read_is_named_once_however_late_it_comes(text_of, notices):
    rows = [{"prompt": LONG, "completion": LONG, "empty": None}] * 200 + [{"prompt": LONG, "late": 1}]
    text_of(rows)
    assert [notice.partition("does not use ")[2] for notice in notices()] == [
        "'completion', only 'prompt'.",
        "'late', only 'prompt'.",
    ]


def test_nothing_is_said_of_rows_that_are_read_whole(text_of, notices):
    text_of([{"text": LONG}])
    text_of([{"input_ids": [5, 6], "attention_mask": [1, 1]}])
    assert not notices()


def test_what_stands_beside_token_ids_is_named(text_of, notices):
    text_of([{"input_ids": [5, 6], "pixel_values": torch.ones(3)}])
    text_of([(torch.tensor([5, 6]), torch.tensor(1))])
    assert "not use 'pixel_values'" in notices()[0] and "only the first" in notices()[1]


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_tools_and_the_keys_of_a_turn_reach_a_template_that_reads_them_or_are_named(chat_tokenizer, notices, stored):
    turn = {"from": "gpt", "value": "uphill", "thinking": "river"}
    rows = [{"conversations": [turn], "tools": stored([{"name": "map"}])}]

    def read():
        return chat_tokenizer.decode(token_windows(rows, chat_tokenizer, 1, 99)[0])

    plain, chat_tokenizer.chat_template = chat_tokenizer.chat_template, "{{ tools[0].name }} {{ messages[0].thinking }}"
    assert read() == "<s>map river" and not notices()
    chat_tokenizer.chat_template = plain
    assert read() == "<s>[assistant]uphill"
    assert "not use 'tools'" in notices()[0] and "not use 'thinking'" in notices()[1]
