import wave
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from benchmarks.tasks import kinds
from benchmarks.tasks.__main__ import agreement, main
from benchmarks.tasks.inputs import read_speech, split
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def tokenizer_folder(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_nothing_is_both_scored_and_calibrated_on():
    scored, calibration = split([*range(16), 0, 1, 2], scored=4, calibration=9)
    assert (scored, calibration) == ([0, 3, 6, 9], [12, 13, 14, 15])


def test_speech_keeps_its_pitch_and_level_at_16_khz(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((tone(8000) * 2**15).astype("<i2").tobytes())
    assert np.allclose(read_speech(tmp_path / "tone.wav"), tone(16000), atol=1e-3)


def test_answers_are_spans_of_the_passage_and_overlap_counts_in_part(tokenizer_folder):
    def output(start, end):
        starts, ends = 2 * torch.eye(8)[[start, end]]
        starts[1] = ends[1] = 9  # In the question.
        return SimpleNamespace(start_logits=starts[None], end_logits=ends[None])

    kind = kinds.Questions(tokenizer_folder)
    kind.processor.sep_token = "</s>"
    batch = {"input_ids": torch.tensor([[1, 9, 2, 9, 9, 9, 9, 2]])}
    found = kind.compare(lambda **_: output(3, 4), batch, expected=output(4, 6))
    assert found["same span"].tolist() == [False]
    assert found["F1"].tolist() == [pytest.approx(2 * 1 / (2 + 3))]


def test_a_generating_model_agrees_with_itself_and_not_with_another(tokenizer_folder, monkeypatch):
    monkeypatch.setattr(kinds, "MOST_TOKENS", 6)
    models = {name: tiny_model("t5", AutoModelForSeq2SeqLM) for name in ("float32", "same", "other")}
    for model in models.values():
        model.generation_config.decoder_start_token_id = 0
    models["other"].decoder.final_layer_norm.weight.data.neg_()
    kind = kinds.Translation(tokenizer_folder)
    cells = agreement(kind, models, [kind.encode(["a cat", "two red houses"])])
    assert cells["same"]["Agreement with float32"] == "same next token 100.0% of 12; same text 100.0% of 2"
    assert cells["other"]["Agreement with float32"].startswith("same next token 0.0% of 12")


@pytest.mark.parametrize("flags", [[], ["--tasks", "vit"], ["--images", "missing"], ["--sentences", "/dev/null"]])
def test_a_run_without_its_inputs_is_refused_at_once(flags):
    with pytest.raises(SystemExit):
        main(flags)
