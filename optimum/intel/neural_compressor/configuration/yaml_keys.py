"""Reading a flat YAML file into values of known names and types."""

import contextlib
import difflib
import math
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import yaml

KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


def read_keys(path: str, settings: Iterable[str], types: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are KEY=VALUE, and win over the file. A key without a value counts as not given."""
    values = _read_file(path)
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"{setting!r} is not KEY=VALUE, such as num_train_epochs=1.")
        values[key] = _parsed(yaml.safe_load, text, setting)
    for key in values:
        if key not in types:
            (nearest,) = difflib.get_close_matches(str(key).lower(), types, n=1, cutoff=0)
            raise ValueError(f"A recipe has no key {key!r}: the nearest is {nearest!r}.")
    return {key: _typed(key, value, types[key]) for key, value in values.items() if value is not None}


def _read_file(path: str) -> dict[Any, Any]:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise type(error)(f"Can't read the recipe {path}: {error.strerror}.") from error
    if not isinstance(values := _parsed(yaml.safe_load, content, path), dict):
        raise ValueError(f"{path} must hold lines of `key: value`.")
    seen = set()
    for key, _ in yaml.compose(content, yaml.SafeLoader).value:
        if key.value in seen:  # YAML would keep the last, without a word.
            raise ValueError(f"{path} gives {key.value} a second time in line {key.start_mark.line + 1}.")
        seen.add(key.value)
    return values


def _parsed(load: Any, content: str | bytes, source: str) -> Any:
    try:
        return load(content)
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{source} is not YAML: {error}") from error


def _typed(key: str, value: Any, annotation: Any) -> Any:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    options = [str if isinstance(each, type) and issubclass(each, Enum) else each for each in options]
    kinds = [kind for each in options if (kind := get_origin(each) or each) in KINDS]
    if not kinds:
        raise ValueError(f"{key} is not supported in a recipe, since it takes a Python object.")
    if isinstance(value, str) and str not in kinds:
        with contextlib.suppress(ValueError):  # For YAML 1.1, 2e-5 is text.
            value = float(value)
    if type(value) is float and int in kinds and value.is_integer():
        return int(value)
    if type(value) in kinds or (type(value) is int and float in kinds):
        if type(value) is not float or math.isfinite(value):
            return value
    elif value is False and key.endswith("_strategy"):  # And `no` is false.
        return "no"
    elif type(value) is int and str in kinds:
        return str(value)
    elif type(value) in (str, int, float) and list in kinds:
        return [value]
    raise ValueError(f"{key}: {value!r} must be {' or '.join(KINDS[kind] for kind in dict.fromkeys(kinds))}.")
