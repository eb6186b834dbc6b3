"""Images and sound, from files or memory."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
SOUND_SUFFIXES = (".wav",)


def media_files(folder: Path) -> list[Path]:
    """At any depth. Hidden ones are left out, since macOS writes one beside each file."""
    found = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES + SOUND_SUFFIXES and not path.name.startswith(".") and path.is_file()
    )
    if len({path.suffix.lower() in SOUND_SUFFIXES for path in found}) > 1:
        raise ValueError(f"{folder} holds both images and sound: give a folder of one kind.")
    return found


def read_media(path: Path) -> dict[str, Any]:
    """A row as the `datasets` library would give it."""
    return {"audio": _read_wave(path)} if path.suffix.lower() in SOUND_SUFFIXES else {"image": _read_image(path)}


def samples_at(audio: Any, rate: int) -> np.ndarray:
    """One channel. `audio` is a dict of `array` and `sampling_rate`, or samples that are at `rate` already."""
    is_bare = isinstance(audio, np.ndarray | torch.Tensor | list)
    samples = torch.as_tensor(audio if is_bare else audio["array"], dtype=torch.float32)
    if samples.dim() not in (1, 2) or not samples.numel():
        raise ValueError(f"Sound must be an array of samples, not one of shape {list(samples.shape)}.")
    if samples.dim() == 2:  # There are fewer channels than samples.
        samples = samples.mean(int(samples.shape[1] < samples.shape[0]))
    if not is_bare and audio["sampling_rate"] != rate:
        size = (1, max(1, len(samples) * rate // audio["sampling_rate"]))
        samples = F.interpolate(samples[None, None, None], size, mode="bicubic", antialias=True).flatten()
    return samples.numpy()


def _read_image(path: Path) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ImportError("Reading images needs Pillow: pip install pillow.") from error
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise ValueError(f"{path} can't be read as an image: {error}") from error


def _read_wave(path: Path) -> dict[str, Any]:
    try:
        with wave.open(str(path)) as file:
            width, channels, rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
            data = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    except (wave.Error, EOFError) as error:
        raise ValueError(
            f"{path} is no PCM wave file ({error or 'it is cut short'}): save it as 16-bit PCM."
        ) from error
    frames = data[: len(data) - len(data) % (width * channels)].reshape(-1, channels, width)
    if not len(frames) or not rate:
        raise ValueError(f"{path} holds no sound.")
    # The top two bytes are enough. Samples of one byte are unsigned.
    samples = frames[..., 0] / 128 - 1 if width == 1 else frames[..., -2:].copy().view("<i2")[..., 0] / 32768
    return {"array": samples.mean(1).astype(np.float32), "sampling_rate": rate}
