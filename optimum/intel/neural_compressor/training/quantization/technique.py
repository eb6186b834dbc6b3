"""Quantization-aware training, as `INCTrainer` sees it."""

from dataclasses import replace
from typing import Any

import torch

from ...configuration.aware_training import QuantizationAwareTrainingConfig
from ...configuration.weight_spec import WeightSpec
from ...conversion.checks import check_float_model, check_float_weights
from ...conversion.model.probe import is_causal
from ...conversion.model.state import cast, stop_rescaling
from ...conversion.model.targets import find_targets
from ...conversion.ranks import current_ranks
from ...conversion.request import on_device, resolve
from ...integrations.hf_quantizer import choose_tokenizer, finish_quantized
from ...kernels.library import SPAN
from ...nn.layers import run_experts_one_by_one
from ...weight import Rounding
from ..technique import Export, Technique, TrainingRun
from .inputs import InputRounder, Observation, update_ranges
from .layer import TrainedLayer
from .start import start_int8, start_learned

SCHEME_FIELDS = ("bits", "group_size", "symmetric")


class AwareTraining(Technique):
    name = "quantization"

    def __init__(self, config: Any) -> None:
        if isinstance(config, QuantizationAwareTrainingConfig):
            config.resolve()
        elif isinstance(spec := (request := resolve(config)).spec, WeightSpec):
            config, self.weight_spec = request.config, spec
        else:
            raise TypeError(
                "PostTrainingQuantConfig is for INCQuantizer. To train for int8, use QuantizationAwareTrainingConfig."
            )
        self.config = config
        self.layers: dict[str, TrainedLayer] = {}

    @torch.no_grad()
    def prepare(self, model: Any, run: TrainingRun) -> None:
        if run.args.n_gpu > 1:
            raise ValueError("Quantization-aware training takes one GPU a process: start it with torchrun.")
        if any(name.endswith("_rounder") for name, _ in model.named_modules()):
            raise ValueError("Another trainer has prepared this model for quantization: go on with that trainer.")
        device = next(model.parameters()).device
        try:
            self._start(model.cpu(), run, device)
        finally:
            model.to(device)
        # Processors of different kinds may calibrate a little differently.
        self.load_state_dict(current_ranks().gather(self.state_dict())[0])

    def _start(self, model: Any, run: TrainingRun, device: torch.device) -> None:
        """`device` computes, unless the config names another."""
        check_float_model(model)
        stop_rescaling(model)
        if isinstance(self.config, QuantizationAwareTrainingConfig):
            spec, observation = self.config.resolve(is_causal(model)), Observation()
            layers, self.report = start_int8(model, on_device(spec, device), run, observation)
            self.final_config, self.dtype = self.config.post_training(bool(spec.static)), torch.float32
            if spec.static:
                self._padding_hooks = observation.follow(model)
        else:
            tokenizer = choose_tokenizer(self.config, model, run.tokenizer)
            layers, self.report = start_learned(model, on_device(self.weight_spec, device), tokenizer, run)
            self.final_config, self.dtype = self.config, self.weight_spec.model_dtype or torch.float32
        for target, layer in layers.items():
            layer.attach(target)
            self.layers[target.name] = layer

    def after_update(self, step: int) -> None:
        update_ranges(self._input_rounders())

    def state_dict(self) -> dict[str, torch.Tensor]:
        state = {}
        for name, layer in self.layers.items():
            state[f"{name}/scheme"] = torch.tensor([getattr(layer.rounder.scheme, field) for field in SCHEME_FIELDS])
            if layer.inputs:
                state |= {f"{name}/{key}": value for key, value in layer.inputs.state_dict().items()}
        return state

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        ours, theirs = (_by_layer(each) for each in (self.state_dict(), state))
        for name in sorted({*ours, *theirs}):
            if _kind(ours.get(name)) != _kind(theirs.get(name)):
                raise ValueError(f"The checkpoint quantizes {name} in another way: resume with the same config.")
        for name, layer in self.layers.items():
            if layer.inputs:
                layer.inputs.load_state_dict(theirs[name])

    def input_grain(self, layer_name: str) -> int:
        if (layer := self.layers.get(layer_name)) is None:
            return 1
        return SPAN if layer.is_convolution else max(layer.rounder.scheme.group_size, 1)

    @torch.no_grad()
    def export(self, export: Export) -> None:
        model = export.model
        check_float_weights(model)  # Training may have diverged.
        run_experts_one_by_one(model)
        stop_rescaling(model, self.dtype)
        targets = [target for target in find_targets(model, convolutions=True) if target.name in self.layers]
        cast(model, self.dtype, keep={id(target.weight) for target in targets})
        records = {target.name: self.layers[target.name].export(target, export, self.dtype) for target in targets}
        kept = [record for record in self.report.layers if record.name in records or record.name not in self.layers]
        report = replace(self.report, layers=[records.get(record.name, record) for record in kept])
        tokenizer = choose_tokenizer(self.config, model, export.tokenizer)
        export.model = finish_quantized(model, self.final_config, report, tokenizer)

    def facts(self) -> dict[str, Any]:
        is_static = any(rounder.rounding == Rounding.STATIC for rounder in self._input_rounders())
        return {"is_static": is_static, "dataset_num_samples": None, "aware_training": True}

    def _input_rounders(self) -> list[InputRounder]:
        return [layer.inputs for layer in self.layers.values() if layer.inputs]


def _by_layer(state: dict[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    layers: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in state.items():
        name, _, part = key.rpartition("/")
        layers.setdefault(name, {})[part] = tensor
    return layers


def _kind(state: dict[str, torch.Tensor] | None) -> tuple[list[int], bool] | None:
    return (state["scheme"].tolist(), "range" in state) if state else None
