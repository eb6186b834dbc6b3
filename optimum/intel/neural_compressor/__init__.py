"""optimum-inc: makes a Transformers model small and fast on CPUs, while it stays a Transformers model."""

import importlib
from typing import Any

from . import auto as _auto
from .auto import save_low_bit
from .configuration.legacy import AutoRoundConfig, AwqConfig, GPTQConfig, RtnConfig, TeqConfig
from .configuration.weight_only import INCWeightQuantizationConfig
from .modeling import INCModelForCausalLM
from .quantizer import INCQuantizer, convert_to_quantized_model
from .version import __version__

__all__ = [
    "AutoRoundConfig",
    "AwqConfig",
    "GPTQConfig",
    "INCModelForCausalLM",
    "INCQuantizer",
    "INCWeightQuantizationConfig",
    "RtnConfig",
    "TeqConfig",
    "__version__",
    "convert_to_quantized_model",
    "save_low_bit",
]

_LATE = {
    "configuration.post_training": "PostTrainingQuantConfig INCQuantizationMode",
    "configuration.criteria": "AccuracyCriterion TuningCriterion",
    "configuration.inc_config": "INCConfig",
    "configuration.pruning": "WeightPruningConfig",
    "configuration.distillation": "DistillationConfig KnowledgeDistillationLossConfig "
    "IntermediateLayersKnowledgeDistillationLossConfig",
    "configuration.aware_training": "QuantizationAwareTrainingConfig",
    "modeling": "INCModel INCModelForSeq2SeqLM INCModelForVision2Seq INCModelForSequenceClassification "
    "INCModelForTokenClassification INCModelForQuestionAnswering INCModelForMaskedLM INCModelForMultipleChoice "
    "INCModelForImageClassification INCModelForSpeechSeq2Seq INCModelForCTC",
    "diffusion": "INCStableDiffusionPipeline",
    "training.trainer": "INCTrainer INCSeq2SeqTrainer",
}


def __getattr__(name: str) -> Any:
    for module, names in _LATE.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_auto.register()
