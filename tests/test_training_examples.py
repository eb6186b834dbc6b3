import ast
import json
import runpy
import sys
from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForMaskedLM, XLNetConfig, XLNetLMHeadModel

from optimum.intel.neural_compressor.weight import Rounding
from tests.tiny import VOCABULARY, logits_of, tiny_model, tiny_tokenizer
from tests.training.quantization.runs import classifier

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples" / "training"
TEXTS = [f"{word} film, take {number}" for number in range(4) for word in ("dull", "great")]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs a script for two steps, from `model` and on `content`, and gives its variables."""

    def run(name, model, file_name, content, *flags):
        tokenizer = tiny_tokenizer()
        tokenizer.mask_token = "<s>"
        for part in (model, tokenizer):
            part.save_pretrained("float")
        Path(file_name).write_text(content)
        files = ["--train", file_name, "--validation", file_name]
        monkeypatch.setattr(sys, "argv", [name, "float", "out", *files, "--steps", "2", *flags])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return run


def json_lines(rows):
    return "\n".join(map(json.dumps, rows))


FLAGS = {"quantization": ["--quantize"], "pruning": ["--prune", "0.5"], "distillation": ["--teacher", "float"]}


@pytest.mark.parametrize("techniques", [*([name] for name in FLAGS), list(FLAGS)], ids="+".join)
def test_text_classification(example, techniques, capsys):
    table = "text,label\n" + "".join(f'"{text}",{index % 2}\n' for index, text in enumerate(TEXTS))
    flags = (flag for name in techniques for flag in FLAGS[name])
    trained = example("text_classification", classifier(), "a.csv", table, *flags)["trainer"].model.eval()
    facts = json.loads(Path("out/inc_config.json").read_text())
    assert [name for name in FLAGS if facts[name]] == techniques
    (answer,) = ast.literal_eval(capsys.readouterr().out.partition("Answer: ")[2])
    chances = logits_of(trained, torch.tensor([tiny_tokenizer()(TEXTS[0]).input_ids]))[0].softmax(0).tolist()
    assert answer["score"] == pytest.approx(chances[trained.config.label2id[answer["label"]]], abs=0.01)


def test_multiple_choice(example):
    rows = ({"question": text, "choices": ["no", "yes"], "label": index % 2} for index, text in enumerate(TEXTS))
    model = example("multiple_choice", classifier().bert, "a.jsonl", json_lines(rows))["model"]
    assert model.bert.pooler.dense.weight.matrices[0].rounding == Rounding.STATIC


def test_question_answering(example):
    answers = {"text": ["film"], "answer_start": [5]}
    rows = json_lines({"question": "What?", "context": text, "answers": answers} for text in TEXTS[::2])
    found = example("question_answering", classifier().bert, "a.jsonl", rows, "--layers", r"\d\.output\.dense")
    row = found["data"]["train"][0]
    assert found["tokenizer"].decode(row["input_ids"][row["start_positions"] : row["end_positions"] + 1]) == "film"
    assert sum(layer.output.dense.in_features for layer in found["pruned"].bert.encoder.layer) <= 0.6 * 320


def xlnet():
    torch.manual_seed(0)
    return XLNetLMHeadModel(XLNetConfig(vocab_size=VOCABULARY, d_model=64, n_layer=1, n_head=4, d_inner=96))


@pytest.mark.parametrize(
    ("make_model", "flags", "layer", "bits"),
    [
        (lambda: tiny_model("gpt2"), [], "transformer.h.0.mlp.c_fc", 8),
        (lambda: tiny_model("llama"), ["--bits", "3"], "model.layers.0.mlp.up_proj", 3),
        (lambda: tiny_model("bert", AutoModelForMaskedLM), ["--objective", "masked"], "cls.predictions.decoder", 8),
        (xlnet, ["--objective", "permutation"], "transformer.layer.0.ff.layer_1", 8),
    ],
    ids=["causal", "causal at 3 bits", "masked", "permutation"],
)
def test_language_modeling(example, make_model, flags, layer, bits):
    found = example("language_modeling", make_model(), "a.txt", " ".join(TEXTS), "--length", "16", *flags)
    assert found["model"].get_submodule(layer).weight.matrices[0].scheme.bits == bits
    batch = found["collate"](found["trainer"].eval_dataset)
    with torch.no_grad():
        assert found["model"](**batch).loss.item() == pytest.approx(
            found["trainer"].model(**batch).loss.item(), rel=2e-3
        )
