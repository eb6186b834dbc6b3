"""Quantizes with GPTQModel, in that tool's own environment. The job is one JSON object, in the file that is named."""

import json
import os
import sys
from pathlib import Path

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig


def produce(source: str, folder: str, windows: list[list[int]], options: dict[str, object]) -> None:
    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **options)
    model = GPTQModel.load(source, config, dtype=torch.float32)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in windows], backend=BACKEND.TORCH)
    model.save(folder)


if __name__ == "__main__":
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # On two cores its default is too few for it to start.
    job = Path(sys.argv[1]).resolve()
    os.chdir(job.parent)  # It writes logs into the working folder.
    produce(**json.loads(job.read_bytes()))
