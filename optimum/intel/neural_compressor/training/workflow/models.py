"""The classifiers of a recipe."""

import os
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from ...configuration.workflow import Workflow
from ...conversion.checks import check_float_config
from ...data.tokenizer import find_tokenizer
from ...loading.config import read_config
from ...loading.load import load_model
from .labels import Labels


class Models:
    """Making it reads configs and the tokenizer, so that mistakes show before any weights are fetched."""

    def __init__(self, workflow: Workflow, trust_remote_code: bool = False) -> None:
        self.name = os.path.expanduser(workflow.model_name_or_path)
        self.teacher_name = os.path.expanduser(workflow.teacher_model_name_or_path or "")
        self.options: dict[str, Any] = {"cache_dir": workflow.cache_dir, "token": workflow.use_auth_token or None}
        self.options["trust_remote_code"] = trust_remote_code
        self.own_options = self.options | {"revision": workflow.model_revision}
        self.config = read_config(self.name, **self.own_options)
        check_float_config(self.config)
        self.head = _head(self.config)
        self.is_trained = self.head is not None
        if workflow.config_name:
            self.config = read_config(os.path.expanduser(workflow.config_name), **self.options)
        if not (self.is_trained or workflow.do_train or workflow.int8):
            raise ValueError(f"{self.name} is not a trained classifier, so the recipe needs do_train: true.")
        if self.teacher_name:
            if (teachers := _head(read_config(self.teacher_name, **self.options))) is None:
                raise ValueError(f"The teacher {self.teacher_name} is not a trained classifier: fine-tune it first.")
            self.head = self.head or teachers
        source = os.path.expanduser(workflow.tokenizer_name or self.name)
        self.tokenizer = find_tokenizer(source, **self.options if workflow.tokenizer_name else self.own_options)
        if self.tokenizer is None:
            raise ValueError(f"{source} has no tokenizer files: give tokenizer_name.")
        if self.tokenizer.pad_token is None:  # As in most decoders.
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def student(self, labels: Labels) -> Any:
        self.config.id2label = dict(enumerate(labels.names))
        self.config.label2id = {name: index for index, name in enumerate(labels.names)}
        self.config.problem_type = "regression" if labels.is_regression else "single_label_classification"
        self.config.pad_token_id = self.tokenizer.pad_token_id
        options: dict[str, Any] = self.own_options | {"config": self.config, "dtype": torch.float32}
        if self.is_trained:
            return load_model(self.name, AutoModelForSequenceClassification, **options)
        model, found = AutoModelForSequenceClassification.from_pretrained(
            self.name, output_loading_info=True, **options
        )
        body = f"{model.base_model_prefix}."
        if missing := sorted(key for key in found["missing_keys"] if key.startswith(body) and "pooler" not in key):
            raise ValueError(f"{self.name} lacks {len(missing)} weights that its config needs, such as {missing[0]}.")
        return model

    def teacher(self) -> Any:
        if not self.teacher_name:
            return None
        return load_model(self.teacher_name, AutoModelForSequenceClassification, dtype=torch.float32, **self.options)


def _head(config: Any) -> list[str] | None:
    """The names of the outputs, if the model was saved as a classifier."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return None
    if config.problem_type == "multi_label_classification":
        raise ValueError(f"{config.name_or_path} gives several labels a text, which recipes don't support.")
    return [str(name) for _, name in sorted(config.id2label.items())]
