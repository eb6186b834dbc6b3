"""`INCWeightQuantizationConfig`."""

import copy
import inspect
import os
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..algorithms.gptq import GptqOptions
from ..weight import WHOLE_ROW, Rounding, Scheme
from .recipe import Calibration, Recipe

FLOAT_BITS = 16
FLOAT_NAMES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GPTQ_DEFAULTS = {
    "num_samples": 32,
    "batch_size": 4,
    "seq_len": 512,
    "desc_act": True,
    "damp_percent": 0.01,
    "block_size": 32,
    "static_groups": True,
    "true_sequential": False,
}


class Method(str, Enum):
    RTN = "rtn"
    GPTQ = "gptq"

    def __str__(self) -> str:
        return self.value


class INCWeightQuantizationConfig(QuantizationConfigMixin):
    """How to quantize a model's weights. docs/api.md describes each argument."""

    def __init__(
        self,
        bits: int = 4,
        sym: bool = False,
        group_size: int | None = None,
        scale_dtype: str | torch.dtype | None = None,
        compute_dtype: str | torch.dtype | None = None,
        use_layer_wise: bool | None = False,
        quant_method: str = "rtn",
        num_samples: int | None = None,
        batch_size: int | None = None,
        seq_len: int | None = None,
        tokenizer: Any = None,
        dataset: Any = None,
        *,
        desc_act: bool | None = None,
        damp_percent: float | None = None,
        block_size: int | None = None,
        static_groups: bool | None = None,
        true_sequential: bool | None = None,
        use_mse_search: bool | None = None,
        embedding_bits: int = 8,
        modules_to_not_convert: list[str] | None = None,
        dataset_column: str | None = None,
        seed: int = 42,
    ) -> None:
        self.bits, self.sym, self.embedding_bits = bits, sym, embedding_bits
        self.group_size = group_size if group_size is not None else WHOLE_ROW if bits == 8 else 128
        self.scale_dtype = _dtype_name("scale_dtype", scale_dtype or "fp16", [*FLOAT_NAMES])
        self.compute_dtype = _dtype_name("compute_dtype", compute_dtype or "int8", ["int8", *FLOAT_NAMES])
        self.use_layer_wise, self.modules_to_not_convert = use_layer_wise, modules_to_not_convert
        self.quant_method = _method(quant_method)
        self.tokenizer, self.dataset, self.dataset_column, self.seed = tokenizer, dataset, dataset_column, seed
        self.num_samples, self.batch_size, self.seq_len = num_samples, batch_size, seq_len
        self.desc_act, self.damp_percent, self.block_size = desc_act, damp_percent, block_size
        self.static_groups, self.true_sequential = static_groups, true_sequential
        self.use_mse_search = self.quant_method == Method.GPTQ if use_mse_search is None else use_mse_search
        if self.quant_method == Method.GPTQ:
            self.__dict__.update({name: value for name, value in GPTQ_DEFAULTS.items() if getattr(self, name) is None})
        self.recipe()

    def recipe(self) -> Recipe:
        """Checks the attributes as they are now, since a program may have set them."""
        _check_flags(self, "sym", "use_mse_search")
        scheme = Scheme(self.bits, self.group_size, bool(self.sym))
        if self.use_layer_wise:
            raise ValueError("use_layer_wise=True is not supported: the float model is loaded whole.")
        if type(self.embedding_bits) is not int or self.embedding_bits not in (4, 8, FLOAT_BITS):
            raise ValueError(f"embedding_bits={self.embedding_bits!r} is not supported: use 4, 8, or 16 for float.")
        skipped = self.modules_to_not_convert or ()
        if not isinstance(skipped, list | tuple) or not all(isinstance(name, str) for name in skipped):
            raise ValueError(f"modules_to_not_convert={skipped!r} must be a list of module names.")
        if not (self.tokenizer is None or isinstance(self.tokenizer, str | os.PathLike) or callable(self.tokenizer)):
            raise ValueError(f"tokenizer={self.tokenizer!r} must be a tokenizer, or its folder or Hub name.")
        embedding_scheme = None
        if self.embedding_bits != FLOAT_BITS:
            # At 8 bits, zero points gain nothing.
            embedding_scheme = Scheme(
                self.embedding_bits, self.group_size, self.embedding_bits == 8 or scheme.symmetric
            )
        compute = _dtype_name("compute_dtype", self.compute_dtype, ["int8", *FLOAT_NAMES])
        return Recipe(
            scheme=scheme,
            embedding_scheme=embedding_scheme,
            scale_dtype=FLOAT_NAMES[_dtype_name("scale_dtype", self.scale_dtype, [*FLOAT_NAMES])],
            search=bool(self.use_mse_search),
            rounding=Rounding.ONCE if compute == "int8" else Rounding.NONE,
            model_dtype=FLOAT_NAMES.get(compute),
            skipped_modules=tuple(skipped),
            calibration=self._calibration(),
            tokenizer=self.tokenizer,
        )

    def _calibration(self) -> Calibration | None:
        given = {name: getattr(self, name) for name in (*GPTQ_DEFAULTS, "dataset", "dataset_column")}
        given = {name: value for name, value in given.items() if value is not None}
        if _method(self.quant_method) == Method.RTN:
            if given:
                raise ValueError(
                    f"{', '.join(given)} would have no effect: rtn does not calibrate. Use the method gptq."
                )
            return None
        if self.dataset is None and self.dataset_column is not None:
            raise ValueError("dataset_column would have no effect without a dataset.")
        _check_flags(self, "desc_act", "static_groups", "true_sequential")
        values: dict[str, Any] = GPTQ_DEFAULTS | given | {"seed": self.seed}
        for name, least in {"num_samples": 1, "batch_size": 1, "seq_len": 2, "block_size": 1, "seed": 0}.items():
            if type(values[name]) is not int or values[name] < least:
                raise ValueError(f"{name}={values[name]!r} must be a whole number of at least {least}.")
        if not isinstance(values["damp_percent"], int | float) or not 0 <= values["damp_percent"] <= 1:
            raise ValueError(f"damp_percent={values['damp_percent']!r} must be from 0 to 1.")
        if values["desc_act"] and not values["static_groups"]:
            raise ValueError("static_groups=False needs desc_act=False: act-order is done with static groups only.")
        options = GptqOptions(
            *(values[name] for name in ("damp_percent", "block_size", "desc_act", "static_groups")),
            search=bool(self.use_mse_search),  # type: ignore[misc]
        )
        sizes = values["num_samples"], values["seq_len"], values["batch_size"]
        return Calibration(self.dataset, self.dataset_column, *sizes, self.seed, values["true_sequential"], options)

    def post_init_cpu(self) -> None:
        self.recipe()

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, less the tokenizer and dataset: a saved model reveals neither paths nor text."""
        names = inspect.signature(INCWeightQuantizationConfig.__init__).parameters
        values = {name: getattr(self, name) for name in names if name not in ("self", "tokenizer", "dataset")}
        # A program may have set these in any spelling.
        return values | {
            "quant_method": str(_method(self.quant_method)),
            "scale_dtype": _dtype_name("scale_dtype", self.scale_dtype, [*FLOAT_NAMES]),
            "compute_dtype": _dtype_name("compute_dtype", self.compute_dtype, ["int8", *FLOAT_NAMES]),
            "dataset_column": None,
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, INCWeightQuantizationConfig) and self.to_dict() == other.to_dict()

    def __deepcopy__(self, memo: dict[int, Any]) -> "INCWeightQuantizationConfig":
        # Transformers copies configs freely, and a dataset may be large or a generator.
        return copy.copy(self)

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        os.makedirs(save_directory, exist_ok=True)
        self.to_json_file(Path(save_directory, "quantize_config.json"))


def _method(name: Any) -> Method:
    spelling = str(getattr(name, "value", name)).lower()
    if spelling == "inc":  # The name under which Transformers knows this package.
        return Method.RTN
    if spelling not in list(Method):
        raise ValueError(f"quant_method={name!r} is not supported: use {' or '.join(Method)}.")
    return Method(spelling)


def _dtype_name(argument: str, value: str | torch.dtype, choices: list[str]) -> str:
    name = str(value).lower().removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
    if name not in choices:
        raise ValueError(f"{argument}={value!r} is not supported: use one of {', '.join(choices)}.")
    return name


def _check_flags(config: INCWeightQuantizationConfig, *names: str) -> None:
    for name in names:
        if getattr(config, name) not in (True, False, None):
            raise ValueError(f"{name}={getattr(config, name)!r} must be True or False.")
