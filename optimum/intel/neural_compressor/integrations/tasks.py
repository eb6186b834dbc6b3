"""From the name of a task to the class that a model has for it, and from that class to the one that loads it."""

from typing import Any

# `INCModel` and its subclasses, which modeling.py enters here.
LOADERS: list[Any] = []


def classes_for(task: str, config: Any) -> list[Any]:
    """Empty if the task is unknown, or the architecture has no class for it."""
    auto_classes = [loader.auto_model_class for loader in LOADERS if loader.export_feature == task]
    if not auto_classes:
        from optimum.exporters.tasks import TasksManager

        try:
            name = TasksManager.map_from_synonym(str(task).removesuffix("-with-past"))
            auto_classes = [loader.auto_model_class for loader in LOADERS if loader.export_feature == name]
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
        cure = f"use {loader.export_feature!r}, or leave it out" if loader else "leave it out"
        raise ValueError(f"task={task!r} is unknown, or not one that {type(model).__name__} has: {cure}.")


def loader_of(model: Any) -> Any:
    """The `INCModel` class that builds this very class, or None."""
    config = getattr(model, "config", None)
    # BART's generating class also fills masks, which is the rarer use.
    ordered = sorted(LOADERS, key=lambda loader: loader.export_feature == "fill-mask")
    return next((loader for loader in ordered if type(model) in _mapped(loader.auto_model_class, config)), None)


def _mapped(auto_class: Any, config: Any) -> tuple[Any, ...]:
    mapping = getattr(auto_class, "_model_mapping", {})
    found = mapping.get(type(config), ())
    return tuple(found) if isinstance(found, list | tuple) else (found,)
