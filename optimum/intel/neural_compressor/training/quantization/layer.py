"""A layer in training: it keeps its float parameter, and sees a rounded one during its own forward pass."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...checkpoint.report import LayerRecord
from ...conversion.int8.input_group import WORDS
from ...conversion.model.targets import Target
from ...kernels.backends import pack
from ...kernels.matrix import as_filters, as_matrix
from ...weight import InputScales, Rounding
from ..technique import Export
from .inputs import InputRounder

METHOD = "training"


class TrainedLayer:
    """All that rounds one weight. `rounder` becomes a child of its module, so that it is trained and saved with it."""

    def __init__(
        self, target: Target, record: LayerRecord, rounding: Rounding, rounder: Any, inputs: InputRounder | None = None
    ) -> None:
        self.record, self.rounding, self.rounder, self.inputs = record, rounding, rounder, inputs
        # Not the target itself, whose weight FSDP will replace.
        self.key, self.transposed, self.is_convolution = target.names[0], target.transposed, bool(target.window)
        self._blank = copy.deepcopy(rounder).to("meta")

    def attach(self, target: Target) -> None:
        module, name = target.holders[0]
        module.add_module(f"{name}_rounder", self.rounder)
        for holder, key in dict.fromkeys(target.holders):
            hooks = _Hooks(self, key)
            holder.register_forward_pre_hook(hooks.before, with_kwargs=True)
            holder.register_forward_hook(hooks.after, always_call=True)

    def rounded_weight(self, weight: torch.Tensor) -> torch.Tensor:
        values = as_matrix(weight) if self.is_convolution else weight.mT if self.transposed else weight
        if self.inputs and (multipliers := self.inputs.multipliers_on(weight.device)) is not None:
            multipliers = multipliers.repeat(values.shape[-1] // len(multipliers))
            values = (self.rounder(values / multipliers) * multipliers).to(weight.dtype)
        else:
            values = self.rounder(values)
        if self.is_convolution:
            return as_filters(values, tuple(weight.shape[2:])).contiguous()
        return values.mT if self.transposed else values

    def rounded_input(self, x: torch.Tensor) -> torch.Tensor:
        assert self.inputs
        # Under dynamic, each pixel stands in for the windows that it is part of.
        return self.inputs(x.movedim(1, -1)).movedim(-1, 1) if self.is_convolution else self.inputs(x)

    def export(self, target: Target, export: Export, dtype: torch.dtype) -> LayerRecord:
        """Packs the weight of `target`, which is this layer's in the final model."""
        kept_inputs = export.kept_inputs.get(target.name)
        rounder = copy.deepcopy(self._blank).to_empty(device="cpu")
        rounder.load_state_dict({name: export.state[f"{self.key}_rounder.{name}"] for name in rounder.state_dict()})
        rounder.keep(export.kept_outputs.get(target.name), kept_inputs)
        rounding = self.inputs.rounding if self.inputs else self.rounding
        scales = self.inputs.scales(kept_inputs) if self.inputs else InputScales()
        if scales.multipliers is not None:
            scales = replace(scales, multipliers=scales.multipliers.repeat(target.inputs // len(scales.multipliers)))
        target.transposed = self.transposed
        target.observe()
        floats = [values if scales.multipliers is None else values / scales.multipliers for values in target.floats()]
        weights = [replace(weight, input_scales=scales) for weight in rounder.quantize(floats)]
        kind = {"is_table": target.is_table, "convolves": self.is_convolution}
        target.hold([pack(weight, rounding=rounding, **kind) for weight in weights], dtype)
        scheme = f"{rounder.scheme}, {WORDS[rounding]}" if self.inputs else self.record.scheme
        return replace(self.record, scheme=scheme, method=METHOD)


class _Hooks:
    def __init__(self, layer: TrainedLayer, name: str) -> None:
        self.layer, self.name = layer, name

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An attribute hides the parameter of the same name, whatever the module's own code does with it.
        vars(module)[self.name] = self.layer.rounded_weight(module._parameters[self.name])
        if not self.layer.inputs or isinstance(module, nn.Embedding):
            return None
        if args:
            return (self.layer.rounded_input(args[0]), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: self.layer.rounded_input(kwargs[first])}

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        vars(module).pop(self.name, None)
