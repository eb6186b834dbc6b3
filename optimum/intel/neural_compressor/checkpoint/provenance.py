"""What Transformers knows while it loads a model, and then forgets: its options, and the weights it did not use."""

import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..model_files import IN_HUB_CACHE, Source
from ..notices import say_once
from .report import LayerRecord

UNUSED = "_optimum_inc_unused"
# Older files hold these buffers, which a model computes.
COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$")

_loading: ContextVar[Source | None] = ContextVar("loading", default=None)


def source_in_loading(model: Any, files: list[str] | None) -> Source:
    """For a hook inside `from_pretrained`. If that very call imported this package, the files tell what they can."""
    if (source := _loading.get()) and source.name:
        return source
    source, folder = Source(model.name_or_path), Path(files[0]).parent if files else None
    if folder and source.folder:
        return Source(str(folder))
    if folder and (cached := IN_HUB_CACHE.search(path := folder.as_posix())):
        return replace(source, revision=cached[2], subfolder=path[cached.end() :], cache_dir=path[: cached.start()])
    return source


def note_unused(model: Any, names: Iterable[str]) -> None:
    if unused := {*take_unused(model), *(name for name in names if not COMPUTED.search(name))}:
        vars(model)[UNUSED] = sorted(unused)


def take_unused(model: Any) -> list[str]:
    return vars(model).pop(UNUSED, [])


def name_unused_weights(model: Any) -> list[LayerRecord]:
    """Those of the float model's files, such as a head of another task, or layers that predict several tokens."""
    if not (names := take_unused(model)):
        return []
    cause = f"{type(model).__name__} has no place for it"
    say_once(
        f"{type(model).__name__} has no place for {len(names)} of the tensors of {model.name_or_path}, "
        f"so the quantized model lacks them: {', '.join(_briefly(names))}."
    )
    return [LayerRecord(name, "left out", note=cause) for name in names]


def from_pretrained(stock: Callable[..., Any], pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    """For float models too, since any of them may be quantized later."""
    source = Source.given(pretrained_model_name_or_path or "", kwargs)
    earlier = _loading.set(source)
    try:
        loaded = stock(pretrained_model_name_or_path, *args, **kwargs)
    finally:
        _loading.reset(earlier)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if source.name and model.name_or_path == str(pretrained_model_name_or_path):  # Not so for an adapter's base.
        source.remember(model)
    return loaded


def adjust_keys(stock: Callable[..., Any], model: Any, loading_info: Any, *args: Any, **kwargs: Any) -> Any:
    """Before Transformers strikes out those that it keeps silent about."""
    note_unused(model, loading_info.unexpected_keys)
    return stock(model, loading_info, *args, **kwargs)


def _briefly(names: Iterable[str], most: int = 8) -> list[str]:
    """By the first two parts of their names, if they are many."""
    shown = list(names)
    if len(shown) > most:
        shown = sorted({re.sub(r"^([^.]+\.[^.]+(\.\d+)?)\..+", r"\1.*", name) for name in shown})
    return shown if len(shown) <= most else [*shown[:most], "and more"]
