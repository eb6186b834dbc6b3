import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from optimum.intel.neural_compressor.data.windows import token_windows


def _train(adds_bos):
    """A byte-level BPE, which decodes to exactly what it was given and merges across any careless seam."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator(["the river rose and the town moved uphill internationalization\n\n\n"], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", pad_token="<pad>", model_max_length=16)


@pytest.fixture
def plain_tokenizer():
    return _train(adds_bos=False)


@pytest.fixture
def chat_tokenizer():
    tokenizer = _train(adds_bos=True)
    tokenizer.chat_template = "<s>{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}"
    return tokenizer


@pytest.fixture
def text_of(plain_tokenizer):
    """All the text that a small dataset is read as."""

    def read(dataset, column=None):
        (window,) = token_windows(dataset, plain_tokenizer, 1, 500_000, column=column)
        return plain_tokenizer.decode(window)

    return read
