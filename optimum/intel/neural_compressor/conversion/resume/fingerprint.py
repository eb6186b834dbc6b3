"""All that decides a run's result, so that it goes on only from its own journal. It holds no text or path."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import torch

from ...configuration.weight_spec import WeightSpec
from ..model.targets import values_of
from ..ranks import Ranks


def fingerprint(model: Any, spec: WeightSpec, samples: list[torch.Tensor], ranks: Ranks) -> dict[str, str]:
    calibration = spec.calibration and replace(spec.calibration, dataset=None, column=None)
    plain = asdict(replace(spec, calibration=calibration, tokenizer=None, work_dir=None, layer_wise=None))
    del plain["device"]
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    return {name.replace("_", " "): str(value) for name, value in plain.items()} | {
        "the model's weights": _checksum(map(values_of, model.parameters())),
        "the model's config": str(zlib.crc32(json.dumps(config, sort_keys=True, default=str).encode())),
        "the dataset": _checksum(samples),
        "the number of processes": str(ranks.size),
    }


def _checksum(tensors: Iterable[torch.Tensor]) -> str:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data, checksum)
    return str(checksum)
