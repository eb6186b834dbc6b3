"""Quantizes with GPTQModel."""

import json
import os
from pathlib import Path

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig


def convert(source: str, folder: str, scheme: str, windows: str) -> None:
    """The last two are JSON."""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # On two cores its default is too few for it to start.
    os.chdir(Path(folder).parent)  # It writes logs into the working folder.
    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **json.loads(scheme))
    model = GPTQModel.load(source, config, dtype=torch.float32)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in json.loads(windows)]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(folder)
