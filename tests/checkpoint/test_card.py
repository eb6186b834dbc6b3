import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from optimum.intel.neural_compressor import INCModelForCausalLM, INCQuantizer, INCWeightQuantizationConfig
from optimum.intel.neural_compressor.checkpoint.card import add_to_card
from optimum.intel.neural_compressor.checkpoint.origin import find_origin
from optimum.intel.neural_compressor.model_files import Source
from tests.tiny import logits_of, tiny_model

load = INCModelForCausalLM.from_pretrained


def card_of(folder):
    return (folder / "README.md").read_text()


def test_the_card_tells_recipe_and_size_and_no_local_path(folder, float_folder):
    card, size = card_of(folder), (folder / "model.safetensors").stat().st_size
    assert f"| Weights | {size / 1e6:.1f} MB, from " in card and "| Not measured |" in card
    assert "4 bits, groups of 64, asymmetric, by rtn" in card and 'quant_method: "rtn"' in card
    assert str(folder.parent) not in card and float_folder.name not in card


def test_a_measured_error_lasts_through_loading_and_saving(folder, tmp_path):
    add_to_card(folder, error={"kl": 0.0625, "top1_agreement": 0.875, "tokens": 1000})
    load(folder).save_pretrained(tmp_path / "again")
    assert "KL 0.0625, same top token 87.5%" in card_of(tmp_path / "again")


def test_any_name_stays_text_and_loads(quantized, tmp_path, monkeypatch):
    name = "a'b\"\n```\n<!-- optimum-inc: end -->\n<b>[c](d)"
    model = quantized(modules_to_not_convert=["lm_head"])
    model.quantization_report.layers[0].note = name
    for _ in range(2):
        model.save_pretrained(tmp_path / name)
    html = MarkdownIt().render(card := card_of(tmp_path / name))
    assert "<b>" not in html and "<a " not in html and card.count("### Recipe") == 1
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"^```python\n(.*?)^```$", card, re.M | re.S)[1], names := {})
    assert torch.equal(logits_of(names["model"]), logits_of(model))


@pytest.mark.parametrize(
    "mine", [b"# Mine", b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\nCaf\xe9\r\n", b"---\n: [\n---\n"]
)
def test_a_readme_of_the_users_gains_one_section_and_loses_nothing(mine, model, folder):
    (folder / "README.md").write_bytes(mine)
    model.save_pretrained(folder)
    once = (folder / "README.md").read_bytes()
    assert mine in once and once.count(b"### Recipe") == 1
    model.save_pretrained(folder)
    assert (folder / "README.md").read_bytes() == once


def test_an_edited_card_keeps_its_edits_and_tells_of_the_new_model(quantized, folder):
    edited = card_of(folder).replace("library_name:", "language: de\nlibrary_name:") + "My thanks.\n"
    (folder / "README.md").write_text(edited)
    quantized(bits=3).save_pretrained(folder)
    card = card_of(folder)
    assert "language: de" in card and card.endswith("My thanks.\n") and "3 bits" in card and "4 bits" not in card


def test_the_licence_is_that_of_the_model_saved_last(float_folder, quantized, tmp_path):
    source = shutil.copytree(float_folder, tmp_path / "float")
    (source / "README.md").write_text("---\nlicense: mit\nbase_model: org/older\n---\n")
    load(source, quantization_config=INCWeightQuantizationConfig()).save_pretrained(tmp_path / "out")
    data = ModelCard(card_of(tmp_path / "out")).data
    assert (data.license, data.base_model) == ("mit", None)
    quantized().save_pretrained(tmp_path / "out")
    assert ModelCard(card_of(tmp_path / "out")).data.license is None


@pytest.mark.parametrize(
    "header", ["license: '<b>'", "license: [1]", "license_link: https://me:secret@example.org", "- 1", ": [", ""]
)
def test_an_odd_card_of_the_source_gives_nothing(header, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{header}\n---\n")
    assert find_origin(Source(str(tmp_path))) == {}


def test_a_folder_in_the_hubs_cache_tells_its_name(tmp_path):
    (snapshot := tmp_path / "models--org--base" / "snapshots" / ("0" * 40)).mkdir(parents=True)
    assert find_origin(Source(str(snapshot))) == {"base_model": "org/base"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_quantizer_measures_the_error_for_the_card_and_leaves_the_float_model_alone(dtype, tmp_path):
    model, errors = tiny_model("gpt2").to(dtype).train(), []
    for bits in (2, 8):
        quantizer = INCQuantizer.from_pretrained(model)
        quantizer.quantize(INCWeightQuantizationConfig(bits=bits), tmp_path / "first")
        quantizer._quantized_model.save_pretrained(tmp_path / "again")
        first, again = (re.search(r"\| KL (\S+),", card_of(tmp_path / name))[1] for name in ("first", "again"))
        errors.append(float(first))
        assert first == again
    assert errors[0] > 100 * errors[1] and errors[1] < 1e-3  # Dropout would add more.
    assert model.training and {(type(p), p.dtype) for p in model.parameters()} == {(torch.nn.Parameter, dtype)}


def test_a_model_that_cant_write_is_saved_all_the_same(tmp_path, monkeypatch, notices):
    model = tiny_model("gpt2")
    monkeypatch.setattr(type(model), "generate", None)
    monkeypatch.setenv("OPTIMUM_INC_RUNTIME", "0")
    INCQuantizer.from_pretrained(model).quantize(INCWeightQuantizationConfig(), tmp_path)
    assert "| Not measured |" in card_of(tmp_path) and "measuring it failed" in notices()[-1]
