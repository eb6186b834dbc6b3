"""Tiny models of images and sound, and ways to look inside a quantized model."""

import torch
import transformers

from tests.tiny import tiny_model


def matrix(model, name):
    """None if the layer is float."""
    return getattr(model.get_submodule(name).weight, "matrices", [None])[0]


def input_scales(model):
    weights = {name: weight for name, weight in model.named_parameters() if hasattr(weight, "matrices")}
    return {name: weight.matrices[0].input_scales for name, weight in weights.items()}


def vit():
    return tiny_model("vit", transformers.AutoModelForImageClassification, image_size=32, patch_size=8)


def whisper():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIZES.items()}
    sizes |= {"max_source_positions": 50, "max_target_positions": 16, "begin_suppress_tokens": None}
    return tiny_model("whisper", transformers.AutoModelForSpeechSeq2Seq, **sizes)


def wav2vec2():
    convolutions = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 4), "feat_extract_norm": "layer"}
    return tiny_model("wav2vec2", transformers.AutoModelForCTC, num_feat_extract_layers=2, **convolutions)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


WHISPER_SIZES = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
