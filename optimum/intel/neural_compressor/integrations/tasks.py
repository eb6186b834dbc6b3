"""From the name of a task to the class that a model has for it, and from that class to the one that loads it."""

from typing import Any

import transformers

# By the name of our class: the auto class of Transformers that it stands for, and its task.
TASKS: dict[str, tuple[Any, str]] = {
    "INCModel": (transformers.AutoModel, "feature-extraction"),
    "INCModelForCausalLM": (transformers.AutoModelForCausalLM, "text-generation"),
    "INCModelForSeq2SeqLM": (transformers.AutoModelForSeq2SeqLM, "text2text-generation"),
    "INCModelForVision2Seq": (transformers.AutoModelForImageTextToText, "image-to-text"),
    "INCModelForSequenceClassification": (transformers.AutoModelForSequenceClassification, "text-classification"),
    "INCModelForTokenClassification": (transformers.AutoModelForTokenClassification, "token-classification"),
    "INCModelForQuestionAnswering": (transformers.AutoModelForQuestionAnswering, "question-answering"),
    "INCModelForMaskedLM": (transformers.AutoModelForMaskedLM, "fill-mask"),
    "INCModelForMultipleChoice": (transformers.AutoModelForMultipleChoice, "multiple-choice"),
    "INCModelForImageClassification": (transformers.AutoModelForImageClassification, "image-classification"),
    "INCModelForSpeechSeq2Seq": (transformers.AutoModelForSpeechSeq2Seq, "automatic-speech-recognition"),
    "INCModelForCTC": (transformers.AutoModelForCTC, "automatic-speech-recognition"),
}


def classes_for(task: str, config: Any) -> list[Any]:
    """Empty if the task is unknown, or the architecture has no class for it."""
    auto_classes = [auto_class for auto_class, its_task in TASKS.values() if its_task == task]
    if not auto_classes:
        from optimum.exporters.tasks import TasksManager

        try:
            name = TasksManager.map_from_synonym(str(task).removesuffix("-with-past"))
            auto_classes = [auto_class for auto_class, its_task in TASKS.values() if its_task == name]
            auto_classes = auto_classes or [TasksManager.get_model_class_for_task(name)]
        except (KeyError, AttributeError):
            return []
    return [model_class for auto_class in auto_classes for model_class in _mapped(auto_class, config)]


def check_task(task: str | None, model: Any) -> None:
    """Any model can give features, and a model with code of its own is in no table."""
    if task in (None, "auto", "feature-extraction") or getattr(model, "_auto_class", None):
        return
    if not isinstance(model, tuple(classes_for(str(task), getattr(model, "config", None)))):
        loader = loader_of(model)
        cure = f"use {TASKS[loader][1]!r}, or leave it out" if loader else "leave it out"
        raise ValueError(f"task={task!r} is unknown, or not one that {type(model).__name__} has: {cure}.")


def loader_of(model: Any) -> str | None:
    """The name of the `INCModel` class that builds this very class."""
    config = getattr(model, "config", None)
    names = [name for name, (auto_class, _) in TASKS.items() if type(model) in _mapped(auto_class, config)]
    # BART's generating class also fills masks, which is the rarer use.
    return min(names, key="INCModelForMaskedLM".__eq__, default=None)


def _mapped(auto_class: Any, config: Any) -> tuple[Any, ...]:
    mapping = getattr(auto_class, "_model_mapping", {})
    found = mapping.get(type(config), ())
    return tuple(found) if isinstance(found, list | tuple) else (found,)
