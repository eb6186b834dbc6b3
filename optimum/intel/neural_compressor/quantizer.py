"""`INCQuantizer` and `convert_to_quantized_model`."""

import copy
import os
from typing import Any

import torch
from torch import nn

from optimum.quantization_base import OptimumQuantizer

from .auto import check_config, quantize_in_place, save_low_bit
from .checkpoint.folder import check_output
from .checkpoint.sizes import expected_bytes
from .conversion.errors import check_device, check_float_model
from .conversion.journal import resumable
from .conversion.team import current_team

DEFAULT_SEED = 42
DEFAULT_BATCH_SIZE = 8


def convert_to_quantized_model(
    model: Any, config: Any, device: str | torch.device = "cpu", for_inference: bool = True
) -> Any:
    """Quantizes `model` in place, and returns it in eval mode.

    There is one kind of layer, which both runs and saves, so the result serves either value of `for_inference`.
    """
    check_device(device)
    return quantize_in_place(model, config)


class INCQuantizer(OptimumQuantizer):
    """Quantizes a copy of a model, and saves it. The float model stays as it is."""

    def __init__(
        self,
        model: Any,
        eval_fn: Any = None,
        calibration_fn: Any = None,
        task: str | None = None,
        seed: int = DEFAULT_SEED,
    ) -> None:
        _refuse(eval_fn=eval_fn, calibration_fn=calibration_fn)
        check_float_model(model)
        self._original_model, self.task, self.seed = model, task, seed
        self._quantized_model: Any = None

    @classmethod
    def from_pretrained(cls, model: Any, **kwargs: Any) -> "INCQuantizer":  # type: ignore[override]
        return cls(model, **kwargs)

    def quantize(  # type: ignore[override]
        self,
        quantization_config: Any,
        save_directory: str | os.PathLike[str],
        calibration_dataset: Any = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        data_collator: Any = None,
        remove_unused_columns: bool = True,
        file_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.pop("weight_only", None)  # The config says so already.
        _refuse(data_collator=data_collator, file_name=file_name, **kwargs)
        if not remove_unused_columns:
            raise ValueError("remove_unused_columns=False is not supported: calibration reads one column.")
        config = copy.copy(check_config(quantization_config))
        if calibration_dataset is not None:
            if config.dataset is not None:
                raise ValueError("Give calibration_dataset or the config's dataset, not both.")
            config.dataset = calibration_dataset
        if batch_size != DEFAULT_BATCH_SIZE:
            config.batch_size = batch_size
        if self.seed != DEFAULT_SEED:
            config.seed = self.seed
        check_output(save_directory, expected_bytes(self._original_model.num_parameters(), config.recipe()))
        team = current_team()
        with resumable(config, save_directory, team):
            model = _copy_sharing_matrices(self._original_model)
            self._quantized_model = quantize_in_place(model, config, dtype=torch.float32)
            save_low_bit(self._quantized_model, save_directory, is_main_process=team.rank == 0)
        team.wait()


def _refuse(**arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(f"{', '.join(given)} is not supported with weight-only quantization.")


def _copy_sharing_matrices(model: nn.Module) -> nn.Module:
    """The matrices are only read, so the copy needs no memory for them."""
    shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters() if p.dim() > 1}
    return copy.deepcopy(model, shared)
