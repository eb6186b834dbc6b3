"""The token loop's processors, criteria and draws give exactly what those of Transformers and PyTorch do."""

import pytest
import torch
import transformers as T

from optimum.intel.neural_compressor.runtime.processors import quicker_criterion, quicker_processor
from optimum.intel.neural_compressor.runtime.sampling import draw
from tests.tiny import tiny_tokenizer, token_ids


def all_scores():
    """Flat and sharp; with ties, and with removed tokens."""
    torch.manual_seed(0)
    for rows, spread in [(1, 0.1), (1, 3), (3, 3), (2, 30)] * 10:
        scores = spread * torch.randn(rows, 700)
        for each in (scores, scores.mul(4).round().div(4)):
            yield from (each, T.TopKLogitsWarper(50)(None, each))


@pytest.mark.parametrize(
    "processor",
    [
        *(T.TopKLogitsWarper(count) for count in (1, 50, 9000)),
        *(T.TopPLogitsWarper(share) for share in (0, 0.3, 0.9, 1)),
        *(T.MinPLogitsWarper(share) for share in (0, 0.05, 1)),
        T.TopPLogitsWarper(0.1, filter_value=-5.0, min_tokens_to_keep=7),
        T.MinPLogitsWarper(0.5, min_tokens_to_keep=7),
        T.SuppressTokensLogitsProcessor([3, 699, 700, -1]),
        *(T.SuppressTokensAtBeginLogitsProcessor([3], length) for length in (4, 5)),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_a_processor_gives_the_same_scores(processor):
    quicker, spoilt = quicker_processor(processor), torch.tensor([[0, torch.nan, 1, 2] * 175])
    for scores in [*all_scores(), spoilt]:
        text = token_ids(len(scores), 4)
        ours = torch.from_numpy(quicker(text.numpy(), scores.numpy()))
        torch.testing.assert_close(ours, processor(text, scores), rtol=0, atol=0, equal_nan=True)


def test_draws_follow_the_seed():
    every = list(all_scores())
    torch.manual_seed(1)
    ours = [draw(scores.numpy()).tolist() for scores in every]
    torch.manual_seed(1)
    assert ours == [torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist() for scores in every]
    with pytest.raises(RuntimeError, match="nan"):
        draw(torch.tensor([[0, torch.nan]]).numpy())


def test_stop_strings_end_the_same_rows():
    tokenizer = tiny_tokenizer()
    criterion = T.StopStringCriteria(tokenizer, ["ab", "stop"])
    texts = tokenizer(["xxab", "xxbb", "stop", "stor", "abxp"], return_tensors="pt").input_ids
    ends = [quicker_criterion(criterion)(text[None].numpy(), None) for text in texts]
    assert ends == [[True], [False], [True], [False], [False]]
