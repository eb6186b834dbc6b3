import pytest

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
