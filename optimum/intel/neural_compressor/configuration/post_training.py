"""`PostTrainingQuantConfig`, with the arguments that it had in Neural Compressor 2."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from enum import Enum
from typing import Any, TypeVar

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..kernels.devices import find_device
from .compat.neural_compressor_2 import weight_only_config
from .criteria import AccuracyCriterion, TuningCriterion
from .int8_spec import Int8Spec
from .names import checks_keywords
from .op_rules import NAMES, TYPES, check_int8, read_rules, write_rules
from .post_training_recipes import read_alphas
from .values import read_choice, read_count
from .weight_only import INCWeightQuantizationConfig


class INCQuantizationMode(Enum):
    DYNAMIC = "post_training_dynamic_quant"
    STATIC = "post_training_static_quant"
    AWARE_TRAINING = "quant_aware_training"
    WEIGHT_ONLY = "post_training_weight_only"


AUTO = "post_training_auto_quant"
APPROACHES = {
    "static": INCQuantizationMode.STATIC.value,
    "dynamic": INCQuantizationMode.DYNAMIC.value,
    "weight_only": INCQuantizationMode.WEIGHT_ONLY.value,
    "auto": AUTO,
}
# Each argument that has no counterpart here: the values that ask for what happens anyway, and why others can't work.
ALREADY_SO: dict[str, tuple[tuple[Any, ...], str]] = {
    "backend": (("default",), "the model runs on the kernels of optimum-inc"),
    "quant_format": (("default",), "it is an option of ONNX models"),
    "inputs": ((None, []), "it is an option of TensorFlow models"),
    "outputs": ((None, []), "it is an option of TensorFlow models"),
    "reduce_range": ((None, False), "the kernels don't overflow at the full range, on any CPU"),
    "diagnosis": ((False,), "model.quantization_report tells what was done to each layer"),
    "ni_workload_name": (("quantization",), "nothing is sent to Neural Insights"),
}
SMOOTHED_DOMAINS, OTHER_DOMAINS = ("auto", "nlp"), ("cv", "object_detection", "recommendation_system")

Criterion = TypeVar("Criterion", AccuracyCriterion, TuningCriterion)


@checks_keywords
class PostTrainingQuantConfig(QuantizationConfigMixin):
    """How to quantize a trained model. docs/int8.md describes each argument."""

    # What loading asks of every config.
    quant_method, tokenizer, use_layer_wise = "inc", None, False

    def __init__(
        self,
        device: str = "cpu",
        backend: str = "default",
        domain: str = "auto",
        recipes: dict[str, Any] | None = None,
        quant_format: str = "default",
        inputs: list[str] | None = None,
        outputs: list[str] | None = None,
        approach: str | INCQuantizationMode = "static",
        calibration_sampling_size: int | list[int] | None = None,
        op_type_dict: dict[str, Any] | list[Any] | None = None,
        op_name_dict: dict[str, Any] | list[Any] | None = None,
        reduce_range: bool | None = None,
        example_inputs: Any = None,
        excluded_precisions: list[str] | None = None,
        quant_level: str | int = "auto",
        accuracy_criterion: AccuracyCriterion | dict[str, Any] | None = None,
        tuning_criterion: TuningCriterion | dict[str, Any] | None = None,
        diagnosis: bool = False,
        ni_workload_name: str = "quantization",
    ) -> None:
        self.device, self.backend, self.domain, self.quant_format = device, backend, domain, quant_format
        self.recipes = {} if recipes is None else recipes
        self.inputs, self.outputs, self.example_inputs = inputs, outputs, example_inputs
        self.approach, self.calibration_sampling_size = approach, calibration_sampling_size
        self.op_type_dict, self.op_name_dict = op_type_dict, op_name_dict
        self.reduce_range, self.excluded_precisions, self.quant_level = reduce_range, excluded_precisions, quant_level
        self.accuracy_criterion = _read_criterion("accuracy_criterion", accuracy_criterion, AccuracyCriterion)
        self.tuning_criterion = _read_criterion("tuning_criterion", tuning_criterion, TuningCriterion)
        self.diagnosis, self.ni_workload_name = diagnosis, ni_workload_name
        self.weight_only() if self.is_weight_only else self.resolve()

    @property
    def approach(self) -> Any:
        return self._approach

    @approach.setter
    def approach(self, value: Any) -> None:
        spelling = str(getattr(value, "value", value)).lower()
        if not (found := [name for short, name in APPROACHES.items() if short in spelling]):
            raise ValueError(f"approach={value!r} is not supported: use one of {', '.join(APPROACHES)}.")
        self._approach = found[0]

    @property
    def is_weight_only(self) -> bool:
        return self.approach == APPROACHES["weight_only"]

    def resolve(self) -> Int8Spec:
        """Checks the attributes as they are now, since a program may have set them."""
        self._check_common()
        rules = read_rules(self.op_type_dict, self.op_name_dict)
        check_int8(rules)
        static = None if self.approach == AUTO else self.approach == APPROACHES["static"]
        for rule in rules if static is False else ():
            if (observer := rule.settings.activation.algorithm) in ("kl", "percentile"):
                raise ValueError(f"{rule}: algorithm={observer!r} would have no effect: use approach='static'.")
        alphas = read_alphas(self.recipes)
        return Int8Spec(
            static=static,
            rules=rules,
            alphas=() if alphas is None and self.domain in OTHER_DOMAINS else alphas,
            max_samples=self._samples(),
            example_inputs=self.example_inputs,
            accuracy=_read_criterion("accuracy_criterion", self.accuracy_criterion, AccuracyCriterion),
            tuning=_read_criterion("tuning_criterion", self.tuning_criterion, TuningCriterion),
            conservative=self.quant_level == 0,
            device=find_device(self.device),
        )

    def weight_only(self) -> INCWeightQuantizationConfig:
        """What approach="weight_only" stands for."""
        self._check_common()
        unused = {
            "example_inputs": self.example_inputs is not None,
            "quant_level": self.quant_level == 0,
            "accuracy_criterion": self.accuracy_criterion != AccuracyCriterion(),
            "tuning_criterion": self.tuning_criterion != TuningCriterion(),
        }
        if given := [name for name, is_given in unused.items() if is_given]:
            raise ValueError(f"{', '.join(given)} would have no effect with approach='weight_only'.")
        config = weight_only_config(read_rules(self.op_type_dict, self.op_name_dict), self.recipes, self._samples())
        config.device = find_device(self.device)
        return config

    def _check_common(self) -> None:
        for name, (accepted, reason) in ALREADY_SO.items():
            if (value := getattr(self, name)) not in accepted:
                raise ValueError(f"{name}={value!r} is not supported, since {reason}: leave it out.")
        read_choice("domain", self.domain, SMOOTHED_DOMAINS + OTHER_DOMAINS)
        read_choice("quant_level", self.quant_level, ("auto", 0, 1))
        excluded = self.excluded_precisions or []
        for precision in [excluded] if isinstance(excluded, str) else excluded:  # Neither is ever used.
            read_choice("excluded_precisions", precision, ("bf16", "fp16"))
        if not isinstance(self.recipes, Mapping):
            raise ValueError(f"recipes={self.recipes!r} must be a dict, such as {{'smooth_quant': True}}.")

    def _samples(self) -> int | None:
        size = self.calibration_sampling_size
        size = size[0] if isinstance(size, list | tuple) and len(size) == 1 else size  # type: ignore[assignment]
        return None if size is None else read_count("calibration_sampling_size", size)

    def to_dict(self) -> dict[str, Any]:
        """Arguments that make an equal config, in the types of JSON. `example_inputs` is data, and is left out."""
        rules = read_rules(self.op_type_dict, self.op_name_dict)
        values = {
            "approach": self.approach,
            "domain": self.domain,
            "recipes": json.loads(json.dumps(dict(self.recipes), default=lambda array: array.tolist())) or None,
            "calibration_sampling_size": self._samples(),
            "op_type_dict": write_rules(rules, TYPES),
            "op_name_dict": write_rules(rules, NAMES),
            "quant_level": self.quant_level,
            "accuracy_criterion": asdict(self.accuracy_criterion),
            "tuning_criterion": asdict(self.tuning_criterion),
        }
        return {name: value for name, value in values.items() if value is not None}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PostTrainingQuantConfig) and self.to_dict() == other.to_dict()

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())


def _read_criterion(argument: str, value: Any, kind: type[Criterion]) -> Criterion:
    if isinstance(value, kind):
        return replace(value)  # This checks it again.
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{argument}={value!r} must be a {kind.__name__} of optimum.intel.neural_compressor.")
    return kind(**value or {})
