import json

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from tests.damage import change_json
from tests.tiny import tiny_tokenizer


def other_tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"other": 0}, "other")))


@pytest.fixture
def other_model(quantized):
    return quantized(tokenizer=other_tokenizer())


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_tokenizer_that_the_user_saved_wins_over_our_copy(comes_first, model, tmp_path, notices):
    if not comes_first:
        model.save_pretrained(tmp_path)
    (mine := tiny_tokenizer()).add_tokens(["<mine>"])
    mine.chat_template = "mine"
    mine.save_pretrained(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        found = AutoTokenizer.from_pretrained(tmp_path)
        assert "<mine>" in found.get_vocab() and found.chat_template == "mine"
    assert "keeps your chat_template.jinja" in notices()[-1]


def test_our_copy_adds_no_file_to_the_users_tokenizer(model, tmp_path):
    other_tokenizer().save_pretrained(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        found = AutoTokenizer.from_pretrained(tmp_path)
        assert found.get_vocab() == {"other": 0} and found.chat_template is None


def test_an_edited_tokenizer_leaves_with_its_model(folder, other_model):
    (folder / "chat_template.jinja").write_text("mine")
    change_json(folder / "tokenizer_config.json", lambda config: config.update(padding_side="left"))
    other_model.save_pretrained(folder)
    found = AutoTokenizer.from_pretrained(folder)
    assert (found.get_vocab(), found.chat_template, found.padding_side) == ({"other": 0}, None, "right")


def test_the_users_tokenizer_of_an_earlier_model_is_neither_lost_nor_given_to_another(model, other_model, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="vocabulary is not this model's"):
        other_model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    other_tokenizer().save_pretrained(tmp_path)
    other_model.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).get_vocab() == {"other": 0}


def test_edited_generation_settings_stay_until_the_models_own_change(model, folder):
    change_json(folder / "generation_config.json", lambda settings: settings.update(max_new_tokens=7))
    model.save_pretrained(folder)
    assert GenerationConfig.from_pretrained(folder).max_new_tokens == 7
    model.generation_config.max_new_tokens = 9
    model.save_pretrained(folder)
    assert GenerationConfig.from_pretrained(folder).max_new_tokens == 9


def test_the_users_tokenizer_is_pushed_with_the_model(hub, model, tmp_path):
    other_tokenizer().save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/small")
    assert json.loads(hub.text("me/small", "tokenizer.json"))["model"]["vocab"] == {"other": 0}
