"""The techniques at work on one model, and the final model that they make of it."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import TrainerCallback

from .ranks import whole
from .technique import Export, Technique, TrainingRun

ORDER = ("pruning", "distillation", "quantization")
STATE_FILE = "inc_state.safetensors"


class Compression(TrainerCallback):
    """The trainer's callback, which hands each event to each technique."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.techniques: list[Technique] = []
        self.configs: dict[str, Any] = {}  # What each was made from.
        self.skeleton: Any = None

    def add(self, technique: Technique, config: Any, model: Any, run: TrainingRun) -> None:
        """It takes the place of an earlier one of its kind."""
        if technique.name == "quantization" and self.find(technique.name):
            raise ValueError("The model is being trained with another quantization_config: make a new trainer.")
        if self.skeleton is None:
            self.skeleton = _copy_with(model, {name: p.to("meta") for name, p in model.named_parameters()})
        technique.prepare(model, run)
        self.configs[technique.name] = config
        others = [each for each in self.techniques if each.name != technique.name]
        self.techniques = sorted([*others, technique], key=lambda each: ORDER.index(each.name))

    def find(self, name: str) -> Any:
        return next((technique for technique in self.techniques if technique.name == name), None)

    def facts(self) -> dict[str, dict[str, Any]]:
        return {name: technique.facts() if (technique := self.find(name)) else {} for name in ORDER}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for technique in self.techniques:
            technique.begin(state.global_step, state.max_steps)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for technique in self.techniques:
            technique.before_update(state.global_step + 1, float(kwargs["optimizer"].param_groups[0]["lr"]))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for technique in self.techniques:
            technique.after_update(state.global_step)

    def save_state(self, folder: Path, should_save: bool) -> None:
        state = {
            f"{technique.name}/{key}": whole(tensor).cpu().contiguous()
            for technique in self.techniques
            for key, tensor in ({"": torch.empty(0)} | technique.state_dict()).items()  # "" says that it took part.
        }
        if should_save:
            save_file(state, folder / STATE_FILE)

    def load_state(self, folder: Path) -> None:
        try:
            state = load_file(folder / STATE_FILE) if (folder / STATE_FILE).exists() else {}
        except SafetensorError as error:
            raise ValueError(f"{folder} is damaged: {STATE_FILE} can't be read ({error}).") from error
        stored, own = {key.partition("/")[0] for key in state}, {technique.name for technique in self.techniques}
        if stored != own:
            then, now = (" and ".join(sorted(names)) or "no compression" for names in (stored, own))
            raise ValueError(
                f"{folder} was saved with {then}, but this run has {now}. Resume with the same configs, "
                "or load it with from_pretrained to start a new run."
            )
        for technique in self.techniques:
            prefix = f"{technique.name}/"
            del state[prefix]
            technique.load_state_dict({k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)})

    def export(self, model: Any, state: dict[str, torch.Tensor], tokenizer: Any) -> Any:
        """A new model. `state` is the whole state dict of `model`, which stays as it is."""
        skeleton = self.skeleton if self.techniques else model
        final = _copy_with(
            skeleton, {name: state[name].to("cpu", copy=True) for name, _ in skeleton.named_parameters()}
        )
        for name, buffer in final.named_buffers():
            buffer.data = state.get(name, buffer).to("cpu", copy=True)
        final.config.update({key: getattr(model.config, key) for key in _SET_IN_TRAINING if hasattr(model.config, key)})
        if getattr(model, "generation_config", None) is not None:
            final.generation_config = copy.deepcopy(model.generation_config)

        def input_grain(layer_name: str) -> int:
            return math.lcm(*(technique.input_grain(layer_name) for technique in self.techniques))

        export = Export(final.eval(), state, tokenizer, input_grain)
        for technique in self.techniques:
            technique.export(export)
        return export.model


_SET_IN_TRAINING = ("problem_type", "pad_token_id", "bos_token_id", "eos_token_id", "id2label", "label2id")


def _copy_with(model: nn.Module, values: dict[str, torch.Tensor]) -> Any:
    """A copy with other values for its parameters. Tied ones stay tied."""
    memo = {id(p): nn.Parameter(values[name].detach(), p.requires_grad) for name, p in model.named_parameters()}
    copied = copy.deepcopy(model, memo)
    if copied.__dict__.pop("_original_forward", None):  # Accelerate's wrapper for mixed precision.
        del copied.forward
    return copied
