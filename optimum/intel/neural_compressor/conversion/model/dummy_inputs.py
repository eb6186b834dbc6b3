"""Inputs for a model, made up from its config: enough to see what its code does."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F

from ...data.tokenizer import context_length

PROBE_TOKENS = 32
COMMON_TOKENS = 5000
MEDIA = ("pixel_values", "input_features", "input_values")
IMAGE_SIZE, AUDIO_SAMPLES, AUDIO_FRAMES = 224, 16000, 100


def dummy_ids(model: Any) -> torch.Tensor:
    if model.main_input_name == "input_ids" and not _has_two_towers(model):
        vocabulary = model.get_input_embeddings().weight.shape[0]
    else:
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", COMMON_TOKENS)
    tokens = min(PROBE_TOKENS, (context_length(model) or PROBE_TOKENS + 2) - 2)
    ids = torch.randint(min(3, vocabulary - 1), min(vocabulary, COMMON_TOKENS), (1, tokens), generator=_seeded())
    if isinstance(end := getattr(model.config, "eos_token_id", None), int) and 0 <= end < vocabulary:
        ids[0, -1] = end  # Some classifiers read their answer there.
    return ids


def text_inputs(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if model.can_generate() or getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    return inputs


def dummy_inputs(model: Any) -> dict[str, Any] | None:
    """Keywords for `forward`, or None for a kind of model that we can't make any for."""
    main = getattr(model, "main_input_name", None)
    if main not in ("input_ids", *MEDIA):
        return None
    taken = inspect.signature(type(model).forward).parameters
    inputs = {}
    if main == "input_ids" or "input_ids" in taken:
        inputs = text_inputs(model, dummy_ids(model))
        if type(model).__name__.endswith("ForMultipleChoice"):
            inputs |= {name: inputs[name][None] for name in ("input_ids", "attention_mask")}
    elif model.config.is_encoder_decoder and "decoder_input_ids" in taken:
        length = min(PROBE_TOKENS, getattr(model.config, "max_target_positions", PROBE_TOKENS))
        inputs = {"decoder_input_ids": dummy_ids(model)[:, :length], "use_cache": False}
    # A model that compares texts and images needs both. One that writes about images needs tokens that stand for them.
    if main == "pixel_values" or _has_two_towers(model):
        inputs["pixel_values"] = _image(_part(model.config, "vision_config", "encoder"))
    elif main == "input_values":
        inputs[main] = torch.randn(1, AUDIO_SAMPLES, generator=_seeded())
    elif main == "input_features":
        config = _part(model.config, "audio_config", "encoder")
        bins, frames = getattr(config, "num_mel_bins", 80), getattr(config, "max_source_positions", 0)
        # Whisper's kind takes a spectrogram of one length, in [-1, 1]. Others take frames first.
        shape = (bins, 2 * frames) if frames and hasattr(config, "num_mel_bins") else (AUDIO_FRAMES, bins)
        inputs[main] = _picture(1, *shape)[0] / 3
    return inputs


def _has_two_towers(model: Any) -> bool:
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def _part(config: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(config, name, None)) is not None), config)


def _image(config: Any) -> torch.Tensor:
    size = getattr(config, "image_size", None) or IMAGE_SIZE
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return _picture(getattr(config, "num_channels", 3), height, width)


def _picture(channels: int, height: int, width: int) -> torch.Tensor:
    """Noise at several scales, with flat regions and edges as a photograph has them."""
    generator = _seeded()
    layers = (torch.randn(1, channels, cells, cells, generator=generator) / cells**0.5 for cells in (2, 8, 32, 128))
    return torch.stack([F.interpolate(layer, (height, width)) for layer in layers]).sum(0)


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
