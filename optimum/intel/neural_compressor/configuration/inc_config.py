"""`INCConfig`: the summary of a model's compression that `inc_config.json` holds."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from optimum.configuration_utils import BaseConfig

from ..atomic import replacing_file
from ..model_files import public_name, read_json
from ..version import __version__
from .names import nearest

PARTS = ("quantization", "pruning", "distillation")
# Our folders keep these beside the summary, for loading and saving.
BOOKKEEPING = ("format_version", "report", "files", "checksums", "users_files", "tokenizer_checksum", "card")


class INCConfig(BaseConfig):
    CONFIG_NAME = FULL_CONFIGURATION_FILE = "inc_config.json"

    def __init__(self, quantization: Any = None, pruning: Any = None, distillation: Any = None, **kwargs: Any) -> None:
        """Each part is a config or a dict. Other keywords, such as versions, become attributes."""
        for name in kwargs:
            if part := nearest(name.removesuffix("_config"), PARTS, cutoff=0.85):
                raise TypeError(f"{type(self).__name__} has no argument {name!r}: did you mean {part!r}?")
        super().__init__()
        self.quantization, self.pruning = _quantization(quantization), _pruning(pruning)
        self.distillation = _distillation(distillation)
        self._others: tuple[str, ...] = ()
        self._add({"torch_version": str(torch.__version__), "optimum_inc_version": __version__} | kwargs)

    def _add(self, others: Mapping[str, Any]) -> None:
        self._others = tuple(dict.fromkeys((*self._others, *others)))
        for name, value in others.items():
            setattr(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps({name: vars(self)[name] for name in (*PARTS, *self._others)}))

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, INCConfig) and self.to_dict() == other.to_dict()

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], **kwargs: Any) -> "INCConfig":
        config = cls(**{name: config_dict[name] for name in PARTS if name in config_dict} | kwargs)
        # A stored key is kept, even one that looks misspelt.
        config._add({name: value for name, value in config_dict.items() if name not in (*PARTS, *BOOKKEEPING, *kwargs)})
        return config

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **hub_options: Any) -> "INCConfig":
        """From a folder, a name on the Hub, or the file itself."""
        source = os.path.expanduser(pretrained_model_name_or_path)
        path = source if os.path.isfile(source) else cached_file(source, cls.CONFIG_NAME, **hub_options)
        if path is None:
            raise FileNotFoundError(f"{source} has no {cls.CONFIG_NAME}.")
        return cls.from_dict(_read(Path(path)))

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False) -> None:  # type: ignore[override]
        """In the folder of a quantized model, what loading needs stays in the file."""
        if push_to_hub:
            raise ValueError("Saving an INCConfig does not support push_to_hub.")
        path = Path(save_directory, self.CONFIG_NAME).expanduser()
        kept = {name: value for name, value in _read(path).items() if name in BOOKKEEPING}
        with replacing_file(path) as staged:
            staged.write_text(json.dumps(self.to_dict() | kept, indent=2) + "\n", encoding="utf-8")


def _read(path: Path) -> dict[str, Any]:
    values = read_json(path)
    if not all(isinstance(values.get(part), dict | None) for part in PARTS):
        raise ValueError(f"{path} is damaged: its {', '.join(PARTS)} must be objects.")
    return values


def _quantization(config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping | None) and not hasattr(config, "to_dict"):
        raise TypeError(f"quantization={config!r} must be a quantization config or a dict.")
    values = dict(config or {}) if isinstance(config, Mapping | None) else config.to_dict()
    is_static = "dynamic" not in str(values.get("approach"))
    samples = values.get("calibration_sampling_size") if is_static else None
    return values and {"is_static": is_static, "dataset_num_samples": samples} | values


def _pruning(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping | None):
        return dict(config or {})
    settings = getattr(config, "weight_compression", config)
    return {"approach": settings.pruning_type, "pattern": settings.pattern, "sparsity": settings.target_sparsity}


def _distillation(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping | None):
        return dict(config or {})
    return {
        "teacher_model_name_or_path": public_name(getattr(config.teacher_model, "name_or_path", None)),
        "temperature": getattr(config.criterion, "temperature", None),
    }
