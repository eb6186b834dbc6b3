"""The finished steps of a run, kept on disk so that a killed run can go on where it stopped."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from xxhash import xxh3_64_hexdigest

from ...atomic import PREFIX, check_room, replacing_file
from ...configuration.weight_spec import WeightSpec
from ...notices import logger
from ..model.targets import values_of
from ..ranks import Ranks

SETTINGS_FILE = "inc_unfinished.json"
ENTRY_FILES = "inc-piece-*"

Tensors = dict[str, torch.Tensor]


class Journal:
    """Without a folder it keeps nothing. The folder is made with the first entry, so bad input leaves none."""

    def __init__(self, folder: Path | None, settings: dict[str, str], ranks: Ranks) -> None:
        self.folder, self.settings, self.ranks = folder, settings, ranks
        if folder and folder.exists():
            self.folder = self._own_place(folder)
        elif folder:
            check_room(folder, folder)
        ranks.wait()  # No rank writes before all have looked.

    def has(self, name: str) -> bool:
        """Each rank keeps its own entries, since machines need not share a disk."""
        return bool(self.folder) and self.ranks.total(self._path(name).exists()) == self.ranks.size

    def load(self, name: str) -> Tensors:
        with contextlib.suppress(SafetensorError), safe_open(self._path(name), "pt", backend="pread") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if file.metadata() == _checksum(tensors):
                return tensors
        raise ValueError(f"{self._path(name)} is damaged: delete it, and that step is done again.")

    def save(self, name: str, tensors: Tensors) -> None:
        if not self.folder:
            return
        try:
            if not (settings := self.folder / SETTINGS_FILE).exists():
                with replacing_file(settings) as staged:
                    staged.write_text(json.dumps(self.settings, indent=2), "utf-8")
            own = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
            with replacing_file(self._path(name)) as staged:
                save_file(own, staged, _checksum(own))
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"{self.folder} can't be written ({getattr(error, 'strerror', None) or error}). "
                "What is finished is kept there: make room, and run the same again."
            ) from error

    def remember(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        if self.has(name):
            return self.load(name)
        self.save(name, tensors := compute())
        return tensors

    def _path(self, name: str) -> Path:
        assert self.folder
        return self.folder / ENTRY_FILES.replace("*", f"{name}-rank{self.ranks.rank}.safetensors")

    def _own_place(self, folder: Path) -> Path:
        """`folder`, or one inside it if it holds the entries of a run with other settings."""
        try:
            earlier = dict(json.loads((folder / SETTINGS_FILE).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            if folder.is_dir() and all(name.startswith(PREFIX) for name in os.listdir(folder)):
                return folder
            raise FileExistsError(
                f"{folder} is not the work folder of an unfinished run: move it away, or give another work_dir."
            ) from error
        if earlier == self.settings:
            return folder
        changed = [name for name in self.settings | earlier if earlier.get(name) != self.settings.get(name)]
        logger.warning(
            "optimum-inc: %s holds an unfinished run that differs in: %s. Its blocks are not used. "
            "It can be resumed until this run has ended.",
            folder,
            ", ".join(changed),
        )
        return folder / f"{PREFIX}{xxh3_64_hexdigest(json.dumps(self.settings, sort_keys=True).encode())}"


def _checksum(tensors: Tensors) -> dict[str, str]:
    """A wrong byte would go into the saved model unseen."""
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = _crc([tensor], zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total))
    return {"crc32": str(total)}


def fingerprint(model: Any, spec: WeightSpec, samples: list[torch.Tensor], ranks: Ranks) -> dict[str, str]:
    """All that decides the result, so that a run goes on only from its own entries. It holds no text or path."""
    calibration = spec.calibration and replace(spec.calibration, dataset=None, column=None)
    plain = asdict(replace(spec, calibration=calibration, tokenizer=None, work_dir=None, layer_wise=None))
    del plain["device"]
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    return {name.replace("_", " "): str(value) for name, value in plain.items()} | {
        "the model's weights": str(_crc(map(values_of, model.parameters()))),
        "the model's config": str(zlib.crc32(json.dumps(config, sort_keys=True, default=str).encode())),
        "the dataset": str(_crc(samples)),
        "the number of processes": str(ranks.size),
    }


def _crc(tensors: Iterable[torch.Tensor], total: int = 0) -> int:
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().data, total)
    return total
