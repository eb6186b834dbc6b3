import json

import gguf
import pytest

from tests.checkpoint.gguf.cases import exported, float_model, saved

PREFIX = "general.sampling."


def sampling_of(folder):
    fields = gguf.GGUFReader(exported(folder)).fields
    return {name.removeprefix(PREFIX): field for name, field in fields.items() if name.startswith(PREFIX)}


def folder_with(defaults, folder):
    (saved(float_model("llama"), folder) / "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 1, "top_k": 0, "min_p": 0}, {"temp": 1, "top_k": 0, "min_p": 0}),
        ({"do_sample": False, "repetition_penalty": 1.25}, {"temp": 0, "penalty_repeat": 1.25}),
        ({"mirostat": 2, "sequence": "top_k;temperature"}, {"mirostat": 2, "sequence": "top_k;temperature"}),
    ],
)
def test_the_file_has_the_defaults_that_are_stated(defaults, expected, tmp_path):
    assert {key: field.contents() for key, field in sampling_of(folder_with(defaults, tmp_path)).items()} == expected


def test_a_quantized_model_has_the_defaults_that_the_converter_of_llama_cpp_finds(tmp_path):
    model = float_model("llama")
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=20, top_p=0.75, min_p=0.125)
    ours, theirs = sampling_of(saved(model, tmp_path, bits=4)), gguf.GGUFWriter(None, "llama")
    gguf.Metadata.load(model_path=tmp_path).set_gguf_meta_model(theirs)
    expected = {key: (each.value, each.type) for key, each in theirs.kv_data[0].items() if key.startswith(PREFIX)}
    assert {PREFIX + key: (field.contents(), field.types[0]) for key, field in ours.items()} == expected
    assert len(expected) == 4


def test_defaults_without_a_key_are_named(tmp_path, capsys):
    exported(folder_with({"num_beams": 1, "no_repeat_ngram_size": 3, "suppress_tokens": [5]}, tmp_path))
    assert "generation_config.json: no_repeat_ngram_size, suppress_tokens." in capsys.readouterr().out


@pytest.mark.parametrize("defaults", [{"top_k": 1.5}, {"top_k": 2**40}, {"temperature": "hot"}, {"top_p": True}])
def test_a_default_of_the_wrong_type_is_refused(defaults, tmp_path):
    with pytest.raises(ValueError, match=f"generation_config.json has {min(defaults)}="):
        exported(folder_with(defaults | {"do_sample": True}, tmp_path))
