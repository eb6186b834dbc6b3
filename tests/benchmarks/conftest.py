import pytest
from markdown_it import MarkdownIt

from tests.tiny import tiny_model, tiny_tokenizer

TAGS = ("th_open", "td_open")


@pytest.fixture
def printed(capsys):
    """A function that gives the rows of the table that has been printed, as Markdown reads them."""

    def rows():
        tokens = MarkdownIt().enable("table").parse(capsys.readouterr().out)
        cells = {tag: [tokens[at + 1].content for at, each in enumerate(tokens) if each.type == tag] for tag in TAGS}
        headings, body = cells.values()
        return [dict(zip(headings, body[at:], strict=False)) for at in range(0, len(body), len(headings))]

    return rows


@pytest.fixture
def long_folder(tmp_path):
    """A language model that takes the windows on which error is scored."""
    tiny_model("llama", max_position_embeddings=512, tie_word_embeddings=True).save_pretrained(tmp_path / "float")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    return tmp_path / "float"
