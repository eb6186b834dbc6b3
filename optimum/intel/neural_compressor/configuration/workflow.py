"""A recipe of `optimum-cli inc train`, with the keys of ITREX's compression-aware-training workflow."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, get_type_hints

from transformers import TrainingArguments

from .aware_training import QuantizationAwareTrainingConfig
from .criteria import AccuracyCriterion
from .distillation import KnowledgeDistillationLossConfig
from .post_training import PostTrainingQuantConfig
from .pruning import PRUNING_TYPES, WeightPruningConfig
from .pruning_plan import PATTERN_LOCK, SPARSE_GPT
from .values import read_choice, read_count
from .weight_only import INCWeightQuantizationConfig
from .workflow_file import read_keys

AWARE = "QuantizationAwareTraining"
APPROACHES = {"PostTrainingStatic": "static", "PostTrainingDynamic": "dynamic", AWARE: "qat"}
PRUNING_APPROACHES = {"BasicMagnitude": "magnitude", "PatternLock": PATTERN_LOCK} | {t: t for t in PRUNING_TYPES}
TASKS = ("cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli", "emotion")
# By default, pruning ends after this share of training, and prunes so many times.
PRUNING_SHARE, PRUNINGS = 2 / 3, 20

LOW_BIT_KEYS = ("bits", "group_size", "quant_method")
SCHEDULE_KEYS = (
    "target_sparsity_ratio",
    *("pruning_pattern", "pruning_start_step", "pruning_end_step", "pruning_frequency"),
)
TECHNIQUE_KEYS = {
    "quantization": ("quantization_approach", *LOW_BIT_KEYS),
    "pruning": ("pruning_approach", *SCHEDULE_KEYS),
    "distillation": ("teacher_model_name_or_path", "temperature", "loss_weights"),
}
SCORE_KEYS = ("validation_file", "max_eval_samples", "metric_name", "perf_tol", "is_relative", "tolerance_mode")
# The fields of TrainingArguments that count without training.
ALWAYS_USED = ("per_device_eval_batch_size", "seed", "use_cpu", "disable_tqdm", "log_level")


@dataclass
class Workflow:
    """docs/training.md describes each key."""

    model_name_or_path: str = ""
    output_dir: str = ""
    overwrite_output_dir: bool = False
    resume_from_checkpoint: bool | str = False
    do_train: bool = True
    do_eval: bool = True
    do_predict: bool = False

    config_name: str | None = None
    tokenizer_name: str | None = None
    cache_dir: str | None = None
    use_fast_tokenizer: bool = True
    model_revision: str = "main"
    use_auth_token: bool | str = False

    task_name: str | None = None
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    train_file: str | None = None
    validation_file: str | None = None
    test_file: str | None = None
    text_columns: list[str] | None = None
    label_column: str | None = None
    labels: list[str] | None = None
    max_seq_length: int = 128
    pad_to_max_length: bool = True
    overwrite_cache: bool = False  # Text is tokenized anew with either value.
    max_train_samples: int | None = None
    max_eval_samples: int | None = None
    max_predict_samples: int | None = None

    sat: bool = False
    orchestrate_optimizations: bool = False
    quantization: bool = False
    quantization_approach: str = "PostTrainingStatic"
    bits: int | None = None
    group_size: int | None = None
    quant_method: str | None = None
    pruning: bool = False
    pruning_approach: str = "BasicMagnitude"
    target_sparsity_ratio: float | None = None
    pruning_pattern: str | None = None
    pruning_start_step: int = 0
    pruning_end_step: int | None = None
    pruning_frequency: int | None = None
    distillation: bool = False
    teacher_model_name_or_path: str | None = None
    temperature: float = 1.0
    loss_weights: list[float] = field(default_factory=lambda: [0.5, 0.5])

    metric_name: str | None = None
    perf_tol: float = 0.01
    is_relative: bool = True
    tolerance_mode: str | None = None
    int8: bool = False
    benchmark: bool = False
    accuracy_only: bool = False

    @classmethod
    def read(cls, path: str, settings: Iterable[str] = ()) -> "Workflow":
        own = get_type_hints(cls)
        values = read_keys(path, settings, {each.name: each.type for each in fields(TrainingArguments)} | own)
        workflow = cls(**{key: value for key, value in values.items() if key in own})
        workflow._settle(values, {key: value for key, value in values.items() if key not in own})
        return workflow

    def quantization_config(self, higher_is_better: bool = True) -> Any:
        if not self.quantization:
            return None
        low_bits = {key: self.given[key] for key in LOW_BIT_KEYS if key in self.given}
        if self.quantization_approach == "qat":
            return INCWeightQuantizationConfig(**low_bits) if low_bits else QuantizationAwareTrainingConfig()
        self._refuse(LOW_BIT_KEYS, f"without quantization_approach: {AWARE}")
        criterion = self.criterion(higher_is_better) if self.do_eval else None
        return PostTrainingQuantConfig(approach=self.quantization_approach, accuracy_criterion=criterion)

    def pruning_config(self, total_steps: int) -> WeightPruningConfig | None:
        if not self.pruning:
            return None
        if self.pruning_approach == PATTERN_LOCK:
            self._refuse(SCHEDULE_KEYS, "where pruning only keeps the model's zeros")
            return WeightPruningConfig(pruning_type=PATTERN_LOCK)
        if self.target_sparsity_ratio is None:
            raise ValueError("Pruning needs target_sparsity_ratio, such as 0.8.")
        start, end = self.pruning_start_step, self.pruning_end_step
        if end is None:
            end = start if self.pruning_approach == SPARSE_GPT else max(start, int(total_steps * PRUNING_SHARE))
        return WeightPruningConfig(
            target_sparsity=self.target_sparsity_ratio,
            pruning_type=self.pruning_approach,
            pattern=self.pruning_pattern or ("1x1" if self.pruning_approach == "magnitude" else "4x1"),
            start_step=start,
            end_step=end,
            pruning_frequency=self.given.get("pruning_frequency", max((end - start) // PRUNINGS, 1)),
        )

    def distillation_loss(self, is_regression: bool = False) -> KnowledgeDistillationLossConfig:
        kind = "MSE" if is_regression else "CE"
        return KnowledgeDistillationLossConfig(self.temperature, [kind, kind], self.loss_weights)

    def criterion(self, higher_is_better: bool) -> AccuracyCriterion:
        return AccuracyCriterion(higher_is_better, "relative" if self.is_relative else "absolute", self.perf_tol)

    def _settle(self, given: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Fills in what follows from other keys, and refuses what would have no effect."""
        self.given, self.arguments = given, arguments
        for key in ("model_name_or_path", "output_dir"):
            if not getattr(self, key):
                raise ValueError(f"The recipe needs {key}.")
        if not self.use_fast_tokenizer:
            raise ValueError("use_fast_tokenizer: false is not supported: Transformers 5 has one tokenizer a model.")
        if arguments.get("batch_eval_metrics"):
            raise ValueError("batch_eval_metrics is not supported: metrics are computed over the whole set.")
        for key in ("max_seq_length", "max_train_samples", "max_eval_samples", "max_predict_samples"):
            read_count(key, given.get(key, 1))
        self._settle_techniques()
        self._settle_data()
        self._settle_scoring()
        self.quantization_config(), self.pruning_config(total_steps=1000), self.distillation_loss()

    def _settle_techniques(self) -> None:
        if self.sat:
            self.quantization_approach = self.given.get("quantization_approach", AWARE)
            self.pruning_approach = self.given.get("pruning_approach", PATTERN_LOCK)
        for name, keys in TECHNIQUE_KEYS.items():
            is_implied = self.sat or (self.orchestrate_optimizations and not self.given.keys().isdisjoint(keys))
            setattr(self, name, self.given.get(name, is_implied))
            if not getattr(self, name):
                self._refuse(keys, f"without {name}: true")
        if self.orchestrate_optimizations and not (self.quantization or self.pruning or self.distillation):
            raise ValueError("orchestrate_optimizations would have no effect: the recipe names no technique.")
        if self.distillation and not self.teacher_model_name_or_path:
            raise ValueError("Distillation needs teacher_model_name_or_path.")
        self.quantization_approach = _spelt("quantization_approach", self.quantization_approach, APPROACHES)
        self.pruning_approach = _spelt("pruning_approach", self.pruning_approach, PRUNING_APPROACHES)
        needs_training = self.pruning or self.distillation or self.quantization_approach == "qat"
        self.do_train = self.given.get("do_train", needs_training or not self.quantization)
        if self.int8:  # The recipe that made the model also serves to measure it.
            self.do_train = False
        elif not self.do_train:
            if needs_training or not self.quantization:
                raise ValueError("With do_train: false, a recipe can only quantize after training, or have int8: true.")
            unused = [key for key in self.arguments if key not in ALWAYS_USED]
            self._refuse([*unused, "resume_from_checkpoint"], "without do_train: true")

    def _settle_data(self) -> None:
        if self.task_name is not None:
            self.task_name = read_choice("task_name", self.task_name.lower(), TASKS)
        if not self.dataset_name:
            self._refuse(["dataset_config_name"], "without dataset_name")
        if not self.do_predict:
            self._refuse(["test_file", "max_predict_samples"], "without do_predict: true")
        if not (self.needs_training_data or self.int8):
            self._refuse(["train_file", "max_train_samples"], "since dynamic quantization reads no data")
        needed = {"train_file": self.needs_training_data, "validation_file": self.do_eval, "test_file": self.do_predict}
        missing = [key for key, is_needed in needed.items() if is_needed and not getattr(self, key)]
        if missing and not (self.task_name or self.dataset_name):
            raise ValueError(f"The recipe needs {missing[0]}, task_name or dataset_name.")
        if not missing:
            self._refuse(["dataset_name"], "beside the files")

    def _settle_scoring(self) -> None:
        if not self.do_eval:
            self._refuse(SCORE_KEYS, "with do_eval: false")
        if self.accuracy_only and (self.benchmark or not self.do_eval):
            raise ValueError("accuracy_only: true contradicts benchmark: true and do_eval: false.")
        if self.tolerance_mode is not None:
            is_relative = read_choice("tolerance_mode", self.tolerance_mode, ("absolute", "relative")) == "relative"
            if self.given.get("is_relative", is_relative) != is_relative:
                raise ValueError(f"tolerance_mode: {self.tolerance_mode} contradicts is_relative: give one of them.")
            self.is_relative = is_relative

    @property
    def needs_training_data(self) -> bool:
        return self.do_train or (self.quantization_approach == "static" and not self.int8)

    def _refuse(self, keys: Iterable[str], when: str) -> None:
        if given := [key for key in keys if key in self.given]:
            raise ValueError(f"{', '.join(given)} would have no effect {when}.")


def _spelt(key: str, value: str, spellings: dict[str, str]) -> str:
    for theirs, ours in spellings.items():
        if value.lower() in (theirs.lower(), ours):
            return ours
    raise ValueError(f"{key}: {value} is not supported: use one of {', '.join(spellings)}.")
