"""Reads real inputs, and keeps those to calibrate on apart from those to score."""

import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from benchmarks.runners.base import SAMPLE_RATE

PASSAGE_WORDS = range(50, 200)

Item = TypeVar("Item")


def split(items: Sequence[Item], scored: int, calibration: int) -> tuple[list[Item], list[Item]]:
    """At most so many, evenly spaced: the first three quarters are for scoring, and the last for calibration."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) < 2:
        raise ValueError(f"{len(distinct)} usable inputs are too few: one is needed to score, and one to calibrate on.")
    border = len(distinct) * 3 // 4
    return _spaced(distinct[:border], scored), _spaced(distinct[border:], calibration)


def _spaced(items: list[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def sentences(path: Path) -> list[str]:
    """Each line up to its first tab."""
    return [text for line in path.read_text("utf-8").splitlines() if (text := line.partition("\t")[0].strip())]


def passages(path: Path) -> list[str]:
    return [line for line in sentences(path) if len(line.split()) in PASSAGE_WORDS]


def image_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))


def wav_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.wav"))


def read_image(path: Path) -> Any:
    with Image.open(path) as image:
        return image.convert("RGB")


def read_speech(path: Path) -> np.ndarray:
    """One channel at `SAMPLE_RATE`."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"{path} has samples of {8 * file.getsampwidth()} bits: use 16.")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        length = len(frames) * SAMPLE_RATE // file.getframerate()
    spectrum = np.fft.rfft(frames.mean(axis=1) / 2**15, norm="forward")
    return np.fft.irfft(spectrum, length, norm="forward").astype(np.float32)
