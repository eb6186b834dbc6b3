"""`INCModel` and its subclasses, one for each task. They give Transformers models, not wrappers."""

import os
from typing import Any

import transformers

from .configuration.imported import IMPORT_OPTIONS
from .configuration.names import refuse_unknown
from .integrations.tasks import TASKS
from .loading.load import load_model
from .model_files import HUB_OPTIONS

# What a misspelt keyword of `from_pretrained` is compared with.
_USUAL_KEYWORDS = (
    *("config", "quantization_config", "file_name", "dtype", "device_map", "max_memory", "attn_implementation"),
    *("generation_config", "ignore_mismatched_sizes", "num_labels", *HUB_OPTIONS, *IMPORT_OPTIONS),
)


class INCModel:
    """`from_pretrained` and the constructor return the Transformers model itself, so all that takes one takes it."""

    auto_model_class, export_feature = TASKS["INCModel"]

    def __new__(
        cls,
        model: Any,
        config: Any = None,
        model_save_dir: Any = None,
        q_config: Any = None,
        inc_config: Any = None,
        *,
        generation_config: Any = None,
        **unknown: Any,
    ) -> Any:
        refuse_unknown(cls.__name__, unknown, ("config", "model_save_dir", "inc_config", "generation_config"))
        if not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(
                f"{cls.__name__}(...) takes a Transformers model, not {type(model).__name__}. "
                f"For a folder or a Hub name, use {cls.__name__}.from_pretrained(...)."
            )
        if q_config is not None:
            raise ValueError("q_config is not supported: a quantized model carries its own recipe.")
        if config is not None and config is not model.config:
            _check_same_config(config, model.config)
        if generation_config is not None and not model.can_generate():
            raise ValueError(f"generation_config would have no effect: {type(model).__name__} does not generate.")
        given = {"model_save_dir": model_save_dir, "inc_config": inc_config, "generation_config": generation_config}
        for name, value in given.items():
            if value is not None or not hasattr(model, name):
                setattr(model, name, value)
        if not hasattr(model, "model"):
            vars(model)["model"] = model  # `setattr` would make it a submodule of itself.
        return model

    @classmethod
    def from_pretrained(
        cls,
        model_id: str | os.PathLike[str],
        config: Any = None,
        *,
        quantization_config: Any = None,
        use_auth_token: bool | str | None = None,
        file_name: str | None = None,
        export: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Other keywords are those of the `from_pretrained` of Transformers' auto classes."""
        if export:
            raise ValueError("export=True is not supported: a model stays a PyTorch model, and is not traced.")
        if use_auth_token is not None and kwargs.setdefault("token", use_auth_token) is not use_auth_token:
            raise ValueError("Give token or use_auth_token, not both.")
        try:
            return cls(load_model(model_id, cls.auto_model_class, config, quantization_config, file_name, **kwargs))
        except TypeError as error:
            # Transformers hands the keywords that neither it nor the config knows to the architecture.
            refused = [
                name for name in kwargs if f"__init__() got an unexpected keyword argument {name!r}" in str(error)
            ]
            refuse_unknown(f"{cls.__name__}.from_pretrained", refused, _USUAL_KEYWORDS)
            raise


class INCModelForCausalLM(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForCausalLM"]


class INCModelForSeq2SeqLM(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForSeq2SeqLM"]


class INCModelForVision2Seq(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForVision2Seq"]


class INCModelForSequenceClassification(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForSequenceClassification"]


class INCModelForTokenClassification(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForTokenClassification"]


class INCModelForQuestionAnswering(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForQuestionAnswering"]


class INCModelForMaskedLM(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForMaskedLM"]


class INCModelForMultipleChoice(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForMultipleChoice"]


class INCModelForImageClassification(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForImageClassification"]


class INCModelForSpeechSeq2Seq(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForSpeechSeq2Seq"]


class INCModelForCTC(INCModel):
    auto_model_class, export_feature = TASKS["INCModelForCTC"]


def _check_same_config(given: Any, own: Any) -> None:
    """The layers are built already, so another config could not take effect."""
    if not isinstance(given, transformers.PretrainedConfig):
        raise TypeError(f"config must be a Transformers config, not {type(given).__name__}.")
    values = own.to_dict()
    incidental = ("_name_or_path", "architectures", "dtype", "transformers_version", "quantization_config")
    for name, value in given.to_dict().items():
        if name not in incidental and values.get(name) != value:
            raise ValueError(
                f"config has {name}={value!r}, but the model has {values.get(name)!r}: "
                "change model.config, or give the config to from_pretrained."
            )
