"""Which class a model is, and whether it has the task that is asked of it, known before its weights load."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import _get_model_class

from ..checkpoint.weight_files import WeightFile, renamer
from ..model_files import Source

# Their heads have one name, so the weights can't tell them apart.
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice")


def saved_class(config: Any, source: Source | None = None) -> Any:
    """A class of the model's own code is taken only from a `source` that is trusted."""
    for architecture in config.architectures or ():
        for auto_class, reference in (getattr(config, "auto_map", None) or {}).items():
            if source and source.trust_remote_code and str(reference).endswith(f".{architecture}"):
                own: Any = get_class_from_dynamic_module(reference, source.name, **source.options)
                own.register_for_auto_class(auto_class)
                return own
        if model_class := getattr(transformers, architecture, None):
            return model_class
    raise ValueError(f"The task of {config.name_or_path} is not in its config.json: give it with --task.")


def architecture_for(model_class: Any, config: Any, trust_remote_code: bool | None = None) -> Any:
    """The class that `model_class` would build, or None if the model's own code decides."""
    if not hasattr(model_class, "_model_mapping"):
        return model_class
    has_own_code = model_class.__name__ in (getattr(config, "auto_map", None) or ())
    has_class = type(config) in model_class._model_mapping
    if has_own_code and (trust_remote_code or not has_class):
        return None
    if not has_class:
        raise ValueError(
            f"{_describe(config.name_or_path, config)}, and the architecture {config.model_type} has no class for "
            f"{model_class.__name__}: load it with the class of its own task."
        )
    return _get_model_class(config, model_class._model_mapping)


def build_empty(model_class: Any, config: Any, trust_remote_code: bool | None = None) -> Any:
    """The model without its weights."""
    own = copy.deepcopy(config)
    try:
        with torch.device("meta"):
            if hasattr(model_class, "from_config"):
                return model_class.from_config(own, trust_remote_code=bool(trust_remote_code))
            takes_text_config = model_class.config_class is own.sub_configs.get("text_config")
            return model_class(own.get_text_config() if takes_text_config else own)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(f"No model can be built from the config.json of {config.name_or_path} ({cause}).") from error


@contextmanager
def blaming_config(architecture: Any, config: Any) -> Iterator[None]:
    """If loading fails, and so does building the model, says that. A load that works builds it only once."""
    try:
        yield
    except Exception as error:
        if architecture and not isinstance(error, ValueError | OSError | ImportError):
            build_empty(architecture, config)
        raise


def check_head(name: str, architecture: Any, config: Any, file: WeightFile) -> None:
    """Transformers would make up the weights of a head that the model was never given."""
    names = config.architectures or ()
    if architecture.__name__ in names:
        return
    if len({kind for kind in CLASSIFIERS for each in (architecture.__name__, *names[:1]) if each.endswith(kind)}) > 1:
        raise _other_task(name, config, f"its head is not that of {architecture.__name__}")
    if (stored := file.names()) is None:
        return
    model = build_empty(architecture, config)
    if model.base_model is model:
        return
    present = {part for key in {*stored, *map(renamer(model), stored)} for part in key.split(".")}
    for key, _ in model.named_parameters():
        head = key.partition(".")[0]
        if head != model.base_model_prefix and head not in present and key not in model.all_tied_weights_keys:
            raise _other_task(name, config, f"it lacks {key} of {architecture.__name__}")


def pooler_options(architecture: Any, file: WeightFile | None) -> dict[str, bool]:
    """The base model under a head for tokens has no pooler, though its class builds one by default."""
    if not (architecture and file and "add_pooling_layer" in inspect.signature(architecture.__init__).parameters):
        return {}
    stored = file.names()
    return {} if stored is None or any("pooler" in key.split(".") for key in stored) else {"add_pooling_layer": False}


def _other_task(name: str, config: Any, cause: str) -> ValueError:
    cure = "Load it with the class of its own task, or train a head first."
    return ValueError(f"{_describe(name, config)}, made for another task: {cause}. {cure}")


def _describe(name: str, config: Any) -> str:
    return f"{name} is a {(config.architectures or [f'{config.model_type} model'])[0]}"
