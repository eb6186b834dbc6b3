"""optimum-inc: makes a Transformers model small and fast on CPUs and GPUs, while it stays a Transformers model."""

import importlib
from typing import TYPE_CHECKING, Any

from .configuration.aware_training import QuantizationAwareTrainingConfig
from .configuration.compat.neural_compressor_transformers import (
    AutoRoundConfig,
    AwqConfig,
    GPTQConfig,
    RtnConfig,
    TeqConfig,
)
from .configuration.criteria import AccuracyCriterion, TuningCriterion
from .configuration.distillation import (
    DistillationConfig,
    IntermediateLayersKnowledgeDistillationLossConfig,
    KnowledgeDistillationLossConfig,
)
from .configuration.inc_config import INCConfig
from .configuration.post_training import INCQuantizationMode, PostTrainingQuantConfig
from .configuration.pruning import WeightPruningConfig
from .configuration.weight_only import INCWeightQuantizationConfig
from .integrations.patches import apply_patches as _apply_patches
from .integrations.saving import save_low_bit
from .modeling import (
    INCModel,
    INCModelForCausalLM,
    INCModelForCTC,
    INCModelForImageClassification,
    INCModelForMaskedLM,
    INCModelForMultipleChoice,
    INCModelForQuestionAnswering,
    INCModelForSeq2SeqLM,
    INCModelForSequenceClassification,
    INCModelForSpeechSeq2Seq,
    INCModelForTokenClassification,
    INCModelForVision2Seq,
)
from .quantizer import INCQuantizer, convert_to_quantized_model
from .version import __version__

if TYPE_CHECKING:
    from .diffusion import INCStableDiffusionPipeline as INCStableDiffusionPipeline
    from .training.trainer import INCSeq2SeqTrainer as INCSeq2SeqTrainer
    from .training.trainer import INCTrainer as INCTrainer

# Imported on first use, and not by `import *`: Trainer is slow to import, and diffusers may be missing.
_LATE = {
    "INCSeq2SeqTrainer": "training.trainer",
    "INCStableDiffusionPipeline": "diffusion",
    "INCTrainer": "training.trainer",
}

__all__ = [
    "AccuracyCriterion",
    "AutoRoundConfig",
    "AwqConfig",
    "DistillationConfig",
    "GPTQConfig",
    "INCConfig",
    "INCModel",
    "INCModelForCTC",
    "INCModelForCausalLM",
    "INCModelForImageClassification",
    "INCModelForMaskedLM",
    "INCModelForMultipleChoice",
    "INCModelForQuestionAnswering",
    "INCModelForSeq2SeqLM",
    "INCModelForSequenceClassification",
    "INCModelForSpeechSeq2Seq",
    "INCModelForTokenClassification",
    "INCModelForVision2Seq",
    "INCQuantizationMode",
    "INCQuantizer",
    "INCWeightQuantizationConfig",
    "IntermediateLayersKnowledgeDistillationLossConfig",
    "KnowledgeDistillationLossConfig",
    "PostTrainingQuantConfig",
    "QuantizationAwareTrainingConfig",
    "RtnConfig",
    "TeqConfig",
    "TuningCriterion",
    "WeightPruningConfig",
    "__version__",
    "convert_to_quantized_model",
    "save_low_bit",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)


_apply_patches()
