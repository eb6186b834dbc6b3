"""Reads another tool's tensors for a model that is still on the meta device, and checks them against it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...kernels.backends import pack
from ...nn.layers import find_holder, parameters_with_names
from ...nn.tensor import MatrixTensor
from ...weight import FLOAT_TYPES, QuantizedWeight, Rounding, is_finite
from ..limits import check_size
from ..pickles import UnsupportedFile
from ..weight_files import is_optional, is_saved_class
from .experts import join_experts
from .layer import Format, StoredLayer
from .places import Place, Places
from .store import Store


@dataclass
class Contents:
    packed: dict[str, MatrixTensor]  # By the model's names.
    floats: dict[str, torch.Tensor]  # By the model's names too, but for those that Transformers must convert or judge.
    unused: list[str]  # By the folder's names.


class ForeignReader:
    """Raises `UnsupportedFile` for what we don't read, and ValueError for damage."""

    def __init__(self, model: Any, store: Store, stored_as: Format, rounding: Rounding) -> None:
        renamed = stored_as.renames(store)
        if twice := store.keys() & renamed.values():
            raise ValueError(f"{min(twice)} is stored twice")
        store = {renamed.get(key, key): read for key, read in store.items()}
        self.model, self.store, self.format, self.rounding = model, store, stored_as, rounding
        self.places = Places(model)
        self.modules: dict[str, list[str]] = defaultdict(list)
        for key in store:
            module, _, suffix = key.rpartition(".")
            self.modules[module].append(suffix)
        self.layers = {module for module, suffixes in self.modules.items() if stored_as.marker in suffixes}

    def read(self) -> Contents:
        self._check_names()
        sources = self._sources()
        loose = {key: self.places.find(key) for key in self.store if self._is_loose(key)}
        self._check_complete([*(Place(name) for name in sources), *filter(None, loose.values())])
        packed = {name: self._read_weight(name, layers) for name, layers in sources.items()}
        floats = dict(self._read_floats(loose, packed))
        check_size(self.model, sum(tensor.numel() for tensor in floats.values()), set(packed))
        return Contents(packed, floats, self._unused(sources, loose))

    def _unused(self, sources: dict[str, dict[Place, str]], loose: dict[str, Place | None]) -> list[str]:
        """Such as a head of another task, or layers that predict further tokens. A module stands for all in it."""
        taken = {layer for layers in sources.values() for layer in layers.values()}
        # Older models stored in each block some buffers that are now held once.
        buffers = {name.rpartition(".")[2] for name, _ in self.model.named_buffers()} - {"weight", "bias"}
        used = {key for key in self.store if loose.get(key) or key.rpartition(".")[0] in taken}
        needed = {prefix for key in used for prefix in _prefixes(key)}
        unused = [key for key in self.store.keys() - used if key.rpartition(".")[2] not in buffers]
        return sorted({next((each for each in _prefixes(key) if each not in needed), key) for key in unused})

    def _check_names(self) -> None:
        known = {self.format.marker, *self.format.parts, "bias"}
        for module, suffixes in self.modules.items():
            if module in self.layers and (unknown := set(suffixes) - known):
                raise UnsupportedFile(f"{module} has a tensor {min(unknown)}, which {self.format.name} does not")
            is_stray = module not in self.layers and len(suffixes) == 1 and suffixes[0] in self.format.strays
            if is_stray and not self.places.find(key := f"{module}.{suffixes[0]}"):
                raise UnsupportedFile(f"{self.format.strays[suffixes[0]]} ({key})")
        if not self.layers:
            raise ValueError(f"its config says {self.format.name}, but no layer has a {self.format.marker}")

    def _is_loose(self, key: str) -> bool:
        module, _, suffix = key.rpartition(".")
        return module not in self.layers or suffix == "bias"

    def _sources(self) -> dict[str, dict[Place, str]]:
        """The stored layers that make each weight."""
        sources: dict[str, dict[Place, str]] = defaultdict(dict)
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        for layer in sorted(self.layers):
            if place := self.places.find(key := f"{layer}.weight"):
                if place.is_rearranged:
                    raise UnsupportedFile(f"Transformers rearranges the weight of {layer}, which is packed")
                sources[place.name][place] = layer
            elif is_saved_class(self.model) and not any(re.search(pattern, key) for pattern in ignored):
                raise ValueError(f"it stores {layer}, which the model of config.json does not have")
        return sources

    def _check_complete(self, places: list[Place]) -> None:
        """Now, or Transformers would first make up each missing matrix."""
        if any(place.is_rearranged for place in places):  # One tensor may then fill several.
            return
        filled, ties = {place.name for place in places}, self.model.all_tied_weights_keys
        filled |= {source for name, source in ties.items() if name in filled}
        for parameter, names in parameters_with_names(self.model):
            if parameter.dim() > 1 and not any(ties.get(name, name) in filled or is_optional(name) for name in names):
                raise ValueError(f"the weights of {names[0].removesuffix('.weight')} are missing")

    def _read_weight(self, name: str, layers: dict[Place, str]) -> MatrixTensor:
        module, shape = find_holder(self.model, name)[0], self.model.get_parameter(name).shape
        first = next(iter(layers))
        transposed, stacked = isinstance(module, Conv1D), first.expert is not None
        if len(shape) != 2 + stacked:
            raise UnsupportedFile(f"{layers[first]} is packed, but is no linear layer or embedding")
        outputs, inputs = reversed(shape) if transposed else shape[-2:]
        if stacked:
            if len(layers) != shape[0] * first.parts or any((place.expert or 0) >= shape[0] for place in layers):
                raise ValueError(f"{name} has {shape[0]} experts of {first.parts} layers, but {len(layers)} are packed")
            parts = [self._read_layer(layers[place], outputs // first.parts, inputs) for place in sorted(layers)]
            with _naming(name):
                weights = join_experts([parts[at : at + first.parts] for at in range(0, len(parts), first.parts)])
        else:
            weights = [self._read_layer(layers[first], outputs, inputs, type(module).__name__)]
        is_table = isinstance(module, nn.Embedding)
        matrices = [pack(weight, rounding=self.rounding, is_table=is_table) for weight in weights]
        return MatrixTensor(matrices, torch.float32, transposed, stacked)

    def _read_layer(self, layer: str, outputs: int, inputs: int, class_name: str = "Linear") -> QuantizedWeight:
        tensors = {suffix: self.store[f"{layer}.{suffix}"]() for suffix in self.modules[layer] if suffix != "bias"}
        with _naming(layer):
            return self.format.read(StoredLayer(layer, tensors, outputs, inputs, class_name))

    def _read_floats(
        self, loose: dict[str, Place | None], packed: dict[str, MatrixTensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for key, place in loose.items():
            tensor = self.store[key]()
            if place is None:
                layer = key.removesuffix(".bias")
                if layer == key or not self.places.find(f"{layer}.weight"):
                    yield key, tensor
                elif tensor.any():  # Some tools give every layer a bias, of zeros if it had none.
                    raise ValueError(f"{layer} has a bias, but the model of config.json gives it none")
                continue
            parameter = self.model.get_parameter(place.name)
            if place.name in packed or (parameter.is_floating_point() and tensor.dtype not in FLOAT_TYPES):
                raise ValueError(f"{key} is {tensor.dtype}, which does not fit the tensors beside it")
            if not is_finite(tensor):
                raise ValueError(f"{key} holds NaN or infinity")
            if place == Place(place.name) and tensor.shape != parameter.shape:
                raise ValueError(f"{key} is {list(tensor.shape)}, but config.json makes it {list(parameter.shape)}")
            yield (place.name if place == Place(place.name) else key), tensor


def _prefixes(key: str) -> Iterator[str]:
    return accumulate(key.split("."), "{}.{}".format)


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        kind = UnsupportedFile if isinstance(error, UnsupportedFile) else ValueError
        raise kind(f"{layer} can't be read: {error}") from error
