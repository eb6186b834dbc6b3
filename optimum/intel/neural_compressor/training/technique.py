"""What `INCTrainer` asks of a technique. Techniques run in the order pruning, distillation, quantization."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

Inputs = dict[str, Any]


@dataclass(frozen=True)
class TrainingRun:
    args: Any  # The TrainingArguments.
    tokenizer: Any
    # One shuffled pass over the training set, on the model's device. Every call and every rank gets the same batches.
    batches: Callable[[], Iterator[Inputs]]
    first_columns: Inputs  # What the first batch has of `Technique.columns`. `batches` leaves those out.
    is_resumed: bool  # `load_state_dict` will follow, so calibration would be wasted.
    is_sharded: bool  # FSDP will shard the model.
    compare_logits: Callable[..., torch.Tensor]  # The trainer's `compute_distillation_loss`, which users override.


@dataclass(frozen=True)
class ForwardPass:
    """One forward pass of training."""

    inputs: Inputs  # What the model was given, labels included.
    columns: Inputs  # Those that techniques asked for in `Technique.columns`.
    outputs: Any


@dataclass
class Export:
    """The final model in the making."""

    # At first a float copy on the CPU, as it was before any `prepare`, with the trained weights. Change or replace it.
    model: Any
    # The whole state dict of the model in training, with what techniques added to it. Only to be read.
    state: dict[str, torch.Tensor]
    tokenizer: Any
    input_grain: Callable[[str], int]
    # By module name, the indices that are left of the layers that pruning made smaller.
    kept_outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    kept_inputs: dict[str, torch.Tensor] = field(default_factory=dict)


class Technique:
    """Each method is optional. All but `facts` are called on every rank. The constructor only checks the config."""

    name: str  # Its key in inc_config.json and in checkpoints.
    columns: tuple[str, ...] = ()  # Of the dataset: they survive column removal, and the model does not get them.
    needs_labels = True  # False if `loss` gives one that can do without the task's.

    def prepare(self, model: Any, run: TrainingRun) -> None:
        """Checks and changes the model, once, before it is wrapped or sharded and before there is an optimizer.

        Parameters and persistent buffers that it adds to the model are trained, saved and restored with the others.
        """

    def begin(self, step: int, total_steps: int) -> None:
        """At the start of each `train()`, after a checkpoint is loaded. `step` updates are done already."""

    def before_forward(self) -> None:
        """Before each forward pass of training, which `loss` then follows."""

    def loss(self, loss: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        """Takes and returns a mean over this batch. The trainer scales it for accumulation and for ranks."""
        return loss

    def before_update(self, step: int, learning_rate: float) -> None:
        """The gradients for update number `step`, counted from 1, are averaged over the ranks and clipped."""

    def after_update(self, step: int) -> None:
        """Before evaluation and checkpoints."""

    def is_settled(self) -> bool:
        """Whether the model is as compressed as was asked. Until then, no checkpoint counts as the best."""
        return True

    def state_dict(self) -> dict[str, torch.Tensor]:
        """What resuming needs beyond the model's own state dict. That of the first rank is saved."""
        return {}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        """For resuming, and for `load_best_model_at_end`. The tensors are on the CPU."""

    def input_grain(self, layer_name: str) -> int:
        """Inputs may be cut out of this layer only in aligned runs of so many."""
        return 1

    def export(self, export: Export) -> None:
        """Does its part to `export.model`, which is then saved with its `save_pretrained`. Training can go on."""

    def facts(self) -> dict[str, Any]:
        """Its part of inc_config.json."""
        return {}
