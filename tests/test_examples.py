import json
import random
import re
import runpy
import sys
import wave
from pathlib import Path

import datasets
import pytest
import torch

from optimum.intel.neural_compressor.loading.load import load_model
from tests.tiny_tasks import WORDS, save_task_model

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_example_quantizes_saves_and_answers(float_folder, tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    monkeypatch.setattr(sys, "argv", ["example", str(float_folder), str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "quantize_and_generate.py"), run_name="__main__")
    report, _, answer = capsys.readouterr().out.partition("Answer:")
    assert "by gptq" in report and answer.strip()
    assert (tmp_path / "model.safetensors").exists()


def sentences(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(5, 12))) for _ in range(count)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example on a tiny model of a task. Gives what it printed, and the summary of the folder that it wrote."""

    def run(script, task, *flags):
        source, output = save_task_model(task, tmp_path / "float"), tmp_path / "output"
        monkeypatch.setattr(sys, "argv", [script, *map(str, (source, output, *flags))])
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
        return capsys.readouterr().out, load_model(output, None).inc_config.quantization

    return run


@pytest.mark.parametrize("source", ["file", "hub"])
def test_text_classification_scores_rows_that_it_did_not_calibrate_on(source, run, tmp_path, monkeypatch):
    rows = datasets.Dataset.from_dict({"sentence": sentences(16), "label": [0, 1] * 8})
    if source == "file":
        rows.to_csv(name := tmp_path / "rows.csv")
    else:
        name = "owner/reviews"
        monkeypatch.setattr(datasets, "load_dataset", lambda path, *args, **options: {name: rows}[path])
    printed, summary = run(
        "text_classification", "ForSequenceClassification", "--dataset", name, "--column", "sentence"
    )
    assert summary["is_static"] and summary["dataset_num_samples"] == 4
    before, after = map(int, re.findall(r"(?:float32|int8): (\d+) of 12 right", printed))
    assert abs(before - after) <= 1


def test_question_answering_finds_a_span_of_the_context(run, tmp_path):
    contexts = sentences(12)
    rows = [json.dumps({"question": "Whose? " * 8, "context": context}) for context in contexts]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    printed, summary = run("question_answering", "ForQuestionAnswering", "--dataset", tmp_path / "rows.jsonl")
    answer = re.search("Answer: (.+)", printed)[1]
    assert summary["is_static"] and any(answer in context for context in contexts)
    assert re.search("[4-6] of 6 questions", printed)


@pytest.mark.parametrize("approach", ["weight_only", "static"])
def test_language_modeling_compares_perplexities(approach, run, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(30)))
    flags = "--dataset", tmp_path / "text.txt", "--seq-len", 32, "--approach", approach
    printed, _ = run("language_modeling", "ForCausalLM", *flags)
    assert ("by gptq" if approach == "weight_only" else "static inputs") in printed
    before, after = map(float, re.findall(r"perplexity (\S+)", printed))
    assert before != after and after == pytest.approx(before, rel=0.1)


@pytest.mark.parametrize("task", ["ForSpeechSeq2Seq", "ForCTC"])
def test_speech_recognition_reads_wave_files_of_another_rate(task, run, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for index in range(2):
        with wave.open(str(clips / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, 22050, 0, "NONE", ""))
            file.writeframes(random.Random(index).randbytes(2000))
    printed, summary = run(
        "speech_recognition", task, "--dataset", clips, "--approach", "static", "--max-new-tokens", 4
    )
    assert summary["is_static"] and re.search("float32: .+int8: .+", printed, re.DOTALL)
