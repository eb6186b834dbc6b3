"""`QuantizationAwareTrainingConfig`, with the arguments that it had in Neural Compressor 2."""

from dataclasses import replace
from typing import Any

from .criteria import AccuracyCriterion, TuningCriterion
from .int8_spec import Int8Spec
from .names import checks_keywords
from .post_training import INCQuantizationMode, PostTrainingQuantConfig

SHARED = (
    *("device", "backend", "inputs", "outputs", "op_type_dict", "op_name_dict", "reduce_range", "quant_format"),
    *("excluded_precisions", "quant_level", "accuracy_criterion", "tuning_criterion"),
)


@checks_keywords
class QuantizationAwareTrainingConfig:
    """Int8 weights and activations, for `INCTrainer`. docs/training.md describes each argument."""

    approach = INCQuantizationMode.AWARE_TRAINING.value

    def __init__(
        self,
        device: str = "cpu",
        backend: str = "default",
        inputs: list[str] | None = None,
        outputs: list[str] | None = None,
        op_type_dict: dict[str, Any] | list[Any] | None = None,
        op_name_dict: dict[str, Any] | list[Any] | None = None,
        reduce_range: bool | None = None,
        model_name: str = "",
        quant_format: str = "default",
        excluded_precisions: list[str] | None = None,
        quant_level: str | int = "auto",
        accuracy_criterion: AccuracyCriterion | dict[str, Any] | None = None,
        tuning_criterion: TuningCriterion | dict[str, Any] | None = None,
    ) -> None:
        self.device, self.backend, self.quant_format, self.model_name = device, backend, quant_format, model_name
        self.inputs, self.outputs, self.op_type_dict, self.op_name_dict = inputs, outputs, op_type_dict, op_name_dict
        self.reduce_range, self.excluded_precisions, self.quant_level = reduce_range, excluded_precisions, quant_level
        self.accuracy_criterion = AccuracyCriterion() if accuracy_criterion is None else accuracy_criterion
        self.tuning_criterion = TuningCriterion() if tuning_criterion is None else tuning_criterion
        self.resolve()

    def post_training(self, static: bool) -> PostTrainingQuantConfig:
        """The config that gives the same kind of model without training."""
        shared = {name: getattr(self, name) for name in SHARED}
        return PostTrainingQuantConfig(approach="static" if static else "dynamic", **shared)

    def resolve(self, is_causal: bool = False) -> Int8Spec:
        """Checks the attributes as they are now, since a program may have set them."""
        spec = self.post_training(static=True).resolve()
        if self.model_name:
            raise ValueError(f"model_name={self.model_name!r} is not supported: it is an option of TensorFlow models.")
        unused = {
            "accuracy_criterion": spec.accuracy != AccuracyCriterion(),
            "tuning_criterion": spec.tuning != TuningCriterion(),
            "quant_level": spec.conservative,
        }
        if given := [name for name, is_given in unused.items() if is_given]:
            raise ValueError(
                f"{', '.join(given)} would have no effect: training makes one model, and does not search. "
                "load_best_model_at_end keeps its best checkpoint."
            )
        observers = {rule: rule.settings.activation.algorithm for rule in spec.rules}
        for rule, observer in observers.items():
            if observer in ("kl", "percentile"):
                raise ValueError(
                    f"{rule}: algorithm={observer!r} is not supported in training, where ranges are moving averages: "
                    "use 'minmax'."
                )
        # A causal language model runs natively only with dynamic inputs.
        return replace(spec, static=not is_causal or "minmax" in observers.values())

    def to_dict(self) -> dict[str, Any]:
        values = self.post_training(static=True).to_dict()
        return {"approach": self.approach} | {name: values[name] for name in SHARED if name in values}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationAwareTrainingConfig) and self.to_dict() == other.to_dict()
