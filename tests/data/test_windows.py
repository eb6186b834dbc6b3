import itertools
import logging

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from optimum.intel.neural_compressor.data.windows import token_windows

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]


def lists(*args, **kwargs):
    return [window.tolist() for window in token_windows(*args, **kwargs)]


@pytest.mark.parametrize(("count", "length"), [(1, 2), (7, 33), (40, 512), (10**9, 1000)])
def test_a_text_file_is_cut_as_if_it_were_tokenized_whole(tmp_path, plain_tokenizer, count, length):
    text = "\n" + "".join(" internationalization" * (i % 11) + " é\n" * (i % 2) for i in range(3000))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    expected = torch.tensor(plain_tokenizer(text)["input_ids"]).split(length)[:count]
    assert lists(tmp_path / "a.txt", plain_tokenizer, count, length) == [window.tolist() for window in expected]


def test_short_rows_fill_whole_windows_and_no_more_is_read(plain_tokenizer):
    windows = token_windows(itertools.repeat("the river"), plain_tokenizer, 3, 8)
    assert [(window.shape, window.dtype) for window in windows] == [((8,), torch.int64)] * 3
    assert torch.cat(windows).tolist() == plain_tokenizer("the river\n\n" * 20)["input_ids"][:24]


def test_long_text_does_not_warn(plain_tokenizer, caplog):
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    try:
        token_windows(["the river " * 100], plain_tokenizer, 2, 64)
    finally:
        logger.removeHandler(caplog.handler)
    assert not caplog.records


def test_a_last_window_is_kept_only_if_it_predicts_a_token():
    assert lists([[5, 6, 7, 8, 9]], None, 9, 3) == [[5, 6, 7], [8, 9]]
    assert lists([[5, 6, 7, 8]], None, 9, 3) == [[5, 6, 7]]


def test_every_window_starts_with_one_bos_if_the_tokenizer_adds_it(chat_tokenizer):
    assert [chat_tokenizer.decode(w) for w in lists(["12345"], chat_tokenizer, 9, 3)] == ["<s>12", "<s>34", "<s>5"]
    assert lists([[1, 5, 6], [1, 7, 8]], chat_tokenizer, 9, 3) == [[1, 5, 6], [1, 7, 8]]


@pytest.mark.parametrize(
    "dataset",
    [
        [CHAT],
        CHAT,
        [{"prompt": "hi", "messages": CHAT}],
        [{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}],
    ],
)
def test_chats_go_through_the_template(chat_tokenizer, dataset):
    assert chat_tokenizer.decode(lists(dataset, chat_tokenizer, 1, 99)[0]) == "<s>[user]hi[assistant]hello"


def test_chats_need_a_template_that_accepts_them(plain_tokenizer):
    with pytest.raises(ValueError, match="need a tokenizer with a chat template"):
        token_windows([CHAT], plain_tokenizer, 1, 8)
    plain_tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match="roles must alternate"):
        token_windows([CHAT], plain_tokenizer, 1, 8)


PADDED = {"input_ids": [[5, 6, 0], [0, 7, 8]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}
PADDED_ROWS = [{name: rows[i] for name, rows in PADDED.items()} for i in range(2)]
IDS = torch.tensor([[5, 6], [7, 8]])


@pytest.mark.parametrize(
    "dataset",
    [
        [5, 6, 7, 8],
        IDS,
        IDS.flatten(),
        IDS.int().numpy(),
        [IDS[:1], IDS[1:]],
        [{"input_ids": IDS}],
        PADDED,
        PADDED_ROWS,
        [{name: torch.tensor(rows) for name, rows in PADDED.items()}],
        DataLoader(PADDED_ROWS, batch_size=2),
        TensorDataset(IDS, IDS + 10),
        DataLoader(TensorDataset(IDS, IDS + 10), batch_size=2),
    ],
)
def test_token_ids_need_no_tokenizer_and_lose_their_padding(dataset):
    assert lists(dataset, None, 9, 4) == [[5, 6, 7, 8]]


def test_without_a_mask_the_pad_token_is_dropped_from_the_ends(plain_tokenizer):
    assert lists(torch.tensor([[5, 0, 6, 0], [0, 0, 0, 7]]), plain_tokenizer, 9, 8) == [[5, 0, 6, 7]]


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (None, "pass a file's path"),
        (b"the river", "pass a file's path"),
        ([], "no text"),
        (["", " \n", None], "no text"),
        (["the river"], "no tokenizer"),
        ([b"the river"], "found bytes"),
        (torch.ones(2, 3), "found float"),
        ([[5, -100]], "-100 is not a token id"),
        ([[{"speaker": "me"}]], "not a turn of a chat"),
        ([{"input_ids": [5, 6], "attention_mask": [1]}], "differ in shape"),
    ],
)
def test_rows_that_cannot_work_say_why(dataset, cause):
    with pytest.raises(ValueError, match=f"^Can't read the dataset .*{cause}"):
        token_windows(dataset, None, 1, 8)


@pytest.mark.parametrize(("count", "length"), [(0, 8), (1, 1)])
def test_asking_for_nothing_is_an_error(count, length):
    with pytest.raises(ValueError, match="ask for 1 or more"):
        token_windows([[5, 6]], None, count, length)
